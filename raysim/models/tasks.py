"""A task is a loss and some metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from torch.nn import functional

from raysim.config.hook_names import check_hook_names
from raysim.core.errors import ConfigError
from raysim.storage import usercode

if TYPE_CHECKING:
    from raysim.metrics.base import Metric


class Task(ABC):
    """Subclass this for a loss and metrics of your own. Both give one value for each example."""

    regression: ClassVar[bool] = False
    """False: targets are class numbers, shaped [batch]. True: they are floats, shaped [batch, outputs]."""
    couples_batch: bool = False
    """An example's loss or metric depends on the others in its batch, as Cox's does. raysim also detects this."""

    @abstractmethod
    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """The loss of each example, as with ``reduction="none"``."""

    def metrics(self, outputs: Any, targets: Tensor) -> dict[str, Tensor]:
        """Further values of each example. Their means are recorded as ``test_<name>`` and so on."""
        return {}

    def merged_metrics(self) -> "Mapping[str, Metric]":
        """Metrics that are no mean over examples, such as a precision, by the names to record them under."""
        return {}

    def mean_loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets).mean()


def logits_of(outputs: Any) -> Tensor:
    """A model may return them in a dict or an object, as those of transformers do."""
    if isinstance(outputs, Tensor):
        return outputs
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
    if logits is None and isinstance(outputs, Mapping | tuple | list):
        held = [v for v in (outputs.values() if isinstance(outputs, Mapping) else outputs) if isinstance(v, Tensor)]
        logits = held[0] if len(held) == 1 else None
    if not isinstance(logits, Tensor):
        raise ConfigError(
            f"model.name: the model returns a {type(outputs).__name__}, with no `logits`, and not just one tensor. "
            "Return those, or give a task of your own, which gets the outputs as they are."
        )
    return logits


class Classification(Task):
    """Cross-entropy, and top-1 accuracy."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits_of(outputs), targets, reduction="none")

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": logits_of(outputs).argmax(dim=1) == targets}


class Regression(Task):
    """Squared error, and absolute error, each a mean over the outputs."""

    regression = True

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (logits_of(outputs).reshape(targets.shape) - targets).square().mean(dim=1)

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"mae": (logits_of(outputs).reshape(targets.shape) - targets).abs().mean(dim=1)}


class MultiLabel(Task):
    """Binary cross-entropy and accuracy, each a mean over the labels, and whether all of them are right."""

    regression = True

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = logits_of(outputs).reshape(targets.shape)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)

    def metrics(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        is_right = (logits_of(outputs).reshape(targets.shape) > 0) == targets.bool()
        return {"accuracy": is_right.double().mean(dim=1), "exact_match": is_right.all(dim=1)}


_BUILT_IN = {"classification": Classification, "multilabel": MultiLabel, "regression": Regression}


def find_task(name: Any) -> Task:
    if isinstance(name, str) and name == "next_token":
        from raysim.models.next_token import NextToken  # which imports this module

        return NextToken()
    found = _BUILT_IN[name] if isinstance(name, str) and name in _BUILT_IN else usercode.resolve(name, "task")
    if isinstance(found, Task):
        check_hook_names(type(found), "task")
        return found
    shown = usercode.describe(name)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ConfigError(f"task: {shown} must be a subclass of raysim.Task, with a loss method.")
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(f"task: {shown} lacks the method {', '.join(missing)}.")
    check_hook_names(found, "task")
    try:
        return found()
    except TypeError as error:
        raise ConfigError(f"task: {shown} cannot be made without arguments: {error}.") from None
