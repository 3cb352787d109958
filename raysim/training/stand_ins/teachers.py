"""The backends of `Client.module`: a model in eval mode, on a compiled network of its own."""

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raysim.core.weights import Weights
from raysim.models.stand_ins import Backend, make_stand_in
from raysim.training.compiled.network import CompiledNetwork
from raysim.training.stand_ins.calls import ModuleCall, Tape, TrainedParameters
from raysim.training.stand_ins.profile import ModuleProfile
from raysim.training.torch_modes import default_modes, has_unusual_modes

BuildModule = Callable[[Weights, Mapping[str, Tensor]], nn.Module]
"""Returns a real module in eval mode with these weights. It takes the given parameters as its own."""
_MOST_IDLE_NETWORKS = 4


class _LoadedNetwork:
    """A copy of some weights in a network, which goes back to the idle ones when nobody needs it any more."""

    def __init__(self, network: CompiledNetwork, weights: Weights, idle_networks: deque[CompiledNetwork]) -> None:
        self.network = network
        self._idle_networks = idle_networks
        self.step = network.load(weights, network.packing.trained_size)
        self._counters = weights.counters.clone()

    def read_weights(self) -> Weights:
        network = self.network
        parameters = torch.empty(network.packing.flat_size, dtype=network.dtype)
        network.packing.unpack(network.vectors.weights, parameters)
        return Weights(parameters, network.statistics, self._counters)

    def __del__(self) -> None:
        self._idle_networks.append(self.network)


class Teachers:
    """Makes a worker's stand-ins for modules in eval mode, and reuses their networks."""

    def __init__(self, profile: ModuleProfile, build_network: Callable[[], CompiledNetwork]) -> None:
        self._profile = profile
        self._build_network = build_network
        self._idle_networks: deque[CompiledNetwork] = deque(maxlen=_MOST_IDLE_NETWORKS)
        self._shared: _LoadedNetwork | None = None
        self._shared_source: Callable[[], Weights | None] = lambda: None

    def make(self, weights: Weights, is_constant: bool, build_module: BuildModule) -> nn.Module:
        """Return a stand-in with a copy of the weights. Those that are `is_constant` are packed once for all."""
        if not is_constant:
            loaded = self._load(weights)
        elif self._shared and self._shared_source() is weights:
            loaded = self._shared
        else:
            self._shared = None  # frees its network first
            loaded = self._shared = self._load(weights)
            self._shared_source = weakref.ref(weights)
        return make_stand_in(self._profile.stand_in_class, _Teacher(self._profile, loaded, build_module))

    def _load(self, weights: Weights) -> _LoadedNetwork:
        with torch.inference_mode(False):  # The network outlives the caller's mode.
            network = self._idle_networks.pop() if self._idle_networks else self._build_network()
            return _LoadedNetwork(network, weights, self._idle_networks)


class _Teacher(Backend):
    """Evaluates in the kernels. A gradient through it makes it the real module."""

    is_training = False

    def __init__(self, profile: ModuleProfile, loaded: _LoadedNetwork, build_module: BuildModule) -> None:
        super().__init__()
        self._profile = profile
        self._loaded: _LoadedNetwork | None = loaded
        self._build_module = build_module
        self._shared_state = profile.shared_state.take_snapshot()
        self._is_frozen = False
        self._parameters: TrainedParameters | None = None
        self._calls: list[weakref.ref[ModuleCall]] = []
        """The calls that autograd may yet differentiate."""

    def freeze(self) -> None:
        if self._parameters:
            super().freeze()
        self._is_frozen = True

    def _call_network(self, inputs: Any, with_features: bool) -> tuple[Tensor, Tensor | None] | None:
        assert self._loaded
        network = self._loaded.network
        head = self._profile.head if with_features else None
        if with_features and not head:
            return None
        if not (network.takes(inputs) and inputs.shape[0] <= self._profile.largest_batch):
            return None
        has_gradients = torch.is_grad_enabled()
        if (has_gradients and inputs.requires_grad) or has_unusual_modes() or self._shared_state.has_changed():
            return None
        outputs, features = network.evaluate(self._loaded.step, inputs, head.source if head else None)
        if head and features is not None:
            # Autograd would not let the caller change an operation's result in place if that were a view.
            features = features.view(-1, *head.input_shape).data
        if self._is_frozen or not has_gradients:
            return outputs, features
        call = ModuleCall(Tape(self.realize), self._get_parameters(), inputs)
        self._calls = [*(earlier for earlier in self._calls if earlier()), weakref.ref(call)]
        return call.connect(outputs, features)[:2]

    def _get_parameters(self) -> TrainedParameters:
        """Return the parameters that the real module will have. Until then they take no memory."""
        if not self._parameters:
            assert self._loaded
            zero = torch.zeros((), dtype=self._loaded.network.dtype)
            shapes = self._profile.parameter_shapes
            by_name = {name: nn.Parameter(zero.expand(shape)) for name, shape in shapes.items()}
            self._parameters = TrainedParameters(by_name, self._profile.head)
        return self._parameters

    def _make_module(self) -> nn.Module:
        assert self._loaded
        with default_modes(), self._shared_state.restored():
            parameters = self._parameters.by_name if self._parameters else {}
            module = self._build_module(self._loaded.read_weights(), parameters)
            for reference in self._calls:
                if call := reference():
                    call.replay(module)
        self._loaded = None
        return module.requires_grad_(False) if self._is_frozen else module
