"""Modules that run a compiled network when they are called, and turn into the real module when anything else is done.

A method's loss and its teachers get these. No code of the user's is run twice, and none is inspected beforehand.
`models/stand_ins.py` has the object that the user holds, and this package the backends that answer its calls.
"""
