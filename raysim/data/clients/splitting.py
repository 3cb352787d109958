"""Which rows train, and which are held out."""

import logging

import numpy as np

from raysim.config.data_schema import DataConfig
from raysim.config.schema import Config
from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.core.randomness import generator
from raysim.data.caching.decoded import NO_CLIENT, Decoded
from raysim.data.clients import subsets
from raysim.data.clients.regrouping import codes_of

log = logging.getLogger("raysim")

WATCHED_SHARE = 0.1


def with_validation(config: Config, data: Decoded) -> Config:
    if not config.stopping.watches or config.data.validation or "validation" in data.splits:
        return config
    notify(f"stopping needs validation data, so data.validation is {WATCHED_SHARE}.")
    return config.filled("data", validation=WATCHED_SHARE)


def protects_clients(config: Config) -> bool:
    """Return whether ε is to hold for a whole client's data, with all that follows from it."""
    return config.privacy.is_strict and config.privacy.unit == "client"


def split(
    data: Decoded, config: Config, assigned: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None, dict[str, np.ndarray]]:
    """The training rows, the public ones, and the evaluated rows of each held-out split.

    `assigned` is each row's client, where a file gives the partition.
    """
    settings = config.data
    hold_out = subsets.hold_out_separately if protects_clients(config) else subsets.hold_out
    cap = settings.max_sentences if settings.tokenizer else None
    held_out = {name: subsets.first_of_each(data.rows(name), data.clients, cap) for name in sorted(data.splits)}
    if dropped := data.source_rows - data.unlabelled - sum(map(len, held_out.values())):
        notify(f"{dropped:,} of {data.source_rows:,} texts are left out, by data.max_sentences: {cap}.")
    if settings.test_clients:
        held_out = _with_test_clients(data, held_out, settings.test_clients)
    if settings.max_clients:
        held_out = _of_fewer_clients(data, held_out, settings)
    training, classes = held_out.pop("train"), data.labels if settings.stratify else None
    if settings.stratify and "test" in held_out and not (settings.validation or settings.public):
        notify("data.stratify has no effect, since no share of the examples is held out.")
    if "test" not in held_out:
        training, held_out["test"] = hold_out(training, data.clients, "test", settings, classes)
        log.warning("%s has no test split, so %s is held out for testing.", settings.source, _held(data, settings))
    public = None
    owners = data.clients if assigned is None else assigned
    # These come first, so that a search's trials and its final runs have the same.
    if settings.public and protects_clients(config) and owners is not None:
        training, public = _with_public_clients(training, owners, settings)
    elif settings.public:
        training, public = hold_out(training, data.clients, "public", settings, classes)
    if settings.validation:
        if "validation" in held_out:
            notify("The source's own validation split is left out, since data.validation holds one out.")
        training, held_out["validation"] = hold_out(training, data.clients, "validation", settings, classes)
    training = subsets.limit_training(training, data.clients, settings)
    if settings.drop_unseen_clients:
        held_out = {name: _of_training_clients(data, rows, training, name) for name, rows in held_out.items()}
    evaluated = {
        name: subsets.sample(rows, config.evaluation.limit, generator(settings.seed, "evaluate", name))
        for name, rows in held_out.items()
    }
    return training, public, evaluated


def _of_training_clients(data: Decoded, rows: np.ndarray, training: np.ndarray, split: str) -> np.ndarray:
    """Return the held-out rows without those of clients that have no training row."""
    if data.clients is None or not data.has_clients:
        raise DataError("data.drop_unseen_clients: needs a client column, data.client.")
    codes = data.clients[rows]
    is_unseen = (codes != NO_CLIENT) & ~np.isin(codes, data.clients[training])
    if is_unseen.all():
        raise DataError(f"data.drop_unseen_clients: no client that trains has a {split} example.")
    if is_unseen.any():
        names = some([repr(name) for name in data.client_names(np.unique(codes[is_unseen]))])
        notify(f"data.drop_unseen_clients leaves out {is_unseen.sum():,} of {len(rows):,} {split} examples: {names}.")
    return rows[~is_unseen]


def _with_public_clients(rows: np.ndarray, owners: np.ndarray, settings: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    """Public rows get no clipping or noise, so a client that has any is not protected, and must not train."""
    owned = rows[owners[rows] != NO_CLIENT]
    if len(np.unique(owners[owned])) < 2:
        raise DataError("data.public: under privacy it takes whole clients, and there is only one.")
    public = subsets.hold_out(owned, owners, "public", settings.model_copy(update={"holdout": "clients"}))[1]
    return np.setdiff1d(rows, public, assume_unique=True), public


def _held(data: Decoded, settings: DataConfig) -> str:
    whose = "the clients" if settings.holdout == "clients" else "each client's examples"
    return f"a seeded {100 * settings.test:.4g}% of {whose if data.has_clients else 'its examples'}"


def _of_fewer_clients(data: Decoded, splits: dict[str, np.ndarray], settings: DataConfig) -> dict[str, np.ndarray]:
    if data.clients is None or not data.has_clients:
        raise DataError("data.max_clients: needs a client column, data.client. partition.clients makes new clients.")
    present = np.unique(data.clients[splits["train"]])
    dropped = generator(settings.seed, "clients").permutation(present)[settings.max_clients :]
    kept = {name: rows[~np.isin(data.clients[rows], dropped)] for name, rows in splits.items()}
    if empty := [name for name, rows in kept.items() if not len(rows)]:
        raise DataError(f"data.max_clients: none of those {settings.max_clients} clients has a {empty[0]} example.")
    return kept


def _with_test_clients(data: Decoded, splits: dict[str, np.ndarray], names: list[str]) -> dict[str, np.ndarray]:
    codes = codes_of(data, names)
    assert data.clients is not None
    is_theirs = np.isin(data.clients, codes)
    others = {name: rows[~is_theirs[rows]] for name, rows in splits.items()}
    if not len(others["train"]):
        raise DataError("data.test_clients: no client is left to train.")
    if unused := len(others.get("test", ())):
        notify(f"{unused:,} of the source's test examples are left out, since they are not data.test_clients'.")
    theirs = np.sort(np.concatenate([rows[is_theirs[rows]] for rows in splits.values()]))
    return {name: rows for name, rows in others.items() if len(rows)} | {"test": theirs}
