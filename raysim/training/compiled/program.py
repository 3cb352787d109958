"""Lists of kernel calls, encoded so that one call into C++ runs them all."""

import array
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from raysim.training.compiled.memory import Buffer, MapView, Pointer


class StepState(ctypes.Structure):
    """What changes from one training step to the next. `StepState` in kernels/kernel.h explains the fields."""

    __slots__ = ()  # so that a misspelt field is an error
    _fields_ = (
        ("inputs", ctypes.c_void_p),
        ("labels", ctypes.c_void_p),
        ("seeds", ctypes.c_void_p),
        ("statistics", ctypes.c_void_p),
        ("loss", ctypes.c_double),
        ("gradient_weight", ctypes.c_double),
        ("learning_rate", ctypes.c_double),
        ("momentum", ctypes.c_double),
        ("weight_decay", ctypes.c_double),
        ("decoupled_decay", ctypes.c_double),
        ("clip_norm", ctypes.c_double),
        ("prox_mu", ctypes.c_double),
        ("beta1", ctypes.c_double),
        ("beta2", ctypes.c_double),
        ("epsilon", ctypes.c_double),
        ("is_adam", ctypes.c_int64),
        ("is_nesterov", ctypes.c_int64),
        ("steps_before", ctypes.c_int64),
        ("repeats", ctypes.c_int64),
        ("learning_rates", ctypes.c_void_p),
        ("anchor", ctypes.c_void_p),
        ("shift", ctypes.c_void_p),
        ("first_moments", ctypes.c_void_p),
        ("second_moments", ctypes.c_void_p),
    )


class Call(NamedTuple):
    """One call of a kernel."""

    kernel: str
    arguments: tuple[Any, ...]
    """The fields of the kernel's struct, in order. A tensor or an array stands for its address, and None for null."""

    def list_words(self) -> Iterator[Any]:
        """Yield a value for each 8-byte word of the kernel's struct. A `MapView` fills several."""
        for argument in self.arguments:
            if isinstance(argument, MapView):
                yield from argument
            else:
                yield argument

    @property
    def buffers(self) -> list[Buffer]:
        return [word.buffer for word in self.list_words() if isinstance(word, Pointer)]


class Program:
    """Calls that are ready to run, with their buffers placed in `arena`. It keeps alive all that they point to."""

    def __init__(self, library: ctypes.CDLL, calls: Sequence[Call], arena: Tensor | None = None) -> None:
        self.calls = calls
        self._arena = arena
        distinct_calls = {id(call): call for call in calls}  # A loop lists the same calls many times.
        structs = {key: self._encode_call(library, call) for key, call in distinct_calls.items()}
        self._structs = [structs[id(call)] for call in calls]
        instructions = []  # as `Instruction` in kernels/kernels.cpp
        for call, struct in zip(calls, self._structs, strict=True):
            instructions += [_find_kernel(library, call.kernel).address, struct.buffer_info()[0]]
        self._run = library.run
        self._instructions = array.array("q", instructions)
        self._run_arguments = (ctypes.c_void_p(self._instructions.buffer_info()[0]), ctypes.c_int64(len(calls)))

    def run(self, step: StepState) -> None:
        self._run(*self._run_arguments, ctypes.byref(step))

    def _encode_call(self, library: ctypes.CDLL, call: Call) -> "array.array[int]":
        words = [word if type(word) is int else self._encode_word(word) for word in call.list_words()]
        assert len(words) == _find_kernel(library, call.kernel).words, call.kernel
        return array.array("q", words)

    def _encode_word(self, value: Any) -> int:
        if isinstance(value, Pointer):
            assert self._arena is not None and value.buffer.stop <= len(self._arena)
            return self._arena.data_ptr() + (value.buffer.start + value.offset) * self._arena.itemsize
        if isinstance(value, Tensor):
            assert value.is_contiguous()
            return value.data_ptr()
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            return value.ctypes.data
        if isinstance(value, float):
            return int(np.float64(value).view(np.int64))
        return 0 if value is None else int(value)


class SingleCall:
    """A kernel that reads nothing of a step, for arguments that change with every call."""

    def __init__(self, library: ctypes.CDLL, kernel: str) -> None:
        self._program = Program(library, [Call(kernel, (0,) * _find_kernel(library, kernel).words)])
        self._struct = memoryview(self._program._structs[0])
        self._step = StepState()

    def run_with(self, *words: int) -> None:
        """Run the kernel on the words of its struct. The caller holds whatever they point to."""
        self._struct[:] = array.array("q", words)
        self._program.run(self._step)


class _Kernel(NamedTuple):
    address: int
    words: int
    """The length of its struct."""


@functools.cache
def _find_kernel(library: ctypes.CDLL, name: str) -> _Kernel:
    address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    assert address
    return _Kernel(address, ctypes.c_int64.in_dll(library, f"{name}_words").value)
