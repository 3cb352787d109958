"""Compiling the kernels into a shared library in the cache, once for each kind of processor, and loading it."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from raysim.core.errors import RaysimError, shorten_message
from raysim.core.files import cache_folder, ensure_cached_file

SOURCES = Path(__file__).with_name("kernels")
# Contraction would let each compiler round in its own way. Visible symbols could be shared by the libraries for
# `float` and for `double`, when a process has loaded both.
FLAGS = (
    "-std=gnu++17 -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -fno-exceptions -fno-rtti -fvisibility=hidden "
    "-fPIC -shared"
)


class TargetFlags(NamedTuple):
    """The flags that select a kind of processor."""

    gcc: str
    """Clang takes these too."""
    zig: str


TARGETS = {
    "AVX512": TargetFlags("-mavx512f -mavx512dq -mavx512vl -mavx2 -mfma -mbmi", "-mcpu=x86_64_v4"),
    "AVX2": TargetFlags("-mavx2 -mfma -mbmi", "-mcpu=x86_64_v3"),
    "ARM": TargetFlags("", "-mcpu=baseline"),
}
"""The kinds of processor that the kernels run on. Those of x86 go by PyTorch's names."""


class UnavailableError(RaysimError):
    """This machine cannot run the kernels."""


def detect_target() -> str:
    """Return this machine's key in `TARGETS`. Raises `UnavailableError` if it has none."""
    import torch

    is_arm = platform.machine() in ("aarch64", "arm64")
    target = "ARM" if is_arm else torch.backends.cpu.get_cpu_capability()
    if target not in TARGETS or os.name != "posix":
        raise UnavailableError("the kernels need Linux or macOS, and a processor with AVX2 or a 64-bit ARM one")
    return target


@functools.cache
def load_kernels(real_type: str, *flags: str) -> ctypes.CDLL:
    """Return the kernels for `float` or `double`, compiled if need be. Raises `UnavailableError`."""
    try:
        return _load_copy(_find_or_compile(detect_target(), [f"-DREAL={real_type}", *flags]))
    except OSError as error:
        raise UnavailableError(f"the kernels cannot be kept in {cache_folder()} and loaded: {error}") from None


def _load_copy(library: Path) -> ctypes.CDLL:
    """Load a private copy, since damage to a file that a process has mapped would crash that process."""
    # Code may not be allowed to run from the temporary folder, so that serves only a read-only cache.
    folder = library.parent if os.access(library.parent, os.W_OK) else None
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".loading-") as copy:
        shutil.copyfile(library, copy.name)
        return ctypes.CDLL(copy.name)


def _find_or_compile(target: str, flags: Sequence[str]) -> Path:
    """Return the cached library, whose name is a hash of the system, the flags and the sources."""
    settings = (platform.system(), platform.libc_ver()[0], tuple(TARGETS[target]), FLAGS, flags)
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = cache_folder() / "kernels" / f"{target.lower()}-{digest.hexdigest()[:16]}.so"
    return ensure_cached_file(library, functools.partial(_compile, target, flags))


def _compile(target: str, flags: Sequence[str], library: Path) -> None:
    """Write the library with the first compiler that succeeds."""
    failures = []
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        output = Path(folder, "kernels.so")
        arguments = [*FLAGS.split(), *flags, "-x", "c++", str(SOURCES / "kernels.cpp"), "-lm", "-o", str(output)]
        environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
        for compiler in find_compilers(target):
            command = [*compiler, *arguments]
            process = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
            if process.returncode == 0:
                output.replace(library)
                return
            failures.append(f"{compiler[0]} failed: {shorten_message(process.stderr)}")
    raise UnavailableError("; ".join(failures) or "there is no C++ compiler. Install g++, or `pip install ziglang`")


def find_compilers(target: str) -> list[list[str]]:
    """Return the command of each installed compiler. They are the C drivers, which do not link C++'s library."""
    flags = TARGETS[target]
    commands = []
    for name in ("gcc", "clang"):
        path = shutil.which(name)
        if path:
            commands.append([path, *flags.gcc.split()])
    if find_spec("ziglang"):
        commands.append([sys.executable, "-m", "ziglang", "cc", "-s", *flags.zig.split()])
    return commands
