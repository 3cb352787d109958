"""The state that a whole process shares: its allocator, the global random generators, and PyTorch's settings."""

import ctypes
import os
import platform
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

from raysim.core.precision import float32_precision

CPU = torch.device("cpu")

# Options of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_LARGEST_C_INT = 2**31 - 1

# One entry: the last seed of NumPy's global generator, by the first bytes of the state that it gave.
_last_numpy_seed: dict[bytes, int] = {}


class Numerics(Protocol):
    """What the config's `resources` section says about arithmetic."""

    @property
    def threads(self) -> int | Literal["auto"]: ...

    @property
    def precision(self) -> str: ...

    @property
    def deterministic(self) -> bool | Literal["auto"]: ...


def keep_freed_memory() -> None:
    """Have the allocator keep freed memory for reuse. Only raysim's own processes call this.

    Otherwise glibc unmaps each large block when it is freed, and the next step faults it in anew.
    """
    if _has_glibc():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _LARGEST_C_INT)


def release_freed_memory() -> None:
    """Give freed memory back to the system, after work that needs more than training does, such as a checkpoint."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    library, _ = platform.libc_ver()
    return library == "glibc"


def find_out_of_memory_error(error: BaseException | None) -> BaseException | None:
    """Return the exception that reports a lack of memory, among this one and its causes, or None."""
    while error:
        # PyTorch's allocator for the CPU raises a plain RuntimeError.
        is_cpu = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
        if is_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError):
            return error
        error = error.__cause__
    return None


def find_unrepeatable_operation(error: BaseException | None) -> str | None:
    """Return the operation that PyTorch has refused as not deterministic, in this exception or its causes, or None."""
    while error:
        operation, is_found, _ = str(error).partition(" does not have a deterministic implementation")
        if is_found and type(error) is RuntimeError:
            return operation
        error = error.__cause__
    return None


def seed_globals(seed: int, device: torch.device) -> None:
    """Seed the global generators, from which users' models draw. Call it inside `isolated`, which restores them."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    _seed_numpy(seed)
    random.seed(seed)


def draw_from_global_generators() -> tuple[float, ...]:
    """Draw once from each global generator. The values show whether anything has drawn since they were seeded."""
    return torch.rand(1).item(), np.random.random(), random.random()


def _seed_numpy(seed: int) -> None:
    np.random.seed(seed % 2**32)
    _last_numpy_seed.clear()
    _last_numpy_seed[_peek_numpy_state()] = seed


def _peek_numpy_state() -> bytes:
    """Return the first words of the Mersenne Twister's state. Its first draw after seeding changes them."""
    return ctypes.string_at(get_bit_generator().ctypes.state_address, 8)


def save_generator_states(device: torch.device) -> Callable[[], None]:
    """Save the states of the global generators, and return a function that restores them."""
    torch_state = torch.default_generator.get_state()
    python_state = random.getstate()
    restore_numpy = _save_numpy_state()
    gpu_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore() -> None:
        torch.default_generator.set_state(torch_state)
        restore_numpy()
        random.setstate(python_state)
        if gpu_state is not None:
            torch.cuda.set_rng_state(gpu_state, device)

    return restore


def _save_numpy_state() -> Callable[[], None]:
    """Return a function that restores NumPy's global generator.

    Copying its state takes a seventh of a small client's time, so one that has not drawn yet is seeded again instead.
    """
    if type(get_bit_generator()) is np.random.MT19937:
        seed = _last_numpy_seed.get(_peek_numpy_state())
        if seed is not None:
            return partial(_seed_numpy, seed)
    return partial(np.random.set_state, np.random.get_state())


@contextmanager
def isolated(resources: Numerics, device: torch.device = CPU) -> Iterator[None]:
    """Apply the run's threads and kernels, and leave the caller's settings and generators as they were."""
    restore_generators = save_generator_states(device)
    is_deterministic = device.type == "cuda" if resources.deterministic == "auto" else resources.deterministic
    saved_threads = torch.get_num_threads()
    saved_dtype = torch.get_default_dtype()
    try:
        torch.set_num_threads(1 if resources.threads == "auto" else resources.threads)
        torch.set_default_dtype(torch.float32)
        with (
            torch.enable_grad(),
            _use_kernels(is_deterministic, device),
            float32_precision(tf32=resources.precision == "tf32" and device.type == "cuda"),
            # TorchScript would fuse a graph once it has run often enough, which differs from worker to worker.
            torch.jit.optimized_execution(False),
        ):
            yield
    finally:
        torch.set_num_threads(saved_threads)
        torch.set_default_dtype(saved_dtype)
        restore_generators()


@contextmanager
def _use_kernels(deterministic: bool, device: torch.device) -> Iterator[None]:
    """Use only deterministic kernels in this block, or else let cuDNN pick the fastest."""
    cudnn = torch.backends.cudnn
    memory: Any = torch.utils.deterministic
    saved_mode = torch.get_deterministic_debug_mode()
    saved_filling = memory.fill_uninitialized_memory
    saved_cudnn = {flag: getattr(cudnn, flag) for flag in ("enabled", "benchmark", "deterministic")}
    try:
        torch.set_deterministic_debug_mode("error" if deterministic else "default")
        memory.fill_uninitialized_memory = False  # which would cost a kernel for each new tensor
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # without it, cuBLAS is not deterministic
            cudnn.enabled = True
            cudnn.benchmark = not deterministic
            cudnn.deterministic = deterministic
        yield
    finally:
        torch.set_deterministic_debug_mode(saved_mode)
        memory.fill_uninitialized_memory = saved_filling
        for flag, value in saved_cudnn.items():
            setattr(cudnn, flag, value)
