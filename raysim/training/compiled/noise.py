"""Gaussian noise from the kernels. They draw what NumPy's or PyTorch's generator would, in less time."""

import ctypes
import functools
import math

import numpy as np
import torch
from torch import Tensor

from raysim.core.allocation import allocate_zeros
from raysim.core.secrecy import NoiseGenerator
from raysim.training.compiled.program import Call, Program, StepState

_STRIPS = 256
_POSITIONS = 2.0**52
# With its lowest strip ending here, a ziggurat of that many strips just reaches the top of the density.
_TAIL_START = 3.6541528853610088
_WORD = 1 << 64
# As in kernels/torch_noise.h.
_NORMAL_GROUP = 16
_STREAM_BYTES = 8192


class NoiseVector:
    """A vector that is filled with new noise for each step."""

    def __init__(self, library: ctypes.CDLL, size: int, dtype: torch.dtype) -> None:
        self.values = allocate_zeros(size, dtype)
        self._deviation = np.zeros(1)
        self._pcg_state = np.zeros(4, np.uint64)
        """As `PcgState` in kernels/gaussian_noise.h."""
        self._torch_seed = np.zeros(1, np.int64)
        shared = (self.values, size, self._deviation)
        numpy_call = Call("draw_noise", (*shared, self._pcg_state, *_tabulate_ziggurat(), _TAIL_START))
        torch_call = Call("draw_torch_noise", (*shared, self._torch_seed, np.zeros(_STREAM_BYTES, np.uint8)))
        self._numpy_program = Program(library, [numpy_call])
        self._torch_program = Program(library, [torch_call])
        self.source: Program | torch.Generator = self._numpy_program
        """What draws the next noise."""

    def take_over(self, generator: NoiseGenerator, deviation: float) -> None:
        """Draw what a new generator would from now on, times `deviation`. Nothing else may then use it."""
        self._deviation[0] = deviation
        if isinstance(generator, np.random.Generator):
            assert isinstance(generator.bit_generator, np.random.PCG64DXSM)
            state = generator.bit_generator.state["state"]
            state_high, state_low = divmod(state["state"], _WORD)
            increment_high, increment_low = divmod(state["inc"], _WORD)
            self._pcg_state[:] = (state_low, state_high, increment_low, increment_high)
            self.source = self._numpy_program
        elif self.values.dtype == torch.float32 and len(self.values) >= _NORMAL_GROUP:
            self._torch_seed[0] = generator.initial_seed() % (1 << 32)
            self.source = self._torch_program
        else:  # PyTorch draws these in other ways.
            self.source = generator

    def draw(self, step: StepState) -> Tensor:
        """Return the vector, with the next noise in it."""
        if isinstance(self.source, torch.Generator):
            return self.values.normal_(std=self._deviation.item(), generator=self.source)
        self.source.run(step)
        return self.values


@functools.cache
def _tabulate_ziggurat() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tables of `Ziggurat` in kernels/gaussian_noise.h. Strip 0 is the lowest, and 1 the highest."""

    def find_density(value: float) -> float:
        return math.exp(-value * value / 2)

    tail_area = math.sqrt(math.pi / 2) * math.erfc(_TAIL_START / math.sqrt(2))
    area = _TAIL_START * find_density(_TAIL_START) + tail_area
    ends = np.zeros(_STRIPS)
    ends[-1] = _TAIL_START
    for strip in range(_STRIPS - 2, 0, -1):
        below = ends[strip + 1]
        ends[strip] = math.sqrt(-2 * math.log(find_density(below) + area / below))
    densities = np.array([find_density(end) for end in ends])
    ends_above = np.roll(ends, 1)
    ends[0] = area / find_density(_TAIL_START)  # The lowest strip is as wide as if the tail were part of it.
    inner_ends = (ends_above / ends * _POSITIONS).astype(np.int64)
    return np.concatenate([ends, -ends]) / _POSITIONS, inner_ends, densities
