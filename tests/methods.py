"""The built-in methods, for the tests that go through all of them."""

from raysim.config.methods import BUILT_IN

SHAPES = ("flower", "gossip", "split", "vertical")
"""These take other configs than the rest, and `tests/shapes` has their tests."""
NEED_MORE_THAN_A_NAME = ("flower", "vertical")
METHODS = [name for name in BUILT_IN if name not in NEED_MORE_THAN_A_NAME]
