"""Evaluating a round's models. The config alone cuts the work into jobs, whose results are added in a fixed order."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raysim.algorithms.messages import GLOBAL_MODEL, Candidate
from raysim.core.errors import ConfigError, DivergedError, error_context, suggest_nearest
from raysim.core.metric_names import BUILT_IN
from raysim.core.trees import tree_leaves
from raysim.core.weights import Weights
from raysim.data.clients.layout import ExampleSpan, LayoutIndex
from raysim.data.periods import Calendar
from raysim.engine.faults import diverged
from raysim.engine.server.cohorts import cut_into_groups
from raysim.engine.server.round_state import RunServices
from raysim.engine.work.evaluation_jobs import (
    EvaluatePersonalModels,
    EvaluateSpan,
    EvaluateStageMetric,
    HeldOutShare,
    NamedWeights,
    PersonalInputs,
)
from raysim.engine.work.messages import GroupMember, ModelVersion
from raysim.engine.work.results import add_sums
from raysim.metrics.scores import TOKENS, SplitClients, SplitResults, SplitScores, Tally
from raysim.runs.checkpoints import Checkpoint
from raysim.runs.client_store import ValueKind
from raysim.runs.metrics_log import Row

BATCHES_A_JOB = 4
KEPT_OUTPUTS = 1 << 22
"""Up to so many of the model's outputs on the test data are stored with the run, for its report."""
# A job on personal models holds so many bytes of them, within these counts of clients.
_PERSONAL_BYTES = 8 << 20
_FEWEST_PERSONAL_CLIENTS = 4
_MOST_PERSONAL_CLIENTS = 64
_CAUSES_OF_NULL = {
    "auc": "a class does not occur",
    "average_precision": "a class does not occur",
    "c_index": "no pair of examples can be compared",
    "r2": "a target does not vary",
}


@dataclass(frozen=True)
class Indexes:
    """Where a run's examples are in its blocks of data."""

    clients: LayoutIndex
    """The clients' training examples."""
    evaluation: dict[str, LayoutIndex]
    """The splits on which the global model is scored."""
    personal: dict[str, LayoutIndex]
    """The held-out splits as they are divided among the training clients."""
    periods: "tuple[Indexes, ...]" = ()
    """Where the data changes as the run goes on: the indexes of each of its periods."""
    calendar: Calendar | None = None
    """Which rounds those periods are."""

    def in_round(self, round_number: int) -> "Indexes":
        """Return the indexes of the data that a round trains and is evaluated on."""
        return self.periods[self.calendar.find_period(round_number)] if self.calendar else self


