"""The backend of the module that a method's `loss` gets: a model in train mode, on the trainer's compiled network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raysim.core.weights import Weights
from raysim.models.stand_ins import Backend
from raysim.training.backward import run_backward
from raysim.training.batches import Batch
from raysim.training.compiled.network import CompiledNetwork, ExecutionPlan
from raysim.training.compiled.passes import Mode
from raysim.training.compiled.program import StepState
from raysim.training.layers import may_be_recomputed
from raysim.training.stand_ins.calls import ModuleCall, Operation, Tape, TrainedParameters
from raysim.training.stand_ins.handovers import Handovers
from raysim.training.stand_ins.profile import ModuleProfile
from raysim.training.torch_modes import default_modes, has_unusual_modes
from raysim.training.worker_model import WorkerModel

# Each call of a step has an arena and programs of its own. A loss with more calls than this gets the real module.
_MOST_CALLS = 8


class _TrainingCall(ModuleCall):
    """A call in train mode, with what its backward pass in the kernels needs."""

    plan: ExecutionPlan
    kernel_inputs: Tensor
    seeds: Any
    generator_state: Tensor | None = None
    """That of PyTorch's global generator before the call, if the network draws from it."""


class Student(Backend):
    """Evaluates a loss of the module, one step after another, and takes it back through the kernels.

    The real module is the worker's. Autograd's graph starts at its parameters, which get their values only if the loss
    turns out to need them.
    """

    is_training = True

    def __init__(
        self,
        network: CompiledNetwork,
        profile: ModuleProfile,
        model: WorkerModel,
        handovers: Handovers,
        trained_names: frozenset[str],
        seed: int,
    ) -> None:
        super().__init__()
        self._network = network
        self._profile = profile
        self._model = model
        self._handovers = handovers
        handovers.undo(model.module)
        self._trained_names = trained_names
        self._seed = seed
        self._draws_globally = network.graph.draws_globally
        self._shared_state = profile.shared_state.take_snapshot()
        by_name = dict(zip(profile.parameter_shapes, model.parameters, strict=True))
        self._parameters = TrainedParameters(by_name, profile.head)
        # Autograd makes a parameter's node anew for each graph, unless another graph keeps it.
        self._parameter_views = [parameter.view_as(parameter) for parameter in model.parameters]
        # Where all weights train, PyTorch too needs the inputs unchanged. Statistics need them without a gradient.
        trains_all = trained_names.issuperset(network.packing.slices)
        self._copies_inputs = not trains_all or bool(network.statistics.numel())
        self.read_weights: Callable[[], Weights] | None = None
        """Returns the weights for the real module. In a step, the student puts back the statistics of its start."""

        # These belong to the present step.
        self._tape: Tape | None = None
        self._step = StepState()
        self._step_number = 0
        self._is_plain_sgd = False
        self._statistics: Tensor | None = None
        self._calls: list[tuple[_TrainingCall, list[Operation]]] = []

    def has_mode(self, trains: bool) -> bool:
        """Under a mask, some norm layers may be in eval mode."""
        return trains is True and self._trained_names == self._network.all_names

    def begin_step(self, step: StepState, number: int, is_plain_sgd: bool) -> None:
        """With `is_plain_sgd`, the first call's backward pass may take some of the step itself."""
        self._tape = Tape(self.realize)
        self._step = step
        self._step_number = number
        self._is_plain_sgd = is_plain_sgd
        statistics = self._network.statistics
        self._statistics = statistics.clone() if statistics.shape[0] else None

    def end_step(self) -> None:
        if self._tape:
            self._tape.realize = None
        self._tape = None
        self._statistics = None
        self._calls = []

    def differentiate(self, loss: Callable[[nn.Module, Batch], Tensor], stand_in: nn.Module, batch: Batch) -> Tensor:
        """Return the batch's loss, after autograd has taken it back to the network's results."""
        assert self._tape
        value = loss(stand_in, batch)
        for _, operations in self._calls:
            features = operations[0].features if operations else None
            # Only the real module's head tells autograd its share of this tensor's gradient.
            if features is not None and (features._backward_hooks or features.retains_grad):
                self.realize()
        self._tape.is_recording = True
        run_backward(value)
        self._tape.is_recording = False
        return value

    def find_unreached(self) -> frozenset[str]:
        """Return the names of the parameters that train, but that the step's loss does not depend on."""
        unreached = self._parameters.by_name
        for _, operations in self._calls:
            if operations and operations[0].gradient is not None:
                return frozenset()
            if operations and operations[-1].gradient is not None:
                unreached = self._parameters.of_head
        return self._trained_names.intersection(unreached)

    def run_backward_passes(self) -> ExecutionPlan | None:
        """Add each call's gradient to the network's. Return the call's plan if there was only one."""
        step = self._step
        plans = []
        # The first call comes last, since its pass may move the weights.
        for call, operations in reversed(self._calls):
            if all(operation.gradient is None for operation in operations):
                continue
            plan = call.plan
            plan.load_output_gradient(operations[0].gradient)
            if len(operations) > 1:
                plan.load_feature_gradient(operations[1].gradient)
            step.inputs = call.kernel_inputs.data_ptr()
            step.seeds = None if call.seeds is None else call.seeds.ctypes.data
            plan.backward.run(step)
            plans.append(plan)
        return plans[0] if len(plans) == 1 else None

    def finish_by_autograd(self) -> None:
        """Take the gradients that were meant for the kernels through the real module, to its parameters."""
        self.realize()
        inputs = []
        gradients = []
        for operation in (operation for _, operations in self._calls for operation in operations):
            if operation.gradient is None:
                continue
            replay = operation.get_replay()
            with torch.no_grad():
                input_gradients = replay.differentiate([operation.gradient])
            for tensor, gradient in zip(replay.inputs, input_gradients, strict=True):
                if gradient is not None:
                    inputs.append(tensor)
                    gradients.append(gradient)
        if inputs:
            torch.autograd.backward(inputs, gradients)

    def list_plans(self) -> list[ExecutionPlan]:
        """Return the plan of each of the step's calls."""
        return [call.plan for call, _ in self._calls]

    def _call_network(self, inputs: Any, with_features: bool) -> tuple[Tensor, Tensor | None] | None:
        head = self._profile.head if with_features else None
        if not (self._tape and self._can_run(inputs)) or (with_features and not head):
            return None
        position = len(self._calls)
        copies_inputs = self._copies_inputs or inputs.is_inference() or not inputs.is_floating_point()
        call = _TrainingCall(self._tape, self._parameters, inputs, copies_inputs)
        is_plain_sgd = self._is_plain_sgd and not position
        mode = Mode(inputs.shape[0], self._trained_names, is_plain_sgd, head.source if head else None)
        plan = call.plan = self._network.plan(mode, position)
        if self._draws_globally:
            call.generator_state = torch.get_rng_state()
        step = self._step
        call.kernel_inputs = self._network.check_inputs(call.inputs)
        step.inputs = call.kernel_inputs.data_ptr()
        call.seeds = plan.draw_masks(step, self._seed, self._step_number, position)
        plan.forward.run(step)

        outputs = self._network.apply_ending(plan.outputs.clone())
        features = plan.features.view(-1, *head.input_shape).clone() if head else None
        operations: list[Operation] = []
        if torch.is_grad_enabled():
            outputs, features, operations = call.connect(outputs, features)
        self._calls.append((call, operations))
        return outputs, features

    def _can_run(self, inputs: Any) -> bool:
        """Return whether the kernels would do with these inputs just what the real module would now."""
        return (
            self._network.takes(inputs)
            and inputs.shape[0] <= self._profile.largest_batch
            and len(self._calls) < _MOST_CALLS
            and not (inputs.requires_grad and torch.is_grad_enabled())
            and not (has_unusual_modes() or may_be_recomputed() or self._shared_state.has_changed())
        )

    def _make_module(self) -> nn.Module:
        assert self.read_weights
        model = self._model
        generator_state = torch.get_rng_state()
        with default_modes(), self._shared_state.restored():
            if self._statistics is not None:
                self._network.statistics.copy_(self._statistics)
            model.load(self.read_weights())
            model.begin_training()
            model.clear_gradients()
            model.dropout.begin_step([self._seed], self._step_number)
            model.dropout.is_replaying = True
            try:
                for call, _ in self._calls:
                    if call.generator_state is not None:
                        torch.set_rng_state(call.generator_state)
                    call.replay(model.module)
            finally:
                model.dropout.is_replaying = False
        torch.set_rng_state(generator_state)
        self._handovers.record(model.module)
        return model.module
