"""raysim and the safetensors library read each other's bytes."""

import pytest
import safetensors.torch
import torch

from raysim.runs.tensor_bytes import DTYPE_NAMES, join_tensors, split_tensors

TENSORS = {str(dtype): torch.arange(6).view(2, 3).to(dtype) for dtype in DTYPE_NAMES}
TENSORS |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3), "strided": torch.arange(9.0)[4::7]}


def describe(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tolist()) for name, tensor in tensors.items()}


def test_the_library_reads_what_raysim_writes():
    assert describe(safetensors.torch.load(join_tensors(TENSORS, {"note": "é"}))) == describe(TENSORS)


def test_raysim_reads_what_the_library_writes():
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in TENSORS.items()}
    tensors, metadata = split_tensors(safetensors.torch.save(copies, {"note": "é"}))
    assert describe(tensors) == describe(TENSORS) and metadata == {"note": "é"}


def test_a_damaged_file_is_refused():
    content = join_tensors({"values": torch.ones(4)}, {})
    damaged = [content[:length] for length in range(len(content))]
    damaged += [content.replace(b"F32", b"F33"), content.replace(b"[4]", b"[5]"), content.replace(b"shape", b"shale")]
    for version in damaged:
        with pytest.raises(ValueError, match=r"line 1|damaged|cut short"):
            split_tensors(version)
