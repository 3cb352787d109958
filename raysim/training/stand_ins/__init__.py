"""Modules that run a compiled network when they are called, and turn into the real module when anything else is done.

A method's loss and its teachers get these. No code of the user's is run twice, and none is inspected beforehand.
"""
