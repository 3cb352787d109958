"""The coordinator runs the rounds, evaluates the model, and writes the metrics and the checkpoints."""

import time
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from raysim.algorithms.messages import GLOBAL_MODEL
from raysim.config.effects import Effect
from raysim.core.errors import RaysimError, error_context
from raysim.core.trees import map_tensors
from raysim.engine.experiment import Experiment
from raysim.engine.faults import MAX_ATTEMPTS, ResultsLostError
from raysim.engine.parts import SELECTION
from raysim.engine.server.columns import make_row
from raysim.engine.server.evaluation import Evaluator, Indexes
from raysim.engine.server.participation import Participation
from raysim.engine.server.round_state import RunServices
from raysim.engine.server.rounds import RoundRunner
from raysim.engine.server.worker_calls import EvaluationServer
from raysim.engine.work.pool import WorkerPool
from raysim.engine.work.results import ENGINE, MetricKey
from raysim.metrics.scores import SplitResults
from raysim.runs.best_state import chooses_evaluated_models
from raysim.runs.checkpoints import Checkpoint
from raysim.runs.journal import Journal
from raysim.runs.metrics_log import Row, replace_non_finite
from raysim.runs.outcomes.stopping import EarlyStopping


@dataclass(frozen=True)
class RoundReport:
    """What the driver hears of each round."""

    round: int
    row: Row | None
    """The round's metrics, or None where the coordinator has only gone back to a checkpoint."""
    results: dict[str, SplitResults] = field(default_factory=dict)
    """In the last round, the results on the test data, by the prefix of their metrics."""
    notices: list[str] = field(default_factory=list)
    is_checkpoint: bool = True
    is_last: bool = False
    stopped: str | None = None
    """Why `stopping` ends the run here."""


