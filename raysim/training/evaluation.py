"""A model's loss and metrics on a run of examples."""

import numpy as np
import torch
from torch import Tensor

from raysim.data.blocks import Examples
from raysim.training.client import Equipment


@torch.no_grad()
def evaluate(equipment: Equipment, examples: Examples) -> dict[str, np.ndarray]:
    """Each metric of each example, in float64, under the weights that the model holds."""
    module, task = equipment.model.module.eval(), equipment.task
    size = equipment.config.evaluation.batch_size
    values: dict[str, list[Tensor]] = {}
    for batch in equipment.preprocessor.batches(examples, np.arange(len(examples)), size):
        outputs = module(batch.inputs)
        measured = {"loss": task.loss(outputs, batch.targets), **task.metrics(outputs, batch.targets)}
        for name, value in measured.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (len(batch),):
                raise ValueError(
                    f"the task's {name!r} must be a tensor with one value for each example, "
                    "as reduction='none' gives, and not a mean over the batch"
                )
            values.setdefault(name, []).append(value.reshape(len(batch), -1).double().mean(dim=1))
    return {name: torch.cat(pieces).cpu().numpy() for name, pieces in values.items()}
