"""A piece of autograd's graph that stays apart from the caller's, and still has derivatives of any order.

A replay comes too late to become part of the graph that the caller holds. If the caller's backward pass ran through
both, it would free the replay's saved tensors while an operation of the first still needed them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

OptionalTensors = Sequence[Tensor | None]


def make_leaf(tensor: Tensor) -> Tensor:
    """Return the same values as the start of a new graph. The hooks of `tensor` do not see that graph."""
    return tensor.detach().requires_grad_(tensor.requires_grad)


class Replay(NamedTuple):
    """Some results, computed from leaves that stand for tensors of the caller's graph."""

    results: OptionalTensors
    leaves: Sequence[Tensor]
    inputs: Sequence[Tensor]
    """The caller's tensor for each leaf."""

    def differentiate(self, result_gradients: OptionalTensors) -> OptionalTensors:
        """Return the gradient of each input. While gradients are enabled, those can be differentiated again."""
        results = []
        gradients = []
        for result, gradient in zip(self.results, result_gradients, strict=True):
            if result is not None and result.requires_grad and gradient is not None:
                results.append(result)
                gradients.append(gradient)
        if not results:
            return [None] * len(self.leaves)
        has_higher_order = torch.is_grad_enabled()
        gradient_leaves = [make_leaf(gradient) for gradient in gradients] if has_higher_order else gradients
        wanted = [leaf for leaf in self.leaves if leaf.requires_grad]
        found = iter(
            torch.autograd.grad(
                results, wanted, gradient_leaves, retain_graph=True, create_graph=has_higher_order, allow_unused=True
            )
        )
        input_gradients = [next(found) if leaf.requires_grad else None for leaf in self.leaves]
        if not has_higher_order:
            return input_gradients
        derivative = Replay(input_gradients, [*self.leaves, *gradient_leaves], [*self.inputs, *gradients])
        connected: OptionalTensors = _ReplayOperation.apply(derivative, *derivative.inputs)
        return connected


class _ReplayOperation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        ctx.replay = replay
        ctx.set_materialize_grads(False)
        return tuple(None if result is None else result.clone() for result in replay.results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.replay.differentiate(gradients)