class Coordinator:
    """The driver calls `start` once, and then `advance` for each round."""

    def __init__(self, experiment: Experiment, indexes: Indexes, pool: WorkerPool, journal: Journal) -> None:
        self._experiment = experiment
        self._config = experiment.config
        self._algorithm = experiment.algorithm
        self._journal = journal
        self._pool = pool
        self._indexes = indexes
        self._use_data(indexes.in_round(0))
        self._stopping = EarlyStopping(self._config.stopping, self._config.evaluation.every, experiment.watched)
        self._participation = Participation(indexes.clients.clients) if self._config.is_timed else None
        self._evaluated_names: set[str] = set()

        initial = self._make_initial_checkpoint()
        self._latest: Checkpoint = map_tensors(Tensor.clone, initial)
        # A stored checkpoint is read by the structure of this one, which therefore need not keep the weights.
        self._template = replace(initial, weights=map_tensors(lambda vector: vector.new_empty(0), initial.weights))

    @property
    def model_bytes(self) -> int:
        return self._latest.weights.nbytes

    def start(self) -> RoundReport:
        """Continue from the newest checkpoint, or else evaluate the initial model as round 0."""
        self._template = replace(self._template, versions=[(0, None, self._make_template_of_message())])
        checkpoint, problems = self._journal.restore(self._template)
        if checkpoint is not None and self._algorithm.replays and checkpoint.round:
            self._journal.start_over()
        elif checkpoint is not None:
            self._enter_round(checkpoint.round)
            return self._resume(checkpoint, problems)
        row: Row = {"round": 0, "seconds": 0.0, "cohort": [], "bytes_up": 0, "bytes_down": 0}
        if self._config.is_timed:
            row["sim_seconds"] = 0.0
        return self._finish_round(_as_engine_metrics(row), set())

    def advance(self) -> RoundReport:
        """Run the next round, again if a node is lost with some of its results."""
        number = self._latest.round + 1
        began = time.perf_counter()
        self._enter_round(number)
        for _ in range(MAX_ATTEMPTS):
            try:
                self._latest, finished = self._rounds.run_round(self._latest, self._compares_updates)
            except ResultsLostError as error:
                self._journal.count_event("rounds_repeated")
                cause = error
            else:
                finished.report(ENGINE, {"seconds": time.perf_counter() - began})
                return self._finish_round(finished.metrics, finished.notices)
        raise RaysimError(f"The results of round {number} were lost {MAX_ATTEMPTS} times: {cause}")

    def _enter_round(self, number: int) -> None:
        indexes = self._indexes.in_round(number)
        if indexes is not self._current_indexes:
            self._use_data(indexes)

    def _use_data(self, indexes: Indexes) -> None:
        self._current_indexes = indexes
        self._services = RunServices(self._experiment, indexes.clients, self._pool, self._journal)
        self._rounds = RoundRunner(self._services)
        self._evaluator = Evaluator(self._services, indexes)

    def _make_initial_checkpoint(self) -> Checkpoint:
        parts = self._experiment.parts
        weights = self._experiment.model.weights
        sent = parts.sent(self._experiment.trained_model.weights)
        self._services.seed_globals(0, "server")
        return Checkpoint(0, weights, self._algorithm.init_server(weights), None, parts.init_server(sent))

    def _make_template_of_message(self) -> Any:
        """Return the method's first message, if the schedule may keep old versions of the model with theirs."""
        if not self._experiment.parts.compatibility.has(Effect.CHOSEN_COHORT, Effect.ASYNCHRONY):
            return None
        with error_context("before round 1, on the server"):
            return self._algorithm.broadcast(self._template.state)

    def _resume(self, checkpoint: Checkpoint, problems: list[str]) -> RoundReport:
        self._latest = checkpoint
        rows = self._journal.rows()
        # Round 0 has only the evaluation's metrics, and the clock's, whose name must stay the schedule's.
        self._evaluated_names = rows[0].keys() - {"sim_seconds"}
        for row in rows:
            self._stopping.see(row)
            if self._participation:
                self._participation.add_cohort(row["cohort"])
        notices = {f"{problem} Going back to round {checkpoint.round}." for problem in problems}
        if checkpoint.round < self._config.rounds and not self._stopping.reason:
            return RoundReport(checkpoint.round, None, notices=sorted(notices))
        # A resume can make a round the last that was not evaluated when it ran.
        scores, results = self._evaluate(True, notices)
        row = self._journal.amend_last_row(replace_non_finite(scores))
        return RoundReport(checkpoint.round, row, results, sorted(notices), is_last=True, stopped=self._stopping.reason)

    def _finish_round(self, metrics: dict[MetricKey, Any], notices: set[str]) -> RoundReport:
        """Evaluate the round's model if that is due, record its metrics, and save a checkpoint if that is due."""
        config = self._config
        number = self._latest.round
        ends_budget = self._ends_budget(metrics, notices)
        if self._participation:
            metrics |= _as_engine_metrics(self._participation.add_cohort(metrics[ENGINE, "cohort"]))

        is_evaluated = ends_budget or self._ends_period() or self._is_due(config.evaluation.every, number)
        if is_evaluated or self._is_due(config.checkpoint.every, number):
            self._prepare_for_evaluation()
        results: dict[str, SplitResults] = {}
        if is_evaluated:
            scores, results = self._evaluate(ends_budget or config.stopping.watches, notices)
            metrics |= _as_engine_metrics(scores)
            self._evaluated_names = self._evaluated_names or set(scores)

        row = replace_non_finite(make_row(metrics, self._experiment.parts, self._evaluated_names, notices))
        self._stopping.see(row)
        is_last = ends_budget or bool(self._stopping.reason)
        is_checkpoint = is_last or self._is_due(config.checkpoint.every, number)
        if self._experiment.is_trial and (is_last or number == 0):
            is_checkpoint = False
        if is_checkpoint and number and not (is_last or self._ends_period()):
            self._rounds.start_next_round(self._latest, self._compares_updates)
        self._save(row, is_checkpoint)
        return RoundReport(
            number, row, results if is_last else {}, sorted(notices), is_checkpoint, is_last, self._stopping.reason
        )

    def _ends_budget(self, metrics: dict[MetricKey, Any], notices: set[str]) -> bool:
        """Return whether this round uses up the run's rounds, its simulated time or its real time."""
        config = self._config
        is_out_of_simulated_time = self._stopping.is_sim_time_spent(metrics.get((SELECTION, "sim_seconds"), 0))
        if self._latest.round != config.rounds:
            return is_out_of_simulated_time or self._stopping.would_run_out_of_time(metrics[ENGINE, "seconds"])
        if config.stopping.sim_seconds and not is_out_of_simulated_time:
            notices.add("The run used up its rounds before stopping.sim_seconds. Raise rounds, for an equal budget.")
        return True

    def _ends_period(self) -> bool:
        calendar = self._indexes.calendar
        return calendar is not None and self._latest.round in calendar.last_rounds

    def _prepare_for_evaluation(self) -> None:
        number = self._latest.round
        if not self._algorithm.prepares_evaluation():
            return
        with self._services.running_hook(number, "before evaluation"):
            server = EvaluationServer(self._services, number, self._algorithm.before_round(self._latest.weights))
            self._latest = replace(self._latest, weights=self._algorithm.before_evaluation(server))

    def _evaluate(self, may_be_last: bool, notices: set[str]) -> tuple[Row, dict[str, SplitResults]]:
        began = time.perf_counter()
        row, results = self._evaluator.evaluate(self._latest, may_be_last, notices)
        if self._indexes.calendar and self._ends_period():
            earlier_rows = self._journal.rows()[: self._latest.round]
            row |= self._indexes.calendar.summarize([*earlier_rows, row])
        return row | {"evaluation_seconds": time.perf_counter() - began}, results

    def _save(self, row: Row, is_checkpoint: bool) -> None:
        """Write the row, the best model if this is it, and the checkpoint, in an order that survives a crash."""
        latest = self._latest
        improvements = self._stopping.improvements
        is_best = improvements[-1:] == [latest.round]
        if is_best and (self._experiment.is_personal or chooses_evaluated_models(self._algorithm)):
            self._journal.keep_best_state(latest, self._template)
        keeps_snapshot = self._config.diagnostics.distance and self._has_diagnostics(latest.round)
        snapshot = latest.weights.parameters if keeps_snapshot else None
        self._journal.record(row, snapshot, latest.weights if is_best else None)
        if is_checkpoint:
            self._journal.checkpoint(latest, self._template, self._config.checkpoint.keep)
        if improvements and (is_best or is_checkpoint):
            self._journal.drop_unneeded_bests(improvements)

    def _compares_updates(self, number: int) -> bool:
        may_read_updates = self._experiment.parts.compatibility.allows(Effect.READS_SINGLE_UPDATES)
        return may_read_updates and self._has_diagnostics(number)

    def _has_diagnostics(self, number: int) -> bool:
        every = self._config.diagnostics.every
        # Clients with a model of their own send no update to compare.
        sends_updates = self._experiment.trained_model_name == GLOBAL_MODEL and self._algorithm.traits.global_model
        return bool(every) and sends_updates and self._is_due(every, number)

    def _is_due(self, every: int, number: int) -> bool:
        return number in (0, self._config.rounds) or (every > 0 and number % every == 0)


def _as_engine_metrics(row: Row) -> dict[MetricKey, Any]:
    return {(ENGINE, name): value for name, value in row.items()}
