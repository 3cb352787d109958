"""`Tensor.bernoulli_` on PyTorch's global generator, by a kernel that gives the same values many times as fast.

The layout of the generator's state and the way of drawing are PyTorch's private matters, and differ with the processor.
So the kernel is first tried against PyTorch, which does the drawing unless the two agree.
"""

import ctypes
import functools

import torch
from torch import Tensor

# For fewer values, copying the generator's state costs more than the kernel saves.
_FEWEST_VALUES = 4096
_STATE_BYTES = 5056
_TRIAL_RATE = 0.7


def fill_bernoulli(library: ctypes.CDLL, flags: Tensor, rate: float) -> None:
    """Do what `flags.bernoulli_(rate)` does, for a vector of bytes."""
    if len(flags) >= _FEWEST_VALUES and _agrees_with_pytorch(library):
        _run_kernel(library, flags, rate)
    else:
        flags.bernoulli_(rate)


def _run_kernel(library: ctypes.CDLL, flags: Tensor, rate: float) -> None:
    assert flags.dtype == torch.uint8 and flags.is_contiguous() and 0 <= rate <= 1
    state = torch.get_rng_state()
    addresses = (ctypes.c_void_p(state.data_ptr()), ctypes.c_void_p(flags.data_ptr()))
    library.draw_bernoulli(*addresses, ctypes.c_int64(len(flags)), ctypes.c_double(rate))
    torch.set_rng_state(state)


@functools.cache
def _agrees_with_pytorch(library: ctypes.CDLL) -> bool:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        torch.rand(1)  # so that the draws begin in the middle of the state
        start = torch.get_rng_state()
        expected = torch.empty(_FEWEST_VALUES, dtype=torch.uint8).bernoulli_(_TRIAL_RATE)
        expected_state = torch.get_rng_state()
        if len(start) != _STATE_BYTES:
            return False
        torch.set_rng_state(start)
        flags = torch.empty_like(expected)
        try:
            _run_kernel(library, flags, _TRIAL_RATE)
        except RuntimeError:  # PyTorch has refused the state.
            return False
        return flags.equal(expected) and torch.get_rng_state().equal(expected_state)
