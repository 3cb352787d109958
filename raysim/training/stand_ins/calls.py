"""One call of a compiled network, as autograd sees it.

A call is one operation from the parameters to the outputs. If the head's input is asked for, it is two: the body's,
which gives that input, and the head's. In a trainer's own backward pass, an operation only notes the gradient that
arrives, for the kernels. In any other, the call is replayed on the real module, whose derivatives have any order.
"""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, nn

from raysim.training.compiled.replays import OptionalTensors, Replay, make_leaf
from raysim.training.stand_ins.profile import Head


class Tape:
    """What the calls of one training step, or of one teacher, have in common."""

    def __init__(self, realize: Callable[[], object]) -> None:
        self.realize: Callable[[], object] | None = realize
        """Makes the real module and replays the calls on it. It is None once the step is over."""
        self.is_recording = False
        """Whether the trainer's own backward pass is under way."""


class Operation:
    """The body, the head, or the whole network, in one call."""

    def __init__(self, call: "ModuleCall", features: Tensor | None = None) -> None:
        self.call = call
        self.features = features
        """For a head, the tensor that the caller has as its input."""
        self.gradient: Tensor | None = None
        """The gradient of its result that the trainer's backward pass has brought."""
        self.replay: Replay | None = None

    def differentiate(self, gradient: Tensor | None, count: int) -> OptionalTensors:
        """Return the gradients of the operation's `count` inputs, or leave them to the kernels."""
        tape = self.call.tape
        if gradient is None:
            return [None] * count
        if tape.realize is None:
            raise RuntimeError("a loss used the model's outputs of an earlier step. Detach those that you keep")
        if tape.is_recording and not self.call.is_replayed:
            self.gradient = gradient
            return [None] * count
        tape.realize()
        return self.get_replay().differentiate([gradient])

    def get_replay(self) -> Replay:
        """Return the operation's replay, once the real module has been made."""
        if self.replay is None:
            raise RuntimeError(
                "the inputs or the features were modified by an inplace operation after the model's call"
            )
        return self.replay


class _CompiledOperation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: tuple[Operation, Tensor], *sources: Tensor) -> Tensor:
        ctx.operation, result = arguments
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.operation.differentiate(gradients[0], len(ctx.needs_input_grad) - 1)


def _hook_real_node(node: Any, method: str, hook: Callable[..., Any]) -> Any:
    """Put a hook on an operation's node. It must see the gradients that only a replay gives to autograd."""
    if node.operation.call.tape.realize:
        node.operation.call.tape.realize()
    return getattr(torch._C._FunctionBase, method)(node, hook)


for _method in ("register_hook", "register_prehook"):
    setattr(vars(_CompiledOperation)["_backward_cls"], _method, partialmethod(_hook_real_node, _method))

# `Function.apply` only adds what `torch.func` needs, and no call under that gets here.
_apply_operation = super(torch.autograd.Function, _CompiledOperation).apply


class TrainedParameters:
    """The real module's parameters that train, by the operation that they are inputs of."""

    def __init__(self, by_name: Mapping[str, Tensor], head: Head | None) -> None:
        self.by_name = by_name
        self.head = head
        head_names = head.parameter_names if head else ()
        self.of_head = {name: parameter for name, parameter in by_name.items() if name in head_names}
        self.of_body = {name: parameter for name, parameter in by_name.items() if name not in head_names}


class ModuleCall:
    """All that it takes to repeat a call on the real module."""

    def __init__(self, tape: Tape, parameters: TrainedParameters, inputs: Tensor, copies_inputs: bool = True) -> None:
        """Without `copies_inputs`, a replay has no gradient if the caller has changed them, as is usual in PyTorch."""
        self.tape = tape
        self.inputs = inputs.clone(memory_format=torch.contiguous_format) if copies_inputs else inputs.contiguous()
        self._inputs_version = self.inputs._version
        self._parameters = parameters
        self._features_version = 0
        self.is_replayed = False
        # Autograd's graph owns the operations. With strong references, only the garbage collector could free them.
        self._body: weakref.ref[Operation] | None = None
        self._last: weakref.ref[Operation] | None = None

    def connect(self, outputs: Tensor, features: Tensor | None) -> tuple[Tensor, Tensor | None, list[Operation]]:
        """Return the kernels' results as part of autograd's graph, and the operations that give them, last first."""
        parameters = self._parameters
        if features is None:
            whole = Operation(self)
            self._last = weakref.ref(whole)
            return _apply_operation((whole, outputs), *parameters.by_name.values()), None, [whole]
        body = Operation(self)
        features = _apply_operation((body, features), *parameters.of_body.values())
        head = Operation(self, features)
        self._body = weakref.ref(body)
        self._last = weakref.ref(head)
        self._features_version = features._version
        return _apply_operation((head, outputs), features, *parameters.of_head.values()), features, [head, body]

    def replay(self, module: nn.Module) -> None:
        """Repeat the call on the real module, and give each operation that is still in use its graph."""
        body = self._body() if self._body else None
        last = self._last() if self._last else None
        self.is_replayed = True
        if not (body or last) or self.inputs._version != self._inputs_version:
            with torch.no_grad():
                module(self.inputs)
            return
        parameters = self._parameters
        leaves = {name: make_leaf(parameter) for name, parameter in parameters.by_name.items()}
        head_leaves = []

        def split_at_head(layer: nn.Module, layer_inputs: tuple[Tensor, ...]) -> Tensor:
            if body:
                body_leaves = [leaves[name] for name in parameters.of_body]
                body.replay = Replay([layer_inputs[0]], body_leaves, list(parameters.of_body.values()))
            head_leaves.extend([make_leaf(layer_inputs[0]), *(leaves[name] for name in parameters.of_head)])
            return head_leaves[0]

        with ExitStack() as hooks:
            if self._body and parameters.head:
                hooks.enter_context(module.get_submodule(parameters.head.name).register_forward_pre_hook(split_at_head))
            outputs = torch.func.functional_call(module, leaves, (self.inputs,))
        if last and last.features is None:
            last.replay = Replay([outputs], list(leaves.values()), list(parameters.by_name.values()))
        elif last and last.features is not None and last.features._version == self._features_version:
            last.replay = Replay([outputs], head_leaves, [last.features, *parameters.of_head.values()])
