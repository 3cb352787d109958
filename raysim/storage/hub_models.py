"""What a Hugging Face model's `config.json` says, read without building the model."""

import importlib
import json
from pathlib import Path
from typing import Any, Literal

from raysim.core.catalog import LANGUAGE_MODELS
from raysim.core.errors import ConfigError, DataError
from raysim.storage import uploads
from raysim.storage.downloads import CONFIG_FILES, model_folder

Family = Literal["causal", "text", "image"]
# Weights in a form that cannot be loaded count too, so that they end in an error and not in a random start.
_ANY_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.onnx", "*.gguf")


def configuration_of(name: str) -> dict[str, Any]:
    """Plain values, which reach the workers and `run.json` in place of any file."""
    return configuration_in(model_folder(name, "model.name", CONFIG_FILES), "model.name")


def configuration_in(folder: Path, key: str) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise DataError(f"{key}: {path} is not a model's configuration.") from None


def has_weights(name: str) -> bool:
    """Return whether a model comes with weights. An id is taken to, and so is a folder that is out of reach here."""
    if not Path(name).is_absolute():
        return True
    folder = uploads.located(name)
    return not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in _ANY_WEIGHTS)


def is_timms(configuration: dict[str, Any]) -> bool:
    return "pretrained_cfg" in configuration


def family_of(name: str) -> Family:
    """A model that transformers has no classifier for counts as causal, and is refused when it is built."""
    if name in LANGUAGE_MODELS:
        return "causal"
    configuration = configuration_of(name)
    if is_timms(configuration):
        return "image"
    if any(str(kind).endswith(("ForCausalLM", "LMHeadModel")) for kind in configuration.get("architectures") or ()):
        return "causal"  # which spares the import, of seconds
    from transformers.models.auto import modeling_auto as known

    kind = str(configuration.get("model_type"))
    sees_everything = "type_vocab_size" in configuration and not configuration.get("is_decoder")
    if kind in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not sees_everything:
        return "causal"
    if kind in known.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return "text"
    return "image" if kind in known.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES else "causal"


def positions_of(configuration: dict[str, Any]) -> int | None:
    """The most tokens that the model reads."""
    count = configuration.get("max_position_embeddings") or configuration.get("n_positions")
    if not isinstance(count, int) or count < 1:
        return None
    # These count positions from just after the padding's id.
    is_offset = any(part in str(configuration.get("model_type")) for part in ("roberta", "camembert", "mpnet"))
    return count - 2 * is_offset


def extra(name: str, key: str) -> Any:
    """The optional library of that name."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(
            f"{key}: this needs {name}, which is not installed. It comes with raysim's extra `{name}`: "
            f'in the checkout, pip install ".[{name}]", or just pip install {name}.'
        ) from None


def first_line(error: Exception) -> str:
    """Of a library's error, without its list of every known model."""
    return str(error).strip().partition("\n")[0].partition(" Should contain")[0][:200] or type(error).__name__
