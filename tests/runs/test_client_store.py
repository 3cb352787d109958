"""A round sees what it has staged for a client, and a repeated round sees none of it."""

import pytest

from raysim.runs import client_store
from raysim.runs.client_store import ClientStore


@pytest.fixture(autouse=True, params=[0, 12, 1000])
def memory_bytes(request, monkeypatch):
    """No value waits in memory, some do, or all do."""
    monkeypatch.setattr(client_store, "MEMORY_BYTES", request.param)
    return request.param


def test_a_crash_goes_back_to_the_values_of_the_last_checkpoint(tmp_path, memory_bytes):
    store = ClientStore(tmp_path)
    for round_number in range(1, 7):
        for client in (0, round_number):
            store.write("state", client, round_number, f"{client} in {round_number}".encode())
        store.commit()
        if round_number in (2, 4):
            store.sync()
            store.drop_replaced()
            checksums = store.checksums
    assert store.read("state", 0) == b"0 in 6"
    assert len(list(tmp_path.iterdir())) == {0: 8, 12: 7, 1000: 5}[memory_bytes]

    resumed = ClientStore(tmp_path)
    resumed.open_at(4)
    expected = [b"0 in 4", b"1 in 1", b"2 in 2", b"3 in 3", b"4 in 4", None, None]
    assert [resumed.read("state", client) for client in range(7)] == expected
    assert resumed.checksums == checksums


def test_staged_values_are_read_until_they_are_discarded(tmp_path):
    store = ClientStore(tmp_path)
    store.write("state", 0, 1, b"old")
    store.commit()
    files = set(tmp_path.iterdir())
    checksums = store.checksums

    store.write("state", 0, 2, b"first visit")
    store.write("state", 0, 2, b"second visit")
    store.write("state", 1, 2, b"new client")
    assert [store.read("state", client) for client in (0, 1)] == [b"second visit", b"new client"]

    store.discard_staged()
    store.commit()
    assert [store.read("state", client) for client in (0, 1)] == [b"old", None]
    assert set(tmp_path.iterdir()) == files and store.checksums == checksums
