"""The work that speed.py hands to each peer: the model, its first weights, the clients and the cohorts."""

import importlib
import json
import sys
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Float32, with cuDNN's quickest kernels, as in raysim. By default cuDNN would round convolutions to TF32.
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True


class Workload:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        spec = json.loads((self.folder / "workload.json").read_text())
        self.cohorts: list[list[int]] = spec["cohorts"]
        self.lr: float = spec["lr"]
        self.batch_size: int = spec["batch_size"]
        self.offsets: list[int] = spec["offsets"]
        self.is_text: bool = spec["is_text"]
        self._builder, self._arguments = spec["builder"], spec["arguments"]

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        """Already normalised, and mapped so that processes share them."""
        return [np.load(self.folder / f"{name}.npy", mmap_mode="c") for name in ("inputs", "labels")]

    def model(self) -> nn.Module:
        module, name = self._builder
        model = getattr(importlib.import_module(module), name)(**self._arguments)
        model.load_state_dict(torch.load(self.folder / "initial.pt", weights_only=True))
        return model.to(DEVICE)

    def client(self, number: int) -> tuple[Tensor, Tensor]:
        """Its examples, shuffled."""
        start, stop = self.offsets[number : number + 2]
        rows = start + np.random.permutation(stop - start)
        inputs, labels = (torch.from_numpy(values[rows]).to(DEVICE) for values in self._arrays)
        return inputs, labels

    def loss(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim == 3:
            return _segmentation_loss(model(inputs), labels)
        if not self.is_text:
            return nn.functional.cross_entropy(model(inputs), labels)
        # Padded only to the batch's longest sentence, as a careful user of transformers does.
        width = int((labels >= 0).sum(dim=1).max())
        logits = model(inputs[:, :width], use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, :width].flatten())

    def train(self, model: nn.Module, number: int) -> int:
        """One epoch of SGD. Returns the client's weight."""
        inputs, labels = self.client(number)
        optimizer = torch.optim.SGD(model.train().parameters(), self.lr)
        for batch in zip(inputs.split(self.batch_size), labels.split(self.batch_size), strict=True):
            optimizer.zero_grad()
            self.loss(model, *batch).backward()
            optimizer.step()
        return len(labels)

    def report(self, model: nn.Module, round_ends: list[float]) -> None:
        torch.save(model.state_dict(), self.folder / "final.pt")
        (self.folder / "seconds.json").write_text(json.dumps(np.diff(round_ends).tolist()))


def build_language_model(**configuration: Any) -> nn.Module:
    import transformers  # here, so that it does not slow the start of the other workloads

    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**configuration))


def _segmentation_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Return the cross-entropy plus the soft Dice loss of each image's foreground classes, as raysim's task does."""
    probabilities = logits.softmax(dim=1)[:, 1:]
    one_hot = masks[:, None] == torch.arange(1, logits.shape[1], device=masks.device)[:, None, None]
    overlap = (probabilities * one_hot).sum(dim=(2, 3))
    dice = (2 * overlap + 1e-5) / (probabilities.sum(dim=(2, 3)) + one_hot.sum(dim=(2, 3)) + 1e-5)
    return nn.functional.cross_entropy(logits, masks) + 1 - dice.mean()


def now() -> float:
    """Once the device has caught up."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def from_arguments() -> Workload:
    return Workload(sys.argv[1])
