"""One client in one round, as a method's `train_client` sees it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raysim.config.client_schema import ADAMS
from raysim.core.errors import ConfigError
from raysim.core.parts import Part
from raysim.core.randomness import derive_seed, make_generator
from raysim.core.weights import Moments, Weights
from raysim.data.clients.blocks import Examples
from raysim.models.outputs import logits_of
from raysim.training.augmentation import draw_augmentations
from raysim.training.batches import Batch
from raysim.training.directions import Direction
from raysim.training.kept_optimizers import KeptOptimizers
from raysim.training.mixing import Mixing, hide_labels
from raysim.training.model_cache import ModelCache
from raysim.training.objective import Objective
from raysim.training.passes import PassCounter
from raysim.training.requests import DirectionSource, GradientSource, Request, Trained
from raysim.training.steps import LocalOptimizer, Loss, OutputLoss, compute_direction
from raysim.training.vectors import VectorDirection, adapt_vector_direction
from raysim.training.workload import (
    Workload,
    batch_size,
    compute_learning_rate,
    compute_lr_factors,
    count_examples_in_steps,
    count_local_steps,
    count_steps_per_epoch,
)

# `Client.shuffled` without a length is taken for an endless loop once it is past both of these.
_ENDLESS_EPOCHS = 100
_ENDLESS_STEPS = 2000


class Client:
    """One client in one round: its data, what the server sent it, and the ways to train on that data.

    `train` and `gradient` compute nothing themselves. Each makes a `Request`, which a trainer carries out.
    """

    def __init__(
        self,
        workload: Workload,
        model_cache: ModelCache,
        submit: Callable[[Request], Trained],
        data: Examples,
        key: tuple[Any, ...],
        weights: Weights,
        message: Any = None,
        reply: Any = None,
        sent_in: int | None = None,
        is_timed: bool = False,
    ) -> None:
        """Make a client. The engine does this, and a method never needs to.

        Args:
            workload: The settings of local training.
            model_cache: The worker's copies of the model.
            submit: Hands a request to the trainers, and returns its result.
            data: The client's training examples.
            key: What seeds its randomness: the round, the client, and a count if it trains again in that round.
            weights: The server's model.
            message: What the server sent to all clients.
            reply: What the server last sent to this client alone.
            sent_in: The round in which it got the model, if that is earlier. It takes that round's learning rate
                and epochs.
            is_timed: Whether a simulated clock reads `passes`.
        """
        self._workload = workload
        self._model_cache = model_cache
        self._submit = submit
        self._data = data
        self._key = key
        self._weights = weights
        self._sent_in = sent_in or key[0]

        self.round = key[0]
        self.id = key[1]
        self.examples = len(data)
        """The number of its training examples."""
        self.size = data.tokens if model_cache.data.is_text else len(data)
        """The number of its examples or, for text, of its tokens."""
        weight_by_size = self.size if workload.weighs_tokens else self.examples
        self.mean_weight = 1 if workload.equal_weights else weight_by_size
        """Its weight in the cohort's mean, under `server.weighting`."""
        self.open_classes = data.open_classes
        """Under a `stream` of classes, those that `mean_loss` chooses among. None stands for all."""
        self.message = message
        """What `Algorithm.broadcast` returned."""
        self.reply = reply
        """What the server last addressed to this client, or None."""
        self.kept_optimizers = KeptOptimizers()
        """For raysim: what `client.keep_state` carries from round to round."""

        # The rest records what the method does with the client, for the engine's checks and the simulated clock.
        self.passes = PassCounter(is_timed)
        self.has_read = False
        """Whether the method has used the client's data other than by training on it."""
        self.uses_module = False
        """Whether the method has called `module`."""
        self._has_requested = False
        self._has_own_loss = False
        self._earlier_handovers = 0
        self._has_used_mean_loss = False
        self._trains_on_public = False
        self._seeds_drawn = 0

    @property
    def weights(self) -> Weights:
        """The server's model. Read it; never change it in place."""
        return self._weights

    @cached_property
    def lr(self) -> float:
        """Its learning rate in this round. Under a schedule by steps, this is the mean of the steps' learning rates."""
        return compute_learning_rate(self._workload, self._sent_in)

    def step_lrs(self, steps: int) -> list[float]:
        """Return the learning rate of each step in a call of `train` that takes so many. Their mean is `lr`."""
        factors = compute_lr_factors(self._workload, self._sent_in, steps) or [1.0] * steps
        return [self.lr * factor for factor in factors]

    @property
    def batch_size(self) -> int:
        """The number of examples in a local step."""
        return batch_size(self._workload.client, self.examples)

    def train(
        self,
        start: Weights | None = None,
        *,
        mu: float | None = None,
        anchor: Tensor | None = None,
        shift: Tensor | None = None,
        loss: Loss | None = None,
        moments: Moments | None = None,
        mask: Part | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        forward_only: bool = False,
        output_loss: Callable[[Any, Batch], Tensor] | None = None,
        direction: Direction | None = None,
        vector_direction: VectorDirection | None = None,
        data: Examples | None = None,
    ) -> Trained:
        """Run local training as the config's `client` section says. Each call draws its own batches.

        Args:
            start: The weights to start from. By default, the server's model.
            mu: The strength of a proximal term. Each step's gradient at y gains ``mu·(y − anchor)``.
            anchor: The centre of that term. By default, the server's parameters.
            shift: A vector that is added to each step's gradient, such as a control variate.
            loss: ``loss(module, batch)`` replaces the task's mean loss.
            moments: The optimizer's state to start from, as an earlier result gave it. By default it is fresh or,
                under `client.keep_state`, what the same call left in the client's last round.
            mask: The only part of the model that changes.
            epochs: Train for so many epochs, and not as long as the config says.
            steps: Train for so many steps.
            lr: Replaces `Client.lr`.
            weight_decay: Replaces `client.weight_decay`.
            forward_only: A promise that `loss` does no more with the module than call it, which allows the `kernels`
                path's layers. The `compiled` path finds that out by itself.
            output_loss: ``output_loss(outputs, batch)`` replaces the task's mean loss. It needs no module, and so is
                a little faster than `loss`.
            direction: ``direction(step)`` replaces each step's gradient.
            vector_direction: The same for one that only adds and scales `Vector`s, which is faster.
            data: Other examples to train on, from `subset` or `public`.
        """
        _check_mask(mask)
        _check_length(epochs, steps)
        examples = self._resolve_data(data)
        steps = steps or self._count_steps(examples, epochs)
        optimizer = self._make_optimizer(mu, anchor, shift, weight_decay)
        if lr is not None:
            optimizer = replace(optimizer, lr=lr)
        if lr_factors := compute_lr_factors(self._workload, self._sent_in, steps):
            optimizer = replace(optimizer, lr_factors=lr_factors)
        keeps_state = self._workload.client.keep_state and moments is None
        trained = self._run_request(
            examples,
            steps,
            start,
            optimizer,
            self._choose_loss(loss, output_loss, examples),
            forward_only=forward_only,
            mask=mask,
            moments=self.kept_optimizers.get_next() if keeps_state else moments,
            gradient_source=self._choose_direction(direction, vector_direction),
        )
        if keeps_state:
            self.kept_optimizers.keep(trained.moments)
        return trained

    def finetune(self, start: Weights, epochs: int, lr: float) -> Trained:
        """Train the whole model by plain SGD, whatever the optimizer of the `client` section is."""
        steps = epochs * count_steps_per_epoch(self._workload.client, self.examples)
        loss = self._choose_loss(None, None, self._data)
        return self._run_request(self._data, steps, start, LocalOptimizer(lr), loss)

    def gradient(
        self,
        at: Weights | None = None,
        *,
        loss: Loss | None = None,
        forward_only: bool = False,
        output_loss: Callable[[Any, Batch], Tensor] | None = None,
        data: Examples | None = None,
    ) -> Trained:
        """Return a result whose `delta` is the mean gradient over the client's data, in train mode. No step is taken.

        The gradient is taken `at` those weights, or at the server's. The other arguments are as in `train`.
        """
        examples = self._resolve_data(data)
        batch_count = count_steps_per_epoch(self._workload.client, len(examples))
        loss = self._choose_loss(loss, output_loss, examples)
        return self._run_request(examples, batch_count, at, None, loss, forward_only=forward_only)

    def clip_and_decay(self, gradient: Tensor, parameters: Tensor) -> Tensor:
        """Return a gradient at `parameters` as a local step takes it, under `client.clip` and `client.weight_decay`.

        `train` does this by itself. It is for a step or a momentum of the method's own.
        """
        return compute_direction(gradient.clone(), parameters, self._make_optimizer(mu=0))

    @torch.no_grad()
    def loss(self, at: Weights | None = None) -> float:
        """Return the mean loss on the client's training data, in eval mode, `at` those weights or the server's."""
        evaluator = self._model_cache.prepare_evaluator(at or self.weights)
        size = self.examples if self._model_cache.task.couples_batch else self._workload.evaluation_batch
        if self._workload.client.loss is not None:  # It may depend on which examples share a batch.
            size = self.batch_size
        total = 0.0
        for batch in self._iterate_for_evaluation(self._data, size):
            total += batch.weight * float(self._objective.of_targets(*evaluator.run_in_eval_mode(batch)))
        return total / self.size

    @torch.no_grad()
    def logits(self, at: Weights | None = None, data: Examples | None = None) -> Tensor:
        """Return a row of logits for each of the client's examples, or of `data`, in eval mode.

        In training, `Batch.indices` tells which of these rows a batch's examples have.
        """
        evaluator = self._model_cache.prepare_evaluator(at or self.weights)
        rows = []
        for batch in self._iterate_for_evaluation(self._resolve_data(data), self._workload.evaluation_batch):
            outputs, _ = evaluator.run_in_eval_mode(batch)
            rows.append(logits_of(outputs))
        return torch.cat(rows)

    def subset(self, rows: Tensor | Sequence[int]) -> Examples:
        """Return some of the client's examples, for `data=`. `rows` holds their indices, or is a boolean mask."""
        self.has_read = True
        selection = torch.as_tensor(rows).cpu().numpy()
        indices = np.arange(self.examples)[selection] if selection.size else np.empty(0, np.int64)
        return self._data.select(indices)

    def public(self, count: int | None = None) -> Examples:
        """Return at most `count` examples of `data.public`, for `data=`. All clients of a round get the same."""
        if not self._model_cache.public:
            raise ConfigError("data.public: the method asks for public data. Set a share, such as 0.1.")
        examples = self._model_cache.public()
        if count is not None and count < len(examples):
            rows = make_generator(self._workload.seed, "public", self.round).permutation(len(examples))[:count]
            examples = examples.select(rows)
        return examples.as_public()

    @cached_property
    def class_counts(self) -> Tensor:
        """How many examples of each class the client has."""
        self.has_read = True
        labels = np.concatenate([block.labels for block in self._data.views])
        counts = np.bincount(labels, minlength=self._model_cache.data.num_classes)
        return self._model_cache.preprocessor.send(counts)

    def mean_loss(self, outputs: Any, batch: Batch) -> Tensor:
        """Return the task's mean loss as the `client` section changes it. A loss of the method's own builds on this.

        It follows `client.loss`, `class_weights`, `label_smoothing`, `mixup`, `cutmix` and `open_classes`.
        """
        if self._trains_on_public or not self._changes_loss:
            return self._model_cache.compute_mean_loss(outputs, batch.targets)
        self._has_used_mean_loss = True
        return self._objective.of_outputs(outputs, batch)

    def batches(self, augment: bool = False, *, even: bool = False) -> Iterator[Batch]:
        """Return batches of all the client's examples once, in their stored order.

        With `even`, their sizes differ by one at most, so that a last batch is not too short for BatchNorm's variance.
        """
        self.has_read = True
        augmentations = None
        if augment:  # as in training or, if that has no augmentation at all, by a crop and a flip
            setting = self._workload.augment or not self._data.is_random
            rng = make_generator(self._next_seed(), "augment")
            augmentations = draw_augmentations(self._data, self.examples, rng, setting)
        preprocessor = self._model_cache.preprocessor
        make_batches = preprocessor.even_batches if even else preprocessor.batches
        batches = make_batches(self._data, np.arange(self.examples), self._workload.evaluation_batch, augmentations)
        return self.passes.count_batches(batches)

    def shuffled(self, batch_size: int, *, epochs: int | None = None, steps: int | None = None) -> Iterator[Batch]:
        """Return batches for so many `epochs` or `steps`, in a new order each epoch, and without `data.augment`.

        With neither, the caller must stop drawing by itself, and a loop that does not gets an error.
        """
        if epochs is not None and steps is not None:
            raise ConfigError("client.shuffled: give epochs or steps, not both.")
        self.has_read = True
        preprocessor = self._model_cache.preprocessor
        endless = preprocessor.shuffled_epochs(self._data, batch_size, self._next_seed(), augment=False)
        batches = self.passes.count_batches(endless)
        steps_per_epoch = math.ceil(self.examples / batch_size)
        if epochs is not None:
            return islice(batches, epochs * steps_per_epoch)
        if steps is not None:
            return islice(batches, steps)
        return _refuse_endless_loop(batches, max(_ENDLESS_EPOCHS * steps_per_epoch, _ENDLESS_STEPS))

    def module(self, weights: Weights, *, forward_only: bool = False) -> nn.Module:
        """Return a new module in eval mode that holds a copy of `weights`. `forward_only` is as in `train`."""
        self.uses_module = True
        module = self._model_cache.build_module(weights, forward_only, is_constant=weights is self._weights)
        self.passes.watch_module(module)
        return module

    def generator(self, purpose: str) -> torch.Generator:
        """Return a generator on the client's device that depends on the seed, the round, the client and `purpose`."""
        seed = derive_seed(self._workload.seed, "method", purpose, *self._key)
        return torch.Generator(self._model_cache.device).manual_seed(seed)

    @property
    def has_own_loop(self) -> bool:
        """Whether the method has drawn batches for a loop of its own, and never called `train` or `gradient`."""
        return self.passes.has_drawn and not self._has_requested

    @property
    def has_skipped_mean_loss(self) -> bool:
        """Whether the method has trained by a loss or a loop of its own that never called `mean_loss`."""
        return (self._has_own_loss or self.has_own_loop) and not self._has_used_mean_loss

    @property
    def has_read_lr(self) -> bool:
        """Whether anything has asked for `lr`."""
        return "lr" in vars(self)

    def _resolve_data(self, data: Examples | None) -> Examples:
        """Return the examples that a call's `data=` stands for."""
        if data is None:
            return self._data
        if not len(data):
            raise ConfigError(f"data= holds no examples, on client {self.id} in round {self.round}.")
        return data

    def _count_steps(self, examples: Examples, epochs: int | None) -> int:
        """Return the steps in so many epochs, or else those that the config asks of this client."""
        if epochs:
            return epochs * count_steps_per_epoch(self._workload.client, len(examples))
        return count_local_steps(self._workload, self._sent_in, self.id, len(examples))

    def _make_optimizer(
        self,
        mu: float | None = None,
        anchor: Tensor | None = None,
        shift: Tensor | None = None,
        weight_decay: float | None = None,
    ) -> LocalOptimizer:
        settings = self._workload.client
        if anchor is not None and mu is None and settings.optimizer not in ("proximal", "nova"):
            raise ConfigError("client.train: anchor has no effect without mu, the strength of the pull towards it.")
        if weight_decay is not None and settings.has_optimizer_class:
            raise ConfigError("client.optimizer: the method sets the weight decay of a step, so it takes no class.")
        decay = settings.weight_decay if weight_decay is None else weight_decay
        is_decoupled = settings.optimizer == "adamw"
        return LocalOptimizer(
            lr=self.lr,
            momentum=settings.momentum,
            nesterov=settings.nesterov,
            weight_decay=0.0 if is_decoupled else decay,
            decoupled_decay=decay if is_decoupled else 0.0,
            clip=settings.clip,
            mu=settings.mu if mu is None else mu,
            anchor=self.weights.parameters if anchor is None else anchor,
            shift=shift,
            adam=(settings.beta1, settings.beta2, settings.eps) if settings.optimizer in ADAMS else None,
            torch_class=self._workload.code.optimizer if settings.has_optimizer_class else None,
        )

    def _choose_loss(
        self, loss: Loss | None, output_loss: Callable[[Any, Batch], Tensor] | None, examples: Examples
    ) -> Loss | None:
        """Return the loss for a request, where None stands for the task's."""
        if loss and output_loss:
            raise ConfigError("client.train: give loss or output_loss, not both.")
        if (loss or output_loss) and not examples.is_public:
            self._has_own_loss = True
        is_mixed = self._choose_mixing(examples) is not None
        if loss:
            return self.passes.watch_loss(hide_labels(loss) if is_mixed else loss)
        if output_loss:
            return OutputLoss(hide_labels(output_loss) if is_mixed else output_loss)
        if self._changes_loss and not examples.is_public:
            return self._objective.as_loss()
        return None

    def _choose_direction(
        self, direction: Direction | None, vector_direction: VectorDirection | None
    ) -> DirectionSource | None:
        if direction and vector_direction:
            raise ConfigError("client.train: give direction or vector_direction, not both.")
        if vector_direction:
            direction = adapt_vector_direction(vector_direction)
        if not direction:
            return None
        return DirectionSource(self.passes.watch_direction(direction), takes_any_order=bool(vector_direction))

    def _choose_mixing(self, examples: Examples) -> Mixing | None:
        settings = self._workload.client
        if examples.is_public or not (settings.mixup or settings.cutmix):
            return None
        return Mixing(settings.mixup, settings.cutmix)

    @cached_property
    def _changes_loss(self) -> bool:
        return bool(self._workload.client.loss_keys or self.open_classes)

    @cached_property
    def _objective(self) -> Objective:
        settings = self._workload.client
        return Objective(
            self._model_cache.task,
            users_loss=None if settings.loss is None else self._workload.code.loss,
            label_smoothing=settings.label_smoothing,
            class_counts=self.class_counts if settings.class_weights else None,
            loss_shapes=self._workload.code.loss_shapes,
            open_classes=self.open_classes,
        )

    def _iterate_for_evaluation(self, examples: Examples, size: int) -> Iterator[Batch]:
        """Yield the examples in order, and count them as one pass."""
        if examples is self._data:
            self.has_read = True
        with self.passes.counting_pass(len(examples)):
            yield from self._model_cache.preprocessor.batches(examples, np.arange(len(examples)), size)

    def _run_request(
        self,
        examples: Examples,
        steps: int,
        start: Weights | None,
        optimizer: LocalOptimizer | None,
        loss: Loss | None,
        *,
        forward_only: bool = False,
        mask: Part | None = None,
        moments: Moments | None = None,
        gradient_source: GradientSource | None = None,
    ) -> Trained:
        if not self._has_requested:
            self._earlier_handovers = self._model_cache.handovers.count
        request = Request(
            data=examples,
            seed=self._next_seed(),
            steps=steps,
            batch_size=batch_size(self._workload.client, len(examples)),
            augment=self._workload.augment,
            base=self.weights,
            start=start or self.weights,
            optimizer=optimizer,
            loss=loss,
            forward_only=forward_only,
            needs_real_module=self._model_cache.handovers.count > self._earlier_handovers,
            mask=mask,
            moments=moments,
            gradient_source=gradient_source,
            mixing=self._choose_mixing(examples),
        )
        # A direction counts its own gradients.
        examples_seen = (
            0 if request.gradient_source else count_examples_in_steps(steps, len(examples), request.batch_size)
        )
        self._has_requested = True
        self._trains_on_public = examples.is_public
        with self.passes.counting_pass(examples_seen):
            trained = self._submit(request)
        self._trains_on_public = False
        trained.watch_for_edits(self.weights.parameters)
        return trained

    def _next_seed(self) -> int:
        self._seeds_drawn += 1
        return derive_seed(self._workload.seed, "local", *self._key, self._seeds_drawn)


def _check_mask(mask: Part | None) -> None:
    if mask is not None and not (isinstance(mask, Part) and mask.runs["parameters"]):
        raise ConfigError(f"client.train: mask must be a part with parameters, as self.part('head') is: {mask!r}.")


def _check_length(epochs: int | None, steps: int | None) -> None:
    counts = [count for count in (epochs, steps) if count is not None]
    if len(counts) > 1 or (counts and counts[0] < 1):
        raise ConfigError(f"client.train: give epochs or steps, as a count of 1 or more (got {epochs}, {steps}).")


def _refuse_endless_loop(batches: Iterator[Batch], most_steps: int) -> Iterator[Batch]:
    yield from islice(batches, most_steps)
    raise ConfigError(
        f"client.shuffled never ends by itself, and a loop has drawn {most_steps:,} batches from it. "
        "Give it a length, as in client.shuffled(32, epochs=1) or client.shuffled(32, steps=100)."
    )
