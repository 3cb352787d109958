"""What is known of a metric from its name alone, without importing its code."""

import re

BUILT_IN = ("auc", "average_precision", "f1", "balanced_accuracy", "ece", "top5", "r2", "rmse")
"""All the metrics that `evaluation.metrics` can add."""
ALWAYS_RECORDED = ("loss", "accuracy", "exact_match", "mae", "perplexity", "dice", "miou", "c_index", "entity_f1")
"""The metrics that the built-in tasks record without being asked."""
OF_STREAMS = ("average_accuracy", "forgetting")
"""The metrics that a stream of classes adds after each stage."""
EDGE_BYTES = "edge_bytes"
"""A method's metric for the traffic between edge servers and the server, in both directions. Reports count it."""
CLIENT_STATISTICS = ("mean", "worst", "std", "min", "max", "within")
"""The summaries of a metric over the clients, as in `test_accuracy_worst`."""

_LOWER_IS_BETTER = ("loss", "mae", "perplexity", "ece", "rmse", "forgetting")
_STATISTIC_SUFFIX = re.compile(f"_({'|'.join(CLIENT_STATISTICS)})$")


def get_base_metric(objective: str) -> str:
    """Return the metric that an objective summarises, such as `auc` for `auc_worst`."""
    return _STATISTIC_SUFFIX.sub("", objective)


def get_metric_mode(objective: str) -> str | None:
    """Return whether an objective is best at its `min` or its `max`, or None for a metric of a user's task."""
    if objective == "attack_success":
        return "min"
    metric = get_base_metric(objective)
    if metric not in (*ALWAYS_RECORDED, *BUILT_IN, *OF_STREAMS):
        return None
    return "min" if metric in _LOWER_IS_BETTER or objective.endswith("_std") else "max"


def make_metric_key(objective: str, split: str, is_personal: bool) -> str:
    """Return an objective's name among a round's metrics. A method with personal models is judged by those."""
    prefix = "personal_" if is_personal else ""
    return f"{prefix}{split}_{objective}"


def name_group_accuracy(group: int) -> str:
    """Return the name of the accuracy on one group of a stream's classes. The first group, 0, is named 1."""
    return f"group_{group + 1}_accuracy"


def is_share(metric: str) -> bool:
    """Return whether a metric is a share, which is shown as a percentage."""
    return "accuracy" in metric or metric.endswith(("attack_success", "forgetting"))
