"""Large vectors from NumPy's allocator."""

import pytest
import torch

from raysim.core.allocation import allocate_empty, allocate_zeros, allocate_zeros_like


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("size", [0, 3, 600_001])
def test_they_are_aligned_as_pytorchs_own_and_hold_nothing_else(size, dtype):
    zeros = torch.zeros(size, dtype=dtype)
    for vector in (allocate_zeros(size, dtype), allocate_zeros_like(zeros), allocate_empty([size], dtype).zero_()):
        torch.testing.assert_close(vector, zeros)
        assert vector.data_ptr() % 64 == 0
        assert vector.untyped_storage().nbytes() == zeros.nbytes
