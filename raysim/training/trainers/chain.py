"""Handing each request to the first trainer that accepts it, and collecting a group's requests for one that gains.

Where clients step together, each runs in a greenlet, which `Client.train` suspends until the others have asked too. So
a method is written for one client, with calls that block, and still trains together with its group.
"""

import contextvars
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from raysim.core.environment import save_generator_states
from raysim.training.batches import Batch
from raysim.training.model_cache import ModelCache
from raysim.training.requests import Request, Trained
from raysim.training.steps import OutputLoss
from raysim.training.trainers.base import Trainer
from raysim.training.trainers.plain import PlainTrainer

# Each of PyTorch's errors records the 64 innermost native frames. Beyond a greenlet's own lies stack that has since
# been reused, and walking that crashes the process. So a greenlet begins with so many nested calls.
_PADDING_CALLS = 32

ClientProgram = Callable[[], None]
"""All that one client does in a round. It calls `TrainerChain.submit` whenever it trains."""


class _ClientGreenlet(greenlet):
    """Runs one client's program after another, since a new greenlet costs two system calls and a page fault."""

    def run(self, inbox: list[ClientProgram], padding: int = _PADDING_CALLS) -> None:
        """Run the one program in `inbox`. Taking it out of the list lets its memory be freed once it is done."""
        if padding:
            next(map(self.run, [inbox], [padding - 1]))  # Through `map`, a call is three or more native frames.
        while True:
            inbox.pop()()
            _idle.greenlets.append(self)
            inbox = self.parent.switch()


class _IdleGreenlets(threading.local):
    def __init__(self) -> None:
        self.greenlets: list[_ClientGreenlet] = []


_idle = _IdleGreenlets()


class _WaitingClient(NamedTuple):
    greenlet: greenlet
    trainer: Trainer
    request: Request


class _LossCall(NamedTuple):
    """A trainer's question to a waiting client."""

    outputs: Any
    batch: Batch


class TrainerChain:
    """An execution path on a worker: its trainer, that trainer's fallbacks, and last the plain trainer."""

    def __init__(self, trainer_class: type[Trainer], model_cache: ModelCache, bf16: bool = False) -> None:
        fast_classes = () if trainer_class is PlainTrainer else (trainer_class, *trainer_class.fallbacks)
        self._trainers = [fast_class(model_cache) for fast_class in fast_classes]
        self._trainers.append(PlainTrainer(model_cache, bf16))
        self._model_cache = model_cache
        self._device = model_cache.device
        self._steps_together = trainer_class.steps_together
        # A model that draws from them itself gets no trainer that steps clients together.
        self.may_draw = self._trainers[0].may_draw and not self._steps_together
        """Whether training may draw from the global generators, which each client must then have seeded."""
        self._waiting: list[_WaitingClient] = []
        self._restores_generators = False

    def submit(self, request: Request) -> Trained:
        """Return the result of a request. The caller may be suspended until the rest of its group has asked too."""
        self._model_cache.check_idle()
        trainer = self._find_trainer(request)
        if trainer.steps_together:
            return self._wait_for_group(trainer, request)
        self._model_cache.is_training = True
        try:
            return next(trainer.run([request]))
        finally:
            self._model_cache.is_training = False

    def run_clients(self, programs: Iterable[ClientProgram], restores_generators: bool) -> None:
        """Run the clients' programs, in an order that depends only on their requests.

        With `restores_generators`, a client that was suspended finds the global generators as it left them.
        """
        self._restores_generators = restores_generators
        if not self._steps_together:
            for program in programs:
                program()
            return
        started = []
        try:
            for program in programs:
                client = _idle.greenlets.pop() if _idle.greenlets else _ClientGreenlet()
                started.append(client)
                client.parent = getcurrent()
                client.gr_context = contextvars.copy_context()
                client.switch([program])
            while self._waiting:
                self._train_waiting_clients()
        except BaseException:
            for client in started:
                if client and client not in _idle.greenlets:  # Another client's exception has left it suspended.
                    client.throw()
            self._waiting = []
            raise

    def _find_trainer(self, request: Request) -> Trainer:
        return next(
            trainer
            for trainer in self._trainers
            if trainer.accepts(request) and (not trainer.steps_together or self._can_suspend())
        )

    def _can_suspend(self) -> bool:
        """Return whether the caller may wait. Greenlets share PyTorch's modes, so it must not have changed one."""
        has_default_modes = torch.is_grad_enabled() and not torch.is_autocast_enabled(self._device.type)
        return has_default_modes and isinstance(getcurrent(), _ClientGreenlet)

    def _wait_for_group(self, trainer: Trainer, request: Request) -> Trained:
        """Suspend the caller until its result is there. Meanwhile its loss runs here, as the client's own code."""
        client = getcurrent()
        loss = request.loss
        if isinstance(loss, OutputLoss) and not loss.is_the_tasks:
            request = replace(request, loss=OutputLoss(lambda outputs, batch: client.switch(_LossCall(outputs, batch))))
        self._waiting.append(_WaitingClient(client, trainer, request))
        message = self._suspend()
        while isinstance(message, _LossCall):
            assert isinstance(loss, OutputLoss)
            self._model_cache.is_training = True
            try:
                value = loss.of_outputs(*message)
            finally:
                self._model_cache.is_training = False
            message = self._suspend(value)
        return message

    def _suspend(self, answer: Tensor | None = None) -> Trained | _LossCall:
        restore_generators = save_generator_states(self._device) if self._restores_generators else None
        message: Trained | _LossCall = getcurrent().parent.switch(answer)
        if restore_generators:
            restore_generators()
        return message

    def _train_waiting_clients(self) -> None:
        """Train the clients that wait, and resume each with its result. One that asks again waits anew."""
        waiting = self._waiting
        self._waiting = []
        for _, neighbours in groupby(waiting, key=_list_shared_settings):
            clients = list(neighbours)
            results = clients[0].trainer.run([client.request for client in clients])
            for client in clients:
                client.greenlet.switch(next(results))


def _list_shared_settings(client: _WaitingClient) -> tuple[object, ...]:
    """Return what clients must share to step together. Their starts, proximal terms, shifts and batches may differ."""
    request = client.request
    trained_names = request.mask.names if request.mask else None
    optimizer_settings = request.optimizer.shared_settings if request.optimizer else None
    version = None if client.trainer.mixes_versions else id(request.base.parameters)
    return client.trainer, version, request.augment, trained_names, optimizer_settings
