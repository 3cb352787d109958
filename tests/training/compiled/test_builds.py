"""Other builds of the kernels give the very same bits, and none reads or writes outside its arrays.

A small program replays recorded calls, so that a build for another processor or under a sanitizer needs no Python.
"""

import functools
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from raysim.models import small
from raysim.training.compiled import library
from raysim.training.compiled.memory import Pointer
from raysim.training.compiled.passes import Mode
from raysim.training.compiled.program import Call, Program, StepState
from tests.training.compiled.families import build_network, list_networks
from tests.training.compiled.networks import CLASSES, equipped, examples
from tests.training.compiled.recording_clipping import record_a_clipped_sum
from tests.training.compiled.test_reading import record_reading_and_losses
from tests.training.compiled.test_task_losses import record_segmentation_losses
from tests.training.test_low_rank_kernels import record_dense_clients

KERNELS = re.findall(r"^KERNEL\((\w+),", "".join(path.read_text() for path in library.SOURCES.iterdir()), re.M)
ZIG = [sys.executable, "-m", "ziglang", "cc"]
IS_X86 = platform.machine() == "x86_64"


class Recording:
    def __init__(self):
        self.arrays, self.pointers, self.calls, self.expected = [], [], [], {}
        self._known, self._alive = {}, []

    def array(self, values):
        self.arrays.append(values.tobytes())
        return len(self.arrays) - 1

    def pointer(self, value):
        """The array and the offset. A buffer starts out as NaN, so that reading what nothing wrote shows."""
        if isinstance(value, Pointer):
            key, offset = value.buffer, 4 * value.offset
            whole = np.full(value.buffer.size, np.nan, np.float32)
        elif isinstance(value, torch.Tensor):
            key, offset = value.untyped_storage().data_ptr(), value.storage_offset() * value.itemsize
            whole = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
        else:
            key, offset, whole = value.ctypes.data, 0, value
        self._alive.append(value)
        if key not in self._known:
            self._known[key] = self.array(whole)
        return self._known[key], offset

    def struct(self, words, encoded):
        place = self.array(encoded)
        for at, word in enumerate(words):
            if isinstance(word, Pointer | torch.Tensor | np.ndarray):
                self.pointers.append((place, at, *self.pointer(word)))
        return place

    def add(self, programs, step, fields):
        state = self.struct([fields.get(name) for name, _ in StepState._fields_], np.frombuffer(step, np.int64))
        for program in programs:
            for call, encoded in zip(program.calls, program._structs, strict=True):
                self.calls.append((KERNELS.index(call.kernel), self.struct(list(call.list_words()), encoded), state))

    def encoded(self):
        def words(*values):
            return np.array(values, np.int64).tobytes()

        arrays = b"".join(words(len(array)) + array for array in self.arrays)
        return b"".join(
            [words(len(self.arrays)), arrays, *(words(len(t)) + words(*t) for t in (self.pointers, self.calls))]
        )

    def check(self, output):
        starts = np.cumsum([0, *map(len, self.arrays)])
        assert len(output) == starts[-1]
        for (array, offset), values in self.expected.items():
            assert output[starts[array] + offset :][: values.nbytes] == values.tobytes()


def record_a_step(recording, build, shape, size, is_bare):
    model_cache, weights = equipped(build, shape)
    network, block = model_cache.network, examples(shape, size).views[0]
    packing, vectors = network.packing, network.vectors
    step = network.load(weights, packing.trained_size)
    step.learning_rate = 0.05
    fields = {"inputs": torch.from_numpy(block.inputs), "labels": torch.from_numpy(block.labels)}
    fields |= {"seeds": torch.arange(99), "statistics": network._all_statistics}
    if not is_bare:
        step.momentum, step.weight_decay, step.clip_norm, step.prox_mu, step.is_adam = 0.5, 0.1, 0.5, 0.1, size % 2
        step.beta1, step.beta2, step.epsilon = 0.8, 0.9, 0.01
        step.is_nesterov, step.decoupled_decay = size == 2, 0.3 * (size > 2)
        names = ("anchor", "shift", "first_moments", "second_moments")
        fields |= {name: torch.rand(packing.live_size) for name in names}
    for name, values in fields.items():
        setattr(step, name, values.data_ptr())
    plan = network.plan(Mode(size, frozenset(slot.name for slot in network.graph.slots), is_bare))
    flat, total, table = weights.parameters.clone(), torch.zeros(packing.trained_size), packing._entries
    moves = [Call("add_difference", (total, torch.ones_like(total), vectors.weights, len(total)))]
    moves += [
        Call("repack", (table, len(table), flat, vector, move))
        for vector, move in ((total, 1), (vectors.weights, 2), (total, 0))
    ]
    programs = [plan.whole, plan.update, Program(network.library, moves)]
    recording.add(programs, step, fields)
    for row, address in enumerate(table[:, 6]):
        taps = next(taps for taps in packing._tap_arrays.values() if taps.ctypes.data == address)
        recording.pointers.append((recording.pointer(table)[0], row * table.shape[1] + 6, *recording.pointer(taps)))
    for program in programs:
        program.run(step)
    assert flat.isfinite().all()
    recording.expected |= {recording.pointer(v): v.numpy() for v in (flat, total, network._all_statistics) if len(v)}


