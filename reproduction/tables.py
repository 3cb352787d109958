"""A finished study as one small table, with a row for each cell and seed, and reading such tables back."""

import functools
import statistics
from pathlib import Path

import numpy as np
import pandas as pd

import raysim

DOCS = Path(__file__).resolve().parent.parent / "docs"
FOLDER = DOCS / "results"
EARLY = ("gradient_diversity", "pairwise_cosine")
FINAL = ("train_loss", "sim_seconds")
PARTITIONS = {"iid": {}, "shards": {}, "unbalanced_shards": {}, "dirichlet": {"partition.alpha": 0.3}}


def file_of(study: str) -> Path:
    return FOLDER / f"{study.replace('/', '-')}.csv"


def write_table(name: str, study: raysim.Study) -> None:
    table = study.results
    extras = [
        _extras(raysim.Run(study.path / row.directory)) if row.status == "finished" else {}
        for row in table.itertuples()
    ]
    table = table.drop(
        columns=["directory", "error", "rounds_to_target", "rounds_to_target_step", "ranked_score"], errors="ignore"
    ).join(pd.DataFrame(extras))
    _write(name, table.replace({"public_data": "pretrained"}))


def _extras(run: raysim.Run) -> dict[str, float]:
    """`early` is the first third of the rounds."""
    rows = run.metrics
    early = rows[rows["round"] <= rows["round"].max() / 3]
    accuracy = early["test_accuracy"].iloc[-1]
    values = {} if pd.isna(accuracy) else {"early_accuracy": accuracy}
    values |= {
        f"early_{name}": statistics.fmean(early[name].dropna())
        for name in EARLY
        if name in early and early[name].count()
    }
    if "distance_to_final" in rows:
        values["distance_from_start"] = rows["distance_to_final"].iloc[0]
    return values | {name: run.final[name] for name in FINAL if name in run.final}


def write_partitions(source: Path, runs: Path) -> None:
    """At the paper's own size, since it needs no training."""
    rows = []
    for kind, settings in PARTITIONS.items():
        for seed in (0, 128, 479):
            overrides = {"data.source": source, "partition.kind": kind, "seed": seed, **settings}
            found = raysim.partition("challenges/fedavg", overrides, out=runs / f"{kind}-{seed}", overwrite=True)
            rows.append(
                {"kind": kind, "seed": seed, "classes": found.classes_mean, "between_clients": found.classes_std}
            )
    _write("challenges/classes", pd.DataFrame(rows))


def _write(name: str, table: pd.DataFrame) -> None:
    FOLDER.mkdir(exist_ok=True)
    table.to_csv(file_of(name), index=False, float_format="%.4g")


@functools.cache
def read(study: str) -> pd.DataFrame:
    """Accuracies are in percent, and a run that diverged has 0."""
    table = pd.read_csv(file_of(study))
    if "status" in table and not table["status"].isin(["finished", "diverged"]).all():
        raise ValueError(f"{file_of(study)} has runs that failed or did not end")
    for column in table.columns[table.columns.str.endswith("accuracy")]:
        table[column] = 100 * table[column].fillna(0)
    return table


def rows_of(study: str, *labels: object) -> pd.DataFrame:
    """The rows that have each label on some axis. A list stands for any of its labels."""
    table = read(study)
    axes = table[table.columns[: table.columns.get_loc("seed")]]
    for label in labels:
        table = table[axes.isin(label if isinstance(label, list) else [label]).any(axis=1)[table.index]]
    if table.empty:
        raise LookupError(f"{study} has no cell with {labels}")
    return table


def by_seed(study: str, *labels: object, of: str = "test_accuracy") -> np.ndarray:
    """For each seed, the mean over the chosen cells."""
    return rows_of(study, *labels).groupby("seed")[of].mean().to_numpy()
