"""The `kernels` execution path: a module in which some layers run quicker equivalents on the CPU."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# A linear layer defers its gradient if it has at least so many weights.
_LARGE_LINEAR = 1 << 16


@dataclass(frozen=True)
class DeferredGradient:
    """One call's share of a linear layer's gradient, as two factors whose product has not been computed yet."""

    weight: Tensor
    output_gradient: Tensor
    inputs: Tensor

    def add_to(self, target: Tensor, alpha: float) -> None:
        """Add a multiple of the gradient, in place, to a tensor that is shaped like the weight."""
        target.addmm_(self.output_gradient.T, self.inputs, alpha=alpha)


@dataclass(frozen=True)
class MemoryFormats:
    """The memory formats of a module's convolutions. Their outputs are channels-last unless they are named here."""

    contiguous: tuple[str, ...] = ()
    """The convolutions whose output must be contiguous, as where the model calls `Tensor.view` on it."""


class FastLayers:
    """Replaces the `forward` of each layer of a module that has a quicker equivalent."""

    def __init__(self, module: nn.Module, layout: MemoryFormats) -> None:
        self.deferred: list[DeferredGradient] | None = None
        """While this is a list, a backward pass leaves what it can there, and not in the weights' `grad`."""
        for name, layer in module.named_modules():
            if is_known_convolution(layer):
                layer.forward = functools.partial(_run_channels_last, layer, name in layout.contiguous)
            elif _is_large_linear(layer):
                layer.forward = functools.partial(self._run_linear, layer)
            elif type(layer) is nn.Sequential:
                order = _move_pooling_before_relu(list(layer))
                if order != list(layer):
                    layer.forward = functools.partial(_run_in_order, order)  # type: ignore[method-assign]
            elif _is_unfused_gelu(layer):
                layer.forward = functools.partial(functional.gelu, approximate="tanh")

    def _get_deferred_list(self, weight: Tensor) -> list[DeferredGradient] | None:
        """Return the list that this weight's gradient goes to, or None if autograd is to treat it as usual."""
        if self.deferred is not None and weight.requires_grad and weight.is_leaf and torch.is_grad_enabled():
            return self.deferred
        return None

    def _run_linear(self, layer: Any, inputs: Tensor) -> Tensor:
        """Run a linear layer whose weight's gradient, a product, is added straight into the weight."""
        weight = layer.weight
        deferred = self._get_deferred_list(weight)
        if deferred is None:
            return nn.Linear.forward(layer, inputs)
        rows = inputs.reshape(-1, layer.in_features)
        output = functional.linear(rows, weight.detach(), layer.bias)
        saved_rows = rows.detach()
        if not output.requires_grad:
            output = output.requires_grad_().clone()  # an in-place activation cannot follow a leaf

        def defer_gradient(gradient: Tensor) -> None:
            deferred.append(DeferredGradient(weight, gradient, saved_rows))

        output.register_hook(defer_gradient)
        # Not as a view, since autograd is slow to follow an in-place activation through one.
        reshaped: Tensor = torch.ops.aten._unsafe_view(output, (*inputs.shape[:-1], -1))
        return reshaped


def _run_channels_last(layer: Any, must_be_contiguous: bool, images: Tensor) -> Tensor:
    """Run a convolution in the memory format in which PyTorch's kernels for CPUs are fastest."""
    if images.ndim != 4:
        return nn.Conv2d.forward(layer, images)
    output = nn.Conv2d.forward(layer, images.contiguous(memory_format=torch.channels_last))
    return output.contiguous() if must_be_contiguous else output


def _run_in_order(layers: list[nn.Module], values: Any) -> Any:
    for layer in layers:
        values = layer(values)
    return values


def _move_pooling_before_relu(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the layers with each max pooling before its ReLU. They commute, and the ReLU then has fewer values."""
    order = list(layers)
    for start in range(len(order) - 2):
        first, second, third = order[start : start + 3]
        is_pooled_relu = type(first) is nn.Conv2d and type(second) is nn.ReLU and type(third) is nn.MaxPool2d
        if is_pooled_relu and not third.return_indices:
            order[start + 1] = third
            order[start + 2] = second
    return order


def is_known_convolution(layer: nn.Module) -> bool:
    """Return whether a layer is an ungrouped `nn.Conv2d` with a numeric padding of zeros."""
    return (
        type(layer) is nn.Conv2d
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


def has_fast_equivalent(layer: nn.Module) -> bool:
    """Return whether a layer has a quicker equivalent."""
    return is_known_convolution(layer) or _is_large_linear(layer) or _is_unfused_gelu(layer)


def _is_large_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and layer.weight.numel() >= _LARGE_LINEAR


def _is_unfused_gelu(layer: nn.Module) -> bool:
    """Return whether a layer is GPT-2's activation, which transformers computes in eight passes."""
    return type(layer).__module__ == "transformers.activations" and type(layer).__name__ == "NewGELUActivation"