@functools.cache
def recorded():
    recording = Recording()
    for family, seed in list_networks():
        module, shape = build_network(family, seed, torch.float32)
        if not equipped(lambda module=module: module, shape)[0].graph.draws_globally:
            record_a_step(recording, lambda module=module: module, shape, [1, 2, 5, 13, 27][seed % 5], seed % 3 > 0)
            if seed % 4 == 1:
                record_a_clipped_sum(recording, module, shape, 2 + seed % 3)
    record_a_step(recording, lambda: small.small_cnn((3, 20, 20), CLASSES), (3, 20, 20), 32, True)
    record_dense_clients(recording)
    record_segmentation_losses(recording)
    record_reading_and_losses(recording)
    assert {KERNELS[call[0]] for call in recording.calls} == set(KERNELS)
    return recording


def built(folder, compiler, *flags):
    listed = "-DKERNELS=" + ",".join(f"(void*){name}" for name in KERNELS)
    usual = [flag for flag in library.FLAGS.split() if flag not in ("-shared", "-fPIC")]
    sources = [f"-I{library.SOURCES}", "-x", "c++", Path(__file__).with_name("replay.cpp"), "-lm"]
    subprocess.run([*compiler, *usual, "-DREAL=float", listed, *flags, *sources, "-o", folder / "replay"], check=True)
    return folder / "replay"


def replay(*command):
    options = {"capture_output": True, "env": {"ASAN_OPTIONS": "detect_leaks=0"}}
    done = subprocess.run(command, input=recorded().encoded(), **options)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    recorded().check(done.stdout)


def gcc(target):
    if not shutil.which("gcc"):
        pytest.skip("needs GCC")
    return ["gcc", *library.TARGETS[target].gcc.split()]


@pytest.mark.slow
def test_under_the_address_sanitizer_with_avx2_or_neon(tmp_path):
    replay(built(tmp_path, gcc("AVX2" if IS_X86 else "ARM"), "-fsanitize=address", "-Og"))


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="needs an x86 compiler")
def test_with_the_vectors_and_tiles_of_avx512(tmp_path):
    """Where the processor lacks them, the compiler makes them of narrower ones."""
    has_them = library.detect_target() == "AVX512"
    replay(built(tmp_path, gcc(library.detect_target()), *["-DVECTOR_BYTES=64", "-O1"] * (not has_them)))


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="needs an x86 compiler")
def test_the_tiles_of_avx512_under_the_address_sanitizer(tmp_path):
    replay(built(tmp_path, gcc(library.detect_target()), "-DVECTOR_BYTES=64", "-fsanitize=address", "-O1"))


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86, reason="needs an x86 compiler")
@pytest.mark.parametrize("name", ["gcc", "zig"])
def test_each_compiler_takes_the_source_for_avx512(tmp_path, name):
    compiler = gcc("AVX512") if name == "gcc" else [*ZIG, library.TARGETS["AVX512"].zig]
    assembly = subprocess.run(["objdump", "-d", built(tmp_path, compiler)], capture_output=True, text=True).stdout
    assert re.search(r"vfmadd231ps .*%zmm", assembly)


@pytest.mark.slow
def test_for_arm_by_zigs_clang(tmp_path):
    if not (emulator := shutil.which("qemu-aarch64")):
        pytest.skip("needs qemu-aarch64")
    replay(emulator, built(tmp_path, [*ZIG, "-target", "aarch64-linux-musl", library.TARGETS["ARM"].zig]))