class Evaluator:
    """Scores the global model, any further models of the method's, and each client's own model."""

    def __init__(self, services: RunServices, indexes: Indexes) -> None:
        self._services = services
        self._experiment = services.experiment
        self._config = services.experiment.config
        self._algorithm = services.experiment.algorithm
        self._indexes = indexes
        self._splits = indexes.evaluation | {f"own_{split}": index for split, index in indexes.personal.items()}
        self._groups = {split: SplitClients.of(index) for split, index in self._splits.items()}
        data = services.experiment.setup.data
        test_examples = indexes.evaluation["test"].examples if "test" in indexes.evaluation else 0
        if data.target_kind == "mask":  # only a few are kept, with their images, which no ε would cover
            self._may_keep_outputs = not self._config.privacy.is_on
        else:
            self._may_keep_outputs = not data.is_text and data.num_classes * test_examples <= KEPT_OUTPUTS

    def evaluate(
        self, checkpoint: Checkpoint, may_be_last: bool, notices: set[str]
    ) -> tuple[Row, dict[str, SplitResults]]:
        """Return the metrics, and if the run may end here also the test results, by the prefix of their metrics."""
        keeps_outputs = may_be_last and self._may_keep_outputs
        has_global_model = self._algorithm.traits.global_model
        scores = self._score_shared_models(checkpoint, keeps_outputs) if has_global_model else {}
        if self._experiment.is_personal:
            personal_scores = self._score_personal_models(checkpoint, keeps_outputs)
            scores = scores or dict(personal_scores)  # without a global model, they are also the run's plain scores
            scores |= {f"personal_{split}": split_scores for split, split_scores in personal_scores.items()}

        row: Row = {}
        for prefix, split_scores in scores.items():
            with error_context(f"in round {checkpoint.round}, merging the {prefix} metrics"):
                row |= split_scores.metrics(prefix, self._experiment.setup.data.predicts_tokens)
            self._check_metrics(checkpoint.round, prefix, row, notices)
        if has_global_model:
            row |= {name: value for name, value in self._measure_for_stages(checkpoint) if name not in row}
        if not may_be_last:
            return row, {}
        return row, {prefix: scores[prefix].results() for prefix in scores if prefix.endswith("test")}

    def _check_metrics(self, round_number: int, prefix: str, row: Row, notices: set[str]) -> None:
        # Under privacy, one client's rows must not decide whether there is a model. The loss is recorded as null.
        if not (math.isfinite(row[f"{prefix}_loss"]) or self._experiment.parts.is_private):
            if prefix.startswith("personal") and self._config.evaluation.finetune:
                raise DivergedError(f"Tuning diverged in round {round_number}. Try a lower evaluation.finetune.lr.")
            raise diverged(round_number, f"{prefix}_loss")
        main_metric = self._algorithm.setup.task.main_metric
        if main_metric and f"{prefix}_{main_metric}" not in row and prefix == "test":
            raise ConfigError(f"task: it records no {main_metric}, which is its main_metric.")
        for name in self._config.evaluation.metrics:
            if f"{prefix}_{name}" not in row:
                known = [key.removeprefix(f"{prefix}_") for key in row if key.startswith(f"{prefix}_")]
                raise ConfigError(
                    f"evaluation.metrics: the task has no {name}. {suggest_nearest(name, {*known, *BUILT_IN})}"
                )
        for name in self._experiment.metrics:
            if name in _CAUSES_OF_NULL and math.isnan(row[f"{prefix}_{name}"]):
                notices.add(f"{prefix}_{name} is null, since {_CAUSES_OF_NULL[name]} in that data.")

    # The models that all clients share

    def _score_shared_models(self, checkpoint: Checkpoint, keeps_outputs: bool) -> dict[str, SplitScores]:
        splits = self._splits if self._needs_own_splits() else self._indexes.evaluation
        jobs = [
            EvaluateSpan(
                round=checkpoint.round,
                split=split,
                span=span,
                owners=index.find_holders(span),
                groups=self._groups[split].of_examples[span.start : span.stop],
                keeps_outputs=keeps_outputs and split.endswith("test"),
            )
            for split, index in splits.items()
            for span in self._cut_into_spans(index, keeps_whole=self._algorithm.setup.task.couples_batch)
        ]
        scores: dict[str, SplitScores] = {}
        for candidate in self._list_candidates(checkpoint):
            is_first_global = not candidate.prefix and not scores.keys() & splits.keys()
            if is_first_global and not _are_equal(candidate.weights, checkpoint.weights):
                self._services.journal.set_flag("scores_other_weights")
            model = NamedWeights(self._name_model(candidate), candidate.weights)
            tallies = [outcome.result for outcome in self._services.pool.map(jobs, len(jobs), model)]
            for split in splits:
                name = f"{candidate.prefix}_{split}" if candidate.prefix else split
                split_tallies = [tally for job, tally in zip(jobs, tallies, strict=True) if job.split == split]
                with error_context(f"in round {checkpoint.round}, merging the {name} metrics"):
                    scores.setdefault(name, SplitScores(self._groups[split], self._experiment.metrics)).add(
                        split_tallies
                    )
        return scores

    def _needs_own_splits(self) -> bool:
        """Return whether the usual splits fail to give the global model's result on each client's own data."""
        partition = self._config.partition
        evaluation = self._indexes.evaluation
        test = evaluation.get("test")
        # A test split whose examples belong to no training client has been dealt out to test clients of its own.
        has_other_test_clients = test and test.clients > 1 and test.owners is None and partition.kind != "natural"
        differs_in_size = any(
            index.examples != evaluation[split].examples for split, index in self._indexes.personal.items()
        )
        return bool(partition.skews_inputs or has_other_test_clients or differs_in_size)

    def _list_candidates(self, checkpoint: Checkpoint) -> Iterator[Candidate]:
        """Yield the method's models to evaluate. They are made one at a time, since there may be many."""
        candidates = None
        for number in itertools.count():
            with error_context(f"in round {checkpoint.round}, choosing the models to evaluate"):
                self._services.seed_globals(checkpoint.round, "candidate", number)
                candidates = candidates or iter(self._algorithm.evaluated_models(checkpoint.weights, checkpoint.state))
                candidate = next(candidates, None)
            if candidate is None:
                return
            yield candidate

    def _name_model(self, candidate: Candidate) -> str:
        if candidate.model is None:
            return self._experiment.trained_model_name if candidate.is_client_model else GLOBAL_MODEL
        self._algorithm.initial_weights(candidate.model)  # which refuses an unknown name
        if candidate.model != GLOBAL_MODEL and not candidate.prefix:
            raise ConfigError(
                f"evaluated_models: the candidate of {candidate.model!r} needs a prefix, as it is not the run's model."
            )
        return candidate.model

    def _cut_into_spans(self, index: LayoutIndex, keeps_whole: bool = False) -> list[ExampleSpan]:
        length = max(1, index.examples) if keeps_whole else BATCHES_A_JOB * self._config.evaluation.batch_size
        return [index.span(start, min(start + length, index.examples)) for start in range(0, index.examples, length)]

    def _measure_for_stages(self, checkpoint: Checkpoint) -> Iterator[tuple[str, float]]:
        """Yield what the stages measure of the global model on held-out data, as a backdoor does its success."""
        stages = [name for name, stage in self._experiment.parts.stages.items() if stage.overrides("measure")]
        if not stages:
            return
        global_models = (candidate.weights for candidate in self._list_candidates(checkpoint) if not candidate.prefix)
        weights = next(global_models, checkpoint.weights)
        held_out = {
            split: index for split, index in self._indexes.evaluation.items() if split != "train" and index.examples
        }
        for stage in stages:
            for split, index in held_out.items():
                jobs = [EvaluateStageMetric(stage, split, span) for span in self._cut_into_spans(index)]
                sums: dict[str, Any] = {}
                for outcome in self._services.pool.map(jobs, len(jobs), weights):
                    add_sums(sums, outcome.result)
                for name, (total, count) in sums.items():
                    yield f"{split}_{name}", float(total / count) if count else math.nan

    # Each client's own model

    def _score_personal_models(self, checkpoint: Checkpoint, keeps_outputs: bool) -> dict[str, SplitScores]:
        needs_training_data = self._algorithm.personalizes() or bool(self._config.evaluation.finetune)
        groups = self._group_scored_clients(needs_training_data)
        # A generator, so that a job's states are read only when a worker is free for it.
        jobs = (
            self._make_personal_job(checkpoint.round, group, keeps_outputs, needs_training_data) for group in groups
        )
        inputs = self._make_personal_inputs(checkpoint, needs_training_data)
        tallies: dict[int, dict[str, Tally]] = {}
        for outcome in self._services.pool.map(jobs, len(groups), inputs):
            tallies |= outcome.result

        scores = {}
        for split in self._indexes.personal:
            split_groups = self._groups[f"own_{split}"]
            scores[split] = SplitScores(split_groups, self._experiment.metrics, is_personal=True)
            with error_context(f"in round {checkpoint.round}, merging the clients' {split} metrics"):
                scores[split].add([tallies[client][split] for client in split_groups.clients.tolist()])
        return scores

    def _group_scored_clients(self, needs_training_data: bool) -> list[list[int]]:
        """Return the clients that have held-out examples, with a list for each job."""
        by_split = [self._groups[f"own_{split}"].clients.tolist() for split in self._indexes.personal]
        clients = sorted(set().union(*by_split))
        if needs_training_data:
            return cut_into_groups(clients, self._indexes.clients, self._config.resources)
        fitting = _PERSONAL_BYTES // (self._experiment.client_bytes or 1)
        size = min(max(fitting, _FEWEST_PERSONAL_CLIENTS), _MOST_PERSONAL_CLIENTS)
        return [clients[start : start + size] for start in range(0, len(clients), size)]

    def _make_personal_inputs(self, checkpoint: Checkpoint, needs_training_data: bool) -> PersonalInputs:
        weights = checkpoint.weights if self._experiment.trained_model_name == GLOBAL_MODEL else None
        if not needs_training_data:
            return PersonalInputs(ModelVersion(weights), {})
        with self._services.running_hook(checkpoint.round, "personal"):
            message = self._algorithm.broadcast(checkpoint.state)
            return PersonalInputs(ModelVersion(weights, message), self._experiment.parts.broadcast(checkpoint.parts))

    def _make_personal_job(
        self, round_number: int, clients: list[int], keeps_outputs: bool, needs_training_data: bool
    ) -> EvaluatePersonalModels:
        kinds: tuple[ValueKind, ...] = ("state", "reply") if needs_training_data else ("state",)
        stored = self._services.journal.read_client_values(clients, kinds)
        members = [
            GroupMember(client, self._indexes.clients.client_span(client), stored.get(client, {})) for client in clients
        ]
        shares = [self._find_held_out_shares(client) for client in clients]
        return EvaluatePersonalModels(round_number, members, shares, keeps_outputs, needs_training_data)

    def _find_held_out_shares(self, client: int) -> dict[str, HeldOutShare]:
        shares = {}
        for split, index in self._indexes.personal.items():
            span = index.client_span(client)
            if span:
                shares[split] = HeldOutShare(span, int(self._groups[f"own_{split}"].of_examples[span.start]))
        return shares


def _are_equal(first: Weights, second: Weights) -> bool:
    return first is second or all(map(torch.equal, tree_leaves(first), tree_leaves(second)))


def evaluate_training_losses(
    services: RunServices, round_number: int, model: NamedWeights, clients: list[int]
) -> list[np.ndarray]:
    """Return each client's loss on each of its examples. For text, a sentence's mean stands once for each token."""
    if not clients:
        return []
    spans = services.clients.client_spans(clients)
    jobs = [EvaluateSpan(round_number, "clients'", span, services.clients.find_holders(span)) for span in spans]
    losses = []
    for outcome in services.pool.map(jobs, len(jobs), model):
        values = outcome.result.values
        if TOKENS in values:
            losses.append((values["loss"] / values[TOKENS]).repeat(values[TOKENS].astype(int)))
        else:
            losses.append(values["loss"])
    return losses
