"""Showing that a model's Python is a pure function of its inputs and weights, which every fast path relies on."""
