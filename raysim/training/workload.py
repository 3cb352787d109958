"""How long and how fast a client trains in a given round."""

from dataclasses import dataclass

from raysim.config.schema import ClientConfig, Config, HeterogeneityConfig
from raysim.core.randomness import generator


@dataclass(frozen=True)
class Workload:
    """What a client reads of the config."""

    seed: int
    client: ClientConfig
    heterogeneity: HeterogeneityConfig
    augment: bool
    equal_weights: bool
    evaluation_batch: int
    weighs_tokens: bool = True
    """False under privacy, where a text's length must not reach the mean without noise."""

    @classmethod
    def of(cls, config: Config) -> "Workload":
        return cls(
            seed=config.seed,
            client=config.client,
            heterogeneity=config.heterogeneity,
            augment=config.data.augment,
            equal_weights=config.server.weighting == "uniform",
            evaluation_batch=config.evaluation.batch_size,
            weighs_tokens=not config.privacy.is_strict,
        )


def client_rate(client: ClientConfig, round_number: int) -> float:
    passed = sum(round_number > milestone for milestone in client.lr_milestones)
    return client.lr * client.lr_decay ** max(round_number - 1, 0) * client.lr_gamma**passed


def local_epochs(workload: Workload, round_number: int, client: int) -> int:
    spread = workload.heterogeneity
    if spread.fraction:
        rng = generator(workload.seed, "epochs", round_number, client)
        if rng.random() < spread.fraction:
            return int(rng.integers(spread.min_epochs, spread.max_epochs + 1))
    return workload.client.epochs


def batch_size(client: ClientConfig, examples: int) -> int:
    return examples if client.batch_size == "full" else client.batch_size


def local_steps(workload: Workload, round_number: int, client: int, examples: int) -> int:
    per_epoch = -(-examples // batch_size(workload.client, examples))
    return workload.client.steps or local_epochs(workload, round_number, client) * per_epoch


def examples_seen(workload: Workload, round_number: int, client: int, examples: int) -> int:
    steps = local_steps(workload, round_number, client, examples)
    return examples_in(steps, examples, batch_size(workload.client, examples))


def examples_in(steps: int, examples: int, batch: int) -> int:
    epochs, rest = divmod(steps, -(-examples // batch))
    return epochs * examples + rest * batch


def most_epochs(workload: Workload) -> int:
    spread = workload.heterogeneity
    return max(workload.client.epochs, spread.max_epochs if spread.fraction else 1)


def most_examples_seen(workload: Workload, examples: int) -> int:
    """In any one round, with a short batch counted as a full one."""
    size = min(batch_size(workload.client, examples), examples)
    return size * (workload.client.steps or most_epochs(workload) * -(-examples // size))
