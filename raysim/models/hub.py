"""Models from transformers and timm, built from their configuration alone. A repository's own code never runs."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raysim.core.errors import ConfigError, DataError
from raysim.data.description import Description
from raysim.data.encoding.text import MARK, PAD
from raysim.models.anatomy import adapter_hook
from raysim.models.starts import Start
from raysim.storage.hub_models import Family, configuration_in, is_timms, quiet_transformers, reason_of, settings_of

DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
_CLASSES = {
    "causal": ("AutoModelForCausalLM", "causal language model"),
    "text": ("AutoModelForSequenceClassification", "text classifier"),
    "image": ("AutoModelForImageClassification", "image classifier"),
}


def family_for(data: Description) -> Family:
    return "causal" if data.is_text else "text" if data.tokenizer else "image"


def hub_model(configuration: dict[str, Any], data: Description, dtype: str, checkpointing: bool) -> nn.Module:
    family = family_for(data)
    if family == "causal":
        model = causal_model(configuration, data.input_shape[0], data.num_classes, dtype)
    else:
        names = data.classes or [f"target_{number}" for number in range(data.num_classes)]
        model = _built(_with_classes(configuration, names), family, dtype)
        model.register_forward_pre_hook(_as_arguments if data.tokenizer else _in_own_dtype, with_kwargs=True)
    if data.tokenizer:
        _check_vocabulary(model, data.vocabulary or 0)
        settings = model.config.get_text_config()
        # A decoder answers at its last token, which it finds by this id.
        if getattr(settings, "pad_token_id", None) is None or hasattr(model, "score"):
            settings.pad_token_id = data.tokenizer["padding"]
    if checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(f"model.gradient_checkpointing: {type(model).__name__} does not offer it.")
        # The second is its name in early releases of transformers 5.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        model.disable_input_require_grads()  # which only the reentrant kind needs
    module: nn.Module = model
    return module


def causal_model(configuration: dict[str, Any], length: int, vocabulary: int, dtype: str = "float32") -> Any:
    settings = (model := _built(configuration, "causal", dtype)).config
    if getattr(settings, "output_router_logits", False) and getattr(settings, "router_aux_loss_coef", 0):
        raise ConfigError(
            "model.name: its configuration asks for a loss that balances the experts, which raysim would not add. "
            "To train without that loss, set output_router_logits to false in a copy's config.json."
        )
    _check_vocabulary(model, vocabulary)
    if length > (longest := getattr(settings, "max_position_embeddings", None) or length):
        raise ConfigError(f"data.max_tokens: the model has {longest} positions, so this is at most {longest + 1}.")
    return model


def published(folder: Path, origin: str, family: Family, dtype: str = "float32") -> Start:
    """Through transformers, which knows each family's older names, shards and tied weights."""
    transformers, configuration = quiet_transformers(), configuration_in(folder, "model.init")
    if is_timms(configuration) and not configuration.get("num_classes"):  # it has no head
        configuration = _with_classes(configuration, ["0", "1"])
    try:
        model, report = getattr(transformers, _CLASSES[family][0]).from_pretrained(
            folder,
            config=settings_of(configuration),
            dtype=DTYPES[dtype],
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except ConfigError:
        raise
    except Exception as error:  # its loaders raise many kinds
        raise DataError(f"model.init: cannot load {origin}: {reason_of(error, configuration)}") from None
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    return Start(origin, tensors, classes=None if family == "causal" else list(model.config.id2label.values()))


def padding_side(model: Any) -> str:
    """XLNet answers at the last position of a row. Other classifiers answer at the first, or find their last token."""
    return "left" if getattr(model.config, "summary_type", None) == "last" else "right"


def added_layers(module: Any) -> set[str]:
    """Those with parameters that transformers puts on a base model to make a classifier of it."""
    if module.get_output_embeddings() is not None:
        return set()
    base = {id(layer) for layer in module.base_model.modules()}
    layers = ((name, layer) for name, layer in module.named_modules() if list(layer.parameters(recurse=False)))
    return {name for name, layer in layers if id(layer) not in base}


def _built(configuration: dict[str, Any], family: Family, dtype: str) -> Any:
    kind, wanted = _CLASSES[family]
    try:
        factory = getattr(quiet_transformers(), kind)
        model = factory.from_config(settings_of(configuration), dtype=DTYPES[dtype], trust_remote_code=False)
    except (ValueError, TypeError, KeyError, ImportError) as error:
        raise ConfigError(
            f"model.name: transformers has no {wanted} for it: {reason_of(error, configuration)}"
        ) from None
    model.tie_weights()  # which is left out where the weights are not filled
    return model


def _with_classes(configuration: dict[str, Any], names: list[str]) -> dict[str, Any]:
    stale = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "label_descriptions")
    kept = {key: value for key, value in configuration.items() if key not in stale}
    if is_timms(configuration):
        return kept | {"num_classes": len(names), "label_names": names}
    return kept | {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}


def _check_vocabulary(model: Any, tokens: int) -> None:
    if tokens > (rows := model.get_input_embeddings().num_embeddings):
        raise ConfigError(f"data.tokenizer: it has {tokens:,} tokens, and the model only {rows:,}.")


@adapter_hook
def _as_arguments(model: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """A lone tensor is rows as raysim stores them. A call in transformers' own way passes."""
    if named or len(given) != 1:
        return None
    rows: Tensor = given[0][:, : int((given[0] != PAD).sum(dim=1).max())]
    if padding_side(model) == "left":
        rows = rows.gather(1, (rows != PAD).byte().argsort(dim=1, stable=True))
    is_real = rows != PAD
    padding = model.config.get_text_config().pad_token_id
    arguments = {"input_ids": (rows % MARK).where(is_real, padding), "attention_mask": is_real.long()}
    if getattr(model.config, "type_vocab_size", 0) > 1 or model.config.model_type == "xlnet":
        arguments["token_type_ids"] = rows.clamp(min=0) // MARK
    return (), arguments


@adapter_hook
def _in_own_dtype(model: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return ((given[0].to(next(model.parameters()).dtype), *given[1:]), named) if given else None
