"""Prints the arguments of raysim's public functions and members. Run it with a release first on the path."""

import inspect
from dataclasses import is_dataclass
from operator import attrgetter

import raysim

HANDED_OUT = ("Client",)  # only the engine has what their constructors take


def public_names():
    for name in raysim.__all__:
        value = getattr(raysim, name)
        if inspect.isfunction(value) or (inspect.isclass(value) and is_constructed_here(value)):
            yield name
        if inspect.isclass(value):
            own = [base for base in value.__mro__ if base.__module__.startswith("raysim.")]
            yield from sorted({f"{name}.{member}" for base in own for member in vars(base) if member[0] != "_"})


def is_constructed_here(kind):
    is_own = is_dataclass(kind) or getattr(kind.__init__, "__module__", "").startswith("raysim.")
    return is_own and kind.__name__ not in HANDED_OUT


def arguments(value):
    """`a` is needed, `a=` is optional, and `:a` is taken only by name."""
    found = inspect.signature(value).parameters.values() if callable(value) else ()
    named = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [
        ":" * (each.kind is each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty) for each in named
    ]


if __name__ == "__main__":
    for name in public_names():
        print(name, *arguments(attrgetter(name)(raysim)))
