"""Learning without forgetting (Li and Hoiem 2016): clients distil the old classes from the model of the last stage.

loss = CE + weight·CE(softmax(z under the teacher / T), softmax(z / T)), with both softmaxes over the old classes

A config asks for it as `fedopt` with `stream.lwf`.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

import raysim
from raysim.config.methods import FEDOPT


@dataclass(frozen=True)
class Teacher:
    stage: int
    """The stage that began from these weights."""
    weights: raysim.Weights


State = tuple[Teacher, raysim.Moments]


class LwF(raysim.Algorithm):
    """A client's state is the stage whose teacher it has downloaded."""

    traits = FEDOPT

    def init_server(self, weights: raysim.Weights) -> State:
        return Teacher(0, weights), raysim.Moments()

    def init_client(self, weights: raysim.Weights) -> int:
        return 0

    def broadcast(self, state: State) -> Teacher:
        teacher, _ = state
        return teacher

    def train_client(self, client: raysim.Client, downloaded_stage: int) -> raysim.ClientUpdate:
        stream = self.setup.config.stream
        settings = stream.lwf
        assert settings is not None
        teacher = self._find_teacher(client.message, client.round, client.weights)
        downloads = 1 if teacher.stage == downloaded_stage else 2
        old_classes = stream.group_classes(self.setup.data.num_classes)[teacher.stage].start
        teacher_module = client.module(teacher.weights)

        def teach(batch: raysim.Batch) -> Tensor:
            logits = raysim.logits_of(batch.through(teacher_module))
            return (logits[:, :old_classes] / settings.temperature).softmax(dim=1)

        def loss(outputs: Any, batch: raysim.Batch) -> Tensor:
            logits = raysim.logits_of(outputs)[:, :old_classes] / settings.temperature
            term = functional.cross_entropy(logits, batch.per_example(teach))
            return client.mean_loss(outputs, batch).add(term, alpha=settings.weight)

        trained = client.train(output_loss=loss if old_classes and settings.weight else None)
        return raysim.ClientUpdate(trained, teacher.stage, bytes_down=downloads * client.weights.nbytes)

    def update_server(self, round: raysim.Round, state: State) -> raysim.ServerUpdate:
        teacher, moments = state
        parameters, moments = self.server_step(round, moments)
        return raysim.ServerUpdate(parameters, (self._find_teacher(teacher, round.number, round.weights), moments))

    def _find_teacher(self, kept: Teacher, round_number: int, weights: raysim.Weights) -> Teacher:
        """Until a stage's first step, the server's model is still the one that ended the last stage."""
        config = self.setup.config
        stage = config.stream.find_stage(round_number, config.rounds)
        return kept if kept.stage == stage else Teacher(stage, weights)
