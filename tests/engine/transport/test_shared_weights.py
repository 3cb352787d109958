"""A node's processes read one copy of a large model."""

import pytest
import ray
import torch

from raysim.core.weights import Weights
from raysim.engine.transport import serialization
from raysim.engine.transport.serialization import pack, unpack


@pytest.mark.usefixtures("warm_ray")
@pytest.mark.parametrize("is_read_only", [False, True])
def test_only_large_parameters_that_nobody_changes_are_views_of_the_store(monkeypatch, is_read_only):
    monkeypatch.setattr(serialization, "_VIEWED_BYTES", 8000)
    large, small = (Weights(torch.randn(size), torch.randn(4000), torch.zeros(0)) for size in (2001, 1999))
    value = {"large": large, "small": small, "anchor": large.parameters, "other": torch.randn(4000)}
    reference = ray.put(pack(value, is_read_only=is_read_only))
    first, second = (unpack(ray.get(reference)) for _ in range(2))

    def is_shared(find):
        assert find(first).equal(find(value)) and find(first).data_ptr() % 64 == 0
        return find(first).data_ptr() == find(second).data_ptr()

    assert is_shared(lambda read: read["large"].parameters) == is_read_only
    assert not is_shared(lambda read: read["large"].statistics)
    assert not is_shared(lambda read: read["small"].parameters)
    assert not is_shared(lambda read: read["other"])
    assert first["anchor"] is first["large"].parameters
    # A method that breaks the promise gets an error for the edit that this counts, and must not crash before it.
    assert first["anchor"].mul_(1)._version == 1
