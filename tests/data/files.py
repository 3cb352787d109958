"""Writers for the field's formats, made without raysim's readers."""

import gzip
import json
import sqlite3
import struct

import h5py
import numpy as np


def idx_bytes(values):
    return struct.pack(f">BBBB{values.ndim}I", 0, 0, 8, values.ndim, *values.shape) + values.astype("u1").tobytes()


def write_idx(folder, split, images, labels):
    (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
    (folder / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))


def leaf_text(inputs, labels, owners):
    data = {
        f"u{owner}": {"x": inputs[owners == owner].tolist(), "y": labels[owners == owner].tolist()}
        for owner in np.unique(owners)
    }
    return json.dumps({"users": list(data), "num_samples": [len(own["y"]) for own in data.values()], "user_data": data})


def write_hdf5(path, owners, **arrays):
    with h5py.File(path, "w") as file:
        for owner in np.unique(owners):
            for name, values in arrays.items():
                file[f"examples/u{owner}/{name}"] = values[owners == owner]


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def tf_example(**features):
    """Protobuf's wire format, by hand."""
    entries = b""
    for name, value in features.items():
        if isinstance(value, str):
            feature = _field(1, _field(1, value.encode()))
        elif isinstance(value, np.ndarray):
            feature = _field(2, _field(1, value.astype("<f4").tobytes()))
        else:
            feature = _field(3, _field(1, _varint(int(value))))
        entries += _field(1, _field(1, name.encode()) + _field(2, feature))
    return _field(1, entries)


def write_sqlite(path, rows):
    """`rows` are (split, client, tf.Example)."""
    with sqlite3.connect(path) as connection:
        connection.execute("CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)")
        connection.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
        connection.execute(
            "CREATE TABLE client_metadata AS "
            "SELECT client_id, split_name, COUNT(*) AS num_examples FROM examples GROUP BY 1, 2"
        )
    connection.close()
