"""Stores runs on files that 0.2.0 misread. Run it with that release first on the path."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import raysim

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RNG.normal(size=24).round(2), "label": np.arange(24) % 3})


def series(folder):
    np.savez(folder / "train.npz", x=RNG.integers(0, 6, (24, 3, 2)), y=TABLE["label"])


def csv_cells(folder):
    cells = {"fee": ["$1", "$2"] * 12, "город": ["Москва", "Казань"] * 12, "label": ["01", "1", "2"] * 8}
    TABLE.assign(**cells).to_csv(folder / "train.csv", index=False, encoding="cp1251")


def json_cells(folder):
    rows = TABLE.assign(age=["49", "", "51"] * 8).to_dict("records")
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def splits(folder):
    for name in ("train", "train_1k", "val"):
        TABLE.to_parquet(folder / f"{name}.parquet")


if __name__ == "__main__":
    assert raysim.__version__ == "0.2.0"
    for write in (series, csv_cells, json_cells, splits):
        folder = Path(__file__).resolve().with_name("readings") / write.__name__
        (folder / "data").mkdir(parents=True)
        write(folder / "data")
        config = {"data": folder / "data", "model": "linear", "partition.clients": 2, "resources.workers": 0}
        config |= {"diagnostics.every": 0, "checkpoint.keep": 1}
        raysim.run(config, {"rounds": 1}, out=folder / "run", report=False)
        for path in (folder / "run").glob(".*"):
            path.unlink()
        settings = folder / "run" / "config.yaml"
        settings.write_text(settings.read_text().replace(str(folder), ".."))
