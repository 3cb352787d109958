"""Compiling the kernels, once for each kind of processor, into the cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from raysim.core.errors import RaysimError, brief
from raysim.core.files import cache_folder, made_once

SOURCES = Path(__file__).with_name("kernels")
# Contraction would let each compiler round in its own way.
FLAGS = "-std=gnu++17 -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -fno-exceptions -fno-rtti -fPIC -shared"
# By PyTorch's name for a processor: the flags for GCC and Clang, and for Zig.
TARGETS = {
    "AVX512": ("-mavx512f -mavx512dq -mavx512vl -mavx2 -mfma -mbmi", "-mcpu=x86_64_v4"),
    "AVX2": ("-mavx2 -mfma -mbmi", "-mcpu=x86_64_v3"),
    "ARM": ("", "-mcpu=baseline"),
}


class UnavailableError(RaysimError):
    """This machine cannot run the kernels."""


def own_target() -> str:
    import torch

    target = "ARM" if platform.machine() in ("aarch64", "arm64") else torch.backends.cpu.get_cpu_capability()
    if target not in TARGETS or os.name != "posix":
        raise UnavailableError("the kernels need Linux or macOS, and a processor with AVX2 or a 64-bit ARM one")
    return target


@functools.cache
def loaded(real: str) -> ctypes.CDLL:
    """`real` is `float` or `double`."""
    try:
        return _load_copy(compiled(own_target(), [f"-DREAL={real}"]))
    except OSError as error:
        raise UnavailableError(f"the kernels cannot be kept in {cache_folder()} and loaded: {error}") from None


def _load_copy(library: Path) -> ctypes.CDLL:
    """Load a private copy, since damage to a file that a process has mapped would crash that process."""
    # Code may not be allowed to run from the temporary folder, so that serves only a read-only cache.
    folder = library.parent if os.access(library.parent, os.W_OK) else None
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".loading-") as copy:
        shutil.copyfile(library, copy.name)
        return ctypes.CDLL(copy.name)


def compiled(target: str, flags: Sequence[str]) -> Path:
    digest = hashlib.sha256(repr((platform.system(), platform.libc_ver()[0], TARGETS[target], FLAGS, flags)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = cache_folder() / "kernels" / f"{target.lower()}-{digest.hexdigest()[:16]}.so"
    return made_once(library, functools.partial(_compile, target, flags))


def _compile(target: str, flags: Sequence[str], library: Path) -> None:
    failures = []
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        made = Path(folder, "kernels.so")
        environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
        for compiler in compilers(target):
            command = [
                *compiler,
                *FLAGS.split(),
                *flags,
                "-x",
                "c++",
                str(SOURCES / "kernels.cpp"),
                "-lm",
                "-o",
                str(made),
            ]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
            if not done.returncode:
                made.replace(library)
                return
            failures.append(f"{compiler[0]} failed: {brief(done.stderr)}")
    raise UnavailableError("; ".join(failures) or "there is no C++ compiler. Install g++, or `pip install ziglang`")


def compilers(target: str) -> Iterator[list[str]]:
    """The C drivers, which do not link C++'s library."""
    usual, for_zig = (flags.split() for flags in TARGETS[target])
    yield from ([path, *usual] for name in ("gcc", "clang") if (path := shutil.which(name)))
    if find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "cc", "-s", *for_zig]
