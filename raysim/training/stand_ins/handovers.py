"""Keeping what one client's loss does to the worker's real module away from the next client."""

from torch import nn

from raysim.models.state.snapshots import Attributes, Snapshot


class Handovers:
    """The times that a stand-in has turned into the worker's module."""

    def __init__(self) -> None:
        self.count = 0
        self._snapshot: Snapshot | None = None

    def record(self, module: nn.Module) -> None:
        """Note the layers' attributes, children and hooks, before a loss gets at them."""
        self.count += 1
        self._snapshot = Snapshot()
        for layer in module.modules():
            self._snapshot.add("", Attributes(layer))
            for name, value in vars(layer).items():
                if isinstance(value, dict) and name != "_buffers":
                    self._snapshot.add("", value)

    def undo(self, module: nn.Module) -> None:
        """Put back what was noted. Otherwise a hook that a loss has left would reach some clients and not others."""
        if not self._snapshot:
            return
        self._snapshot.restore()
        self._snapshot = None
        for parameter in module.parameters():
            for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
                if hooks:
                    hooks.clear()
