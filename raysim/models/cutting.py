"""Cutting a model into a front and a back, by following one forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from raysim.core.errors import ConfigError, suggest_nearest
from raysim.core.trees import tree_leaves
from raysim.data.description import Description
from raysim.models.freezing import run_on_sample


@dataclass(frozen=True)
class Cut:
    """A model's front: all that runs up to the end of one layer."""

    layer: str
    front: frozenset[str]
    """The names of the front's parameters and buffers."""
    crossing_bytes: int
    """The size of the one tensor that passes to the back, for one example."""
    share: float
    """The front's share of the model's multiplications."""


def find_cut(module: nn.Module, data: Description, layer: str | None, key: str = "cut") -> Cut:
    """Cut a model after a layer, or else after the first with parameters that allows it. Errors begin with `key`."""
    layers = {name: candidate for name, candidate in module.named_modules() if name}
    if layer is not None:
        if layer not in layers:
            raise ConfigError(f"{key}: the model has no layer {layer!r}. {suggest_nearest(layer, layers)}")
        return _cut_after(module, data, layer, key)
    for name in _list_inner_layers_first(module):
        if any(parameter.requires_grad for parameter in module.get_submodule(name).parameters()):
            with suppress(ConfigError):
                return _cut_after(module, data, name, key)
    raise ConfigError(f"{key}: the model has no layer after which just one tensor passes on to further parameters.")


def _list_inner_layers_first(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the layers' names, with each block after its own layers, since it ends later than they do."""
    for name, child in module.named_children():
        yield from _list_inner_layers_first(child, f"{prefix}{name}.")
        yield prefix + name


def _cut_after(module: nn.Module, data: Description, layer: str, key: str) -> Cut:
    counter = FlopCounterMode(display=False)
    tracker = _CrossingTracker(counter)
    with (
        module.register_forward_pre_hook(tracker.note_inputs, with_kwargs=True),
        module.register_forward_hook(tracker.note_outputs),
        module.get_submodule(layer).register_forward_hook(tracker.note_cut),
        _using_plain_operations(),
        counter,
        tracker,
    ):
        run_on_sample(module, data)

    if len(tracker.cut_outputs) != 1:
        raise ConfigError(
            f"{key}: {layer!r} runs {len(tracker.cut_outputs)} times in a forward pass, and must run once."
        )
    (crossing,) = tracker.cut_outputs
    if not isinstance(crossing, Tensor) or tracker.has_second_crossing:
        raise ConfigError(
            f"{key}: just one tensor may pass from the front to the back, and after {layer!r} there are more, as with "
            "a skip connection. Cut at the end of a block."
        )
    front = _name_tensors(module, tracker.read_by_front)
    back = _name_tensors(module, tracker.read_by_back)
    if front & back:
        raise ConfigError(f"{key}: {min(front & back)} is used on both sides of {layer!r}.")
    if not any(name in back for name, _ in module.named_parameters()):
        raise ConfigError(f"{key}: no parameters come after {layer!r}, so the server would hold nothing.")
    share = tracker.front_operations / max(counter.get_total_flops(), 1)
    return Cut(layer, frozenset(front), crossing.nbytes // tracker.examples, share)


@contextmanager
def _using_plain_operations() -> Iterator[None]:
    """Keep PyTorch from its fused recurrent layers and attention, whose multiplications are not counted."""
    had_fast_attention = torch.backends.mha.get_fastpath_enabled()
    had_mkldnn = torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_attention)
        torch.backends.mkldnn.enabled = had_mkldnn


def _name_tensors(module: nn.Module, read_ids: set[int]) -> set[str]:
    """Return the names of the parameters that were read, and of all the buffers of each layer that was."""
    names = {name for name, parameter in module.named_parameters() if id(parameter) in read_ids}
    for prefix, layer in module.named_modules():
        buffers = dict(layer.named_buffers(prefix, recurse=False))
        if any(id(buffer) in read_ids for buffer in buffers.values()):
            names.update(buffers)
    return names


class _CrossingTracker(TorchDispatchMode):
    """Notes which tensors each half reads, and whether the back reads anything else that came from the inputs."""

    def __init__(self, counter: FlopCounterMode) -> None:
        super().__init__()
        self._counter = counter
        # The tensors are kept, so that no later one takes an id that is listed here.
        self._from_inputs: dict[int, Tensor] = {}
        self.examples = 1
        self.cut_outputs: list[Any] = []
        self.read_by_front: set[int] = set()
        self.read_by_back: set[int] = set()
        self.has_second_crossing = False
        self.front_operations = 0

    def note_inputs(self, module: nn.Module, inputs: Any, named_inputs: Any) -> None:
        tensors = _list_tensors((inputs, named_inputs))
        self._from_inputs = {id(tensor): tensor for tensor in tensors}
        self.examples = len(tensors[0])

    def note_cut(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        self.cut_outputs.append(output)
        self._from_inputs.pop(id(output), None)
        self.front_operations = self._counter.get_total_flops()

    def note_outputs(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        self.has_second_crossing |= any(id(tensor) in self._from_inputs for tensor in _list_tensors(outputs))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = {id(tensor) for tensor in _list_tensors((args, kwargs))}
        reads_inputs = not operands.isdisjoint(self._from_inputs)
        result = operation(*args, **(kwargs or {}))
        if self.cut_outputs:
            self.read_by_back |= operands
            self.has_second_crossing |= reads_inputs
        elif self._from_inputs:
            self.read_by_front |= operands
            if reads_inputs:
                self._from_inputs |= {id(tensor): tensor for tensor in _list_tensors(result)}
        return result


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
