"""The generated data and the models of `gpu.py`."""

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

import raysim

CLASSES = 10
WORDS = 1000
TEXT_LENGTH = 64
LORA = {"rank": 8, "targets": ["query", "value"]}


class Workload(NamedTuple):
    """All the clients train for one epoch in every round."""

    model: str
    clients: int
    examples_per_client: int
    batch_size: int
    image_shape: tuple[int, ...] = (32, 32, 3)


WORKLOADS = {
    "mlp": Workload("mlp", 100, 60, 10, (28, 28, 1)),
    "small_cnn": Workload("small_cnn", 50, 50, 10),
    "resnet18": Workload("resnet18", 10, 512, 32),
    "vit": Workload(f"{Path(__file__).with_name('vit.py')}:vit", 10, 256, 32),
    "lora": Workload("bert", 10, 128, 16),
}


@dataclass
class Bench:
    """Runs raysim in this process, on one device."""

    device: str
    folder: Path
    _numbers: itertools.count = field(default_factory=itertools.count)

    @property
    def is_small(self) -> bool:
        return self.device == "cpu"

    def make_path(self) -> Path:
        return self.folder / f"item-{next(self._numbers)}"

    def run(self, *layers: dict[str, Any], out: Path | None = None, **options: Any) -> raysim.Run:
        quiet = {section: {"every": 0} for section in ("diagnostics", "checkpoint")}
        quiet["evaluation"] = {"every": 0, "train_limit": 0}
        resources = {"resources": {"workers": 0, "gpus_per_worker": 1 if self.device == "cuda" else 0}}
        config = [quiet, resources, *layers]
        return raysim.run(config, out=out or self.make_path(), progress=False, report=False, **options)

    def write_images(self, sizes: list[int], shape: tuple[int, ...]) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
        """Write clients of these sizes. Return the config's `data`, and the training images and labels."""
        rng = np.random.default_rng(0)
        patterns = rng.integers(0, 128, (CLASSES, *shape), np.uint8)
        folder = self.make_path()
        folder.mkdir()
        for split, counts in (("test", [2] * len(sizes)), ("train", sizes)):
            labels = np.arange(sum(counts)) % CLASSES
            images = patterns[labels] + rng.integers(0, 128, (len(labels), *shape), np.uint8)
            np.savez(folder / f"{split}.npz", image=images, label=labels, owner=np.repeat(range(len(sizes)), counts))
        return {"data": {"source": folder, "client": "owner"}}, images, labels

    def write_texts(self, sizes: list[int]) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
        """Write clients of these sizes. Return the config's `data`, and the training token ids and labels."""
        rng = np.random.default_rng(0)
        folder = self.make_path()
        folder.mkdir()
        for split, counts in (("test", [2] * len(sizes)), ("train", sizes)):
            labels = np.arange(sum(counts)) % CLASSES
            ids = rng.integers(2, WORDS, (len(labels), TEXT_LENGTH))
            owners = np.repeat(range(len(sizes)), counts)
            rows = [
                {"text": " ".join(f"w{token}" for token in tokens), "label": int(label), "owner": int(owner)}
                for tokens, label, owner in zip(ids, labels, owners, strict=True)
            ]
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {"data": {"source": folder, "client": "owner"}}, ids, labels

    def write_bert(self) -> Path:
        """Write a BERT with random weights: on a GPU, one of DistilBERT's size."""
        import tokenizers
        import transformers

        folder = self.make_path()
        width, depth = (64, 1) if self.is_small else (768, 6)
        settings = transformers.BertConfig(
            vocab_size=WORDS,
            hidden_size=width,
            num_hidden_layers=depth,
            num_attention_heads=width // 64,
            intermediate_size=4 * width,
        )
        transformers.BertModel(settings).save_pretrained(folder)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(WORDS)}, "w1"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(folder)
        return folder


class PeftClassifier(nn.Module):
    """The LoRA workload's model as a peer would build it."""

    def __init__(self, folder: Path) -> None:
        import peft
        import transformers

        super().__init__()
        base = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=CLASSES)
        adapters = peft.LoraConfig(r=LORA["rank"], target_modules=LORA["targets"], task_type="SEQ_CLS")
        self.model = peft.get_peft_model(base, adapters)

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids).logits
