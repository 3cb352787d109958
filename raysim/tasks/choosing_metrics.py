"""Choosing a run's metrics: those that `evaluation.metrics` names, and the task's own."""

from raysim.config.hook_names import check_hook_names
from raysim.config.schema import Config
from raysim.config.tasks import BUILT_IN_TASKS, check_metrics
from raysim.core import metric_names
from raysim.core.errors import ConfigError
from raysim.core.notices import notify
from raysim.data.description import Description
from raysim.metrics import ranked, summed
from raysim.metrics.base import Metric, Metrics, RankedMetric
from raysim.tasks.base import Task

# Names that are clearly the positive one of two classes.
_USUAL_POSITIVES = ("1", "true", "yes", "y", "positive", "present")


def make_built_in_metric(name: str, are_tags: bool) -> Metric | RankedMetric:
    """Return the built-in metric of this name. `are_tags` says that an example may have several labels."""
    metrics: Metrics = {
        "auc": ranked.Auc(),
        "average_precision": ranked.AveragePrecision(),
        "f1": summed.F1(are_tags),
        "balanced_accuracy": summed.BalancedAccuracy(),
        "ece": summed.CalibrationError(),
        "top5": summed.Top5(),
        "r2": summed.R2(),
        "rmse": summed.RootMeanSquareError(),
    }
    return metrics[name]


def choose_metrics(config: Config, task: Task, data: Description, most_examples: int) -> Metrics:
    """Return the run's metrics that are no mean over examples. `most_examples` is the size of the largest split."""
    task_metrics = dict(task.merged_metrics())
    _check_task_metrics(task_metrics)
    _check_main_metric(task, task_metrics)
    names = [name for name in config.evaluation.metrics if name in metric_names.BUILT_IN and name not in task_metrics]
    _check_metrics_suit_targets(names, data)
    if "auc" in names or "average_precision" in names:
        _check_score_count(most_examples * data.num_classes)
    if "top5" in names and data.num_classes <= 5:
        notify(f"With {data.num_classes} classes, top5 is always 1.")
    if data.has_classes and ("f1" in names or "average_precision" in names):
        _notify_of_positive_class(config, data)
    metrics: Metrics = {name: make_built_in_metric(name, are_tags=data.target_kind == "tags") for name in names}
    if config.stream.kind == "classes":
        for number, classes in enumerate(config.stream.group_classes(data.num_classes)):
            metrics[metric_names.name_group_accuracy(number)] = summed.GroupAccuracy(classes)
    return metrics | task_metrics


def _check_metrics_suit_targets(names: list[str], data: Description) -> None:
    """Hold a user's task to the metrics of the first built-in task with the same kind of targets."""
    similar = next(name for name, task in BUILT_IN_TASKS.items() if task.traits.target_kind == data.target_kind)
    check_metrics(names, similar, "evaluation.metrics")


def _check_task_metrics(metrics: Metrics) -> None:
    for name, metric in metrics.items():
        if not isinstance(metric, Metric | RankedMetric):
            raise ConfigError(f"task: merged_metrics must give {name!r} as an instance of a subclass of raysim.Metric.")
        check_hook_names(type(metric), "task")


def _check_main_metric(task: Task, metrics: Metrics) -> None:
    """Refuse a main metric unless all that speaks of it agrees on whether it is best at its `max` or its `min`."""
    name = task.main_metric
    if not name:
        return
    mode = task.main_metric_mode or metric_names.get_metric_mode(name)
    if mode not in ("max", "min"):
        raise ConfigError(f'task: say whether {name} is best at its "max" or its "min", as main_metric_mode.')
    other_modes = {metric_names.get_metric_mode(name), metrics[name].mode if name in metrics else None}
    if other_modes - {mode, None}:
        raise ConfigError(
            f"task: the main metric {name} is to be best at its {mode}, but its Metric's mode, or the built-in metric "
            "of that name, says the opposite."
        )


def _check_score_count(count: int) -> None:
    if count > ranked.MOST_SCORES:
        raise ConfigError(
            f"evaluation.metrics: auc and average_precision would sort {count:,} scores, one for each example and "
            f"class. The limit is {ranked.MOST_SCORES:,}. Set evaluation.limit."
        )


def _notify_of_positive_class(config: Config, data: Description) -> None:
    """Say which of two classes counts as positive, unless the user chose it or its name makes it plain."""
    if data.num_classes != 2 or config.data.classes or not data.classes:
        return
    positive = data.classes[1]
    if positive.lower() not in _USUAL_POSITIVES:
        notify(f"f1 and average_precision take {positive!r} for the positive class: the second in data.classes.")
