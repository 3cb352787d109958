"""Claims of Nguyen et al., each as a comparison between cells."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from scipy import stats

from reproduction.tables import by_seed, rows_of
from reproduction.verdicts import ALIKE, PLOT, Claim, exceeds, matches

DATA = {"cifar10": "CIFAR-10", "femnist": "FEMNIST", "text": "text"}
IMAGES = ("cifar10", "femnist")
CLIENTS, SERVERS = ("SGD", "Proximal", "Nova"), ("SGD", "momentum", "Adam")
FEDADAM, PRETRAINED, RANDOM = "SGD + Adam", "pretrained", "random"
IID_LEADS = {"femnist": 0.6, "text": 3.9}

STUDIES = [
    *(f"small/where_to_begin/methods_{data}" for data in DATA),
    *(f"small/where_to_begin/iid_{data}" for data in IID_LEADS),
    *(f"small/where_to_begin/system_heterogeneity_{data}" for data in IMAGES),
    "small/where_to_begin/centralized_gap",
    "small/where_to_begin/last_layer_text",
]


def claims() -> Iterator[Claim]:
    return chain(
        _starts(),
        _centralised_gap(),
        *map(_rankings, IMAGES),
        _spread(),
        *map(_best_methods, ("femnist", "text")),
        *map(_iid, IID_LEADS),
        *map(_system_heterogeneity, IMAGES),
        *map(_local_steps, ("cifar10", "text")),
        _last_layer(),
    )


def _methods(clients: tuple[str, ...] = CLIENTS, servers: tuple[str, ...] = SERVERS) -> list[str]:
    return [f"{client} + {server}" for client in clients for server in servers]


def _starts() -> Iterator[Claim]:
    study = "small/where_to_begin/methods_femnist"
    finding = exceeds(by_seed(study, PRETRAINED), by_seed(study, RANDOM))
    yield Claim("Pretrained ends above random, over all methods: FEMNIST", "by up to 40%", study, finding)
    finding = exceeds(by_seed(study, PRETRAINED, FEDADAM, of="early_accuracy"), by_seed(study, RANDOM, FEDADAM))
    statement = "Pretrained saves rounds; FedAdam at a third of them is above random's end: FEMNIST"
    yield Claim(statement, PLOT, study, finding)


def _centralised_gap() -> Iterator[Claim]:
    study = "small/where_to_begin/centralized_gap"
    gaps = (by_seed(study, start, "centralised") - by_seed(study, start, "FedAdam") for start in (RANDOM, PRETRAINED))
    yield Claim("The gap to centralised training is wider from random", "no figure", study, exceeds(*gaps))


def _rankings(data: str) -> Iterator[Claim]:
    study = f"small/where_to_begin/methods_{data}"
    random, pretrained = (_by_seed_and_method(study, start) for start in (RANDOM, PRETRAINED))
    same = (_agreement(random, random) + _agreement(pretrained, pretrained)) / 2
    other = (_agreement(random, pretrained) + _agreement(pretrained, random)) / 2
    statement = f"The start changes the order of the nine local methods; τ within against across starts: {DATA[data]}"
    yield Claim(statement, PLOT, study, exceeds(same, other, digits=2))


def _spread() -> Iterator[Claim]:
    study = "small/where_to_begin/methods_femnist"
    spreads = (_by_seed_and_method(study, start).std(axis=1, ddof=1) for start in (RANDOM, PRETRAINED))
    yield Claim("Those methods lie further apart from random: FEMNIST", PLOT, study, exceeds(*spreads))


def _by_seed_and_method(study: str, start: str) -> np.ndarray:
    return np.array([by_seed(study, start, method) for method in _methods()]).T


def _agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Kendall's τ between each seed's accuracies in `first` and the next seed's in `second`."""
    return np.array([stats.kendalltau(*pair).statistic for pair in zip(first, np.roll(second, 1, axis=0), strict=True)])


def _best_methods(data: str) -> Iterator[Claim]:
    study, is_text = f"small/where_to_begin/methods_{data}", data == "text"
    clients = ("SGD",) if is_text else CLIENTS
    adam, others = (by_seed(study, PRETRAINED, _methods(clients, each)) for each in (SERVERS[2:], SERVERS[:2]))
    published = "24.9 against 24.4" if is_text else PLOT
    yield Claim(
        f"From pretrained, server Adam beats the other servers: {DATA[data]}", published, study, exceeds(adam, others)
    )
    servers = ("Adam",) if is_text else SERVERS
    sgd, proximal = (
        {start: by_seed(study, start, _methods((client,), servers)) for start in (RANDOM, PRETRAINED)}
        for client in CLIENTS[:2]
    )
    finding = exceeds(sgd[PRETRAINED], proximal[PRETRAINED])
    yield Claim(
        f"From pretrained, SGD beats Proximal: {DATA[data]}", "24.9 against 24.9" if is_text else PLOT, study, finding
    )
    finding = exceeds(proximal[RANDOM], sgd[RANDOM])
    yield Claim(
        f"From random, Proximal beats SGD: {DATA[data]}", "19.8 against 18.7" if is_text else PLOT, study, finding
    )


def _iid(data: str) -> Iterator[Claim]:
    study = f"small/where_to_begin/iid_{data}"
    gaps = (by_seed(study, start, "IID") - by_seed(study, start, "non-IID") for start in (RANDOM, PRETRAINED))
    yield Claim(
        f"IID's lead is larger from random: {DATA[data]}", f"{IID_LEADS[data]} from pretrained", study, exceeds(*gaps)
    )


def _system_heterogeneity(data: str) -> Iterator[Claim]:
    study = f"small/where_to_begin/system_heterogeneity_{data}"
    finding = exceeds(by_seed(study, PRETRAINED, "SGD", "adam"), by_seed(study, PRETRAINED, list(CLIENTS[1:])))
    statement = f"With unequal epochs, from pretrained, FedAdam beats Proximal and Nova: {DATA[data]}"
    yield Claim(statement, PLOT, study, finding)
    better = rows_of(study, RANDOM, list(CLIENTS[1:])).groupby("method")["test_accuracy"].mean().idxmax()
    finding = exceeds(by_seed(study, RANDOM, better), by_seed(study, RANDOM, "SGD"))
    yield Claim(
        f"With unequal epochs, from random, the better of those two beats SGD: {DATA[data]}", PLOT, study, finding
    )


def _local_steps(data: str) -> Iterator[Claim]:
    study = f"small/where_to_begin/methods_{data}"
    gd, sgd = ({at: by_seed(study, at, each) for at in (RANDOM, PRETRAINED)} for each in ("GD + Adam", FEDADAM))
    finding = matches(gd[PRETRAINED], sgd[PRETRAINED], ALIKE)
    yield Claim(f"From pretrained, GD is within {ALIKE} points of local SGD: {DATA[data]}", PLOT, study, finding)
    leads = (sgd[start] - gd[start] for start in (RANDOM, PRETRAINED))
    yield Claim(f"Local SGD's lead over GD is larger from random: {DATA[data]}", PLOT, study, exceeds(*leads))


def _last_layer() -> Iterator[Claim]:
    study = "small/where_to_begin/last_layer_text"
    finding = matches(by_seed(study, "whole model"), by_seed(study, "last layer"), ALIKE)
    yield Claim(f"The whole model is within {ALIKE} points of its last layer: text", "close", study, finding)
