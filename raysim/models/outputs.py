"""Reading what a model returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raysim.core.errors import ConfigError
from raysim.core.trees import map_tensors

# Its exponential is 0 in every type. With minus infinity, a product with a zero weight would not be a number.
_MASKED_LOGIT = -1e4


def logits_of(outputs: Any) -> Tensor:
    """Return a model's logits: its tensor, the `logits` of its dict or object, or the only tensor that it returns."""
    if isinstance(outputs, Tensor):
        return outputs
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
    if logits is None:
        logits = _find_only_tensor(outputs)
    if not isinstance(logits, Tensor):
        raise ConfigError(
            f"model.name: the model returns a {type(outputs).__name__}, with no `logits`, and not just one tensor. "
            "Return the logits alone, or name them, as in {'logits': logits, 'features': features}. A function in "
            "client.loss gets that whole dict. A task of your own gets the outputs in any form."
        )
    return logits


def mask_classes(outputs: Any, open_classes: range | None) -> Any:
    """Return a model's outputs, in which the classes outside a range have no probability. None masks nothing."""
    if open_classes is None:
        return outputs
    logits = logits_of(outputs)
    classes = torch.arange(logits.shape[1], device=logits.device)
    masked = logits.masked_fill((classes < open_classes.start) | (classes >= open_classes.stop), _MASKED_LOGIT)
    return map_tensors(lambda tensor: masked if tensor is logits else tensor, outputs)


def main_logits_of(outputs: Any) -> Tensor:
    """Return the logits as `logits_of` does, or those under `out`, where torchvision's segmentation models put them."""
    return logits_of(outputs["out"] if isinstance(outputs, Mapping) and "out" in outputs else outputs)


def pixel_logits_of(outputs: Any, size: tuple[int, ...]) -> Tensor:
    """Return a segmentation model's logits, shaped [batch, classes, *size].

    A single channel is the logit of class 1, as under a sigmoid.
    """
    logits = main_logits_of(outputs)
    if logits.shape[2:] != tuple(size):
        raise ConfigError(
            f"model.name: masks need outputs of the shape [batch, classes, {', '.join(map(str, size))}], and the model "
            f"gives {list(logits.shape)}. The zoo has unet."
        )
    return torch.cat([torch.zeros_like(logits), logits], dim=1) if logits.shape[1] == 1 else logits


def _find_only_tensor(outputs: Any) -> Tensor | None:
    """Return the tensor in a dict, tuple or list that holds exactly one."""
    values = list(outputs.values()) if isinstance(outputs, Mapping) else outputs
    if not isinstance(values, tuple | list):
        return None
    tensors = [value for value in values if isinstance(value, Tensor)]
    return tensors[0] if len(tensors) == 1 else None
