"""Finding a model's head by running it on made-up inputs, and freezing the rest or its running statistics."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from raysim.core.errors import ConfigError
from raysim.core.trees import tree_leaves
from raysim.data.description import Description
from raysim.models.introspection import (
    call_module,
    find_tied_parameter_ids,
    is_batch_norm,
    is_hub_module,
    list_layer_tensors,
    list_layers_with_parameters,
    mark_conversion_hook,
)
from raysim.models.state.shared import SharedState
from raysim.models.state_mutations import get_state_mutations

FROZEN_MARK = "_raysim_frozen"
"""An attribute of each module whose buffers are frozen too, as a norm layer's statistics are.

Where it is true, the module also stays in eval mode.
"""

_SAMPLE_EXAMPLES = 2
_SAMPLE_TOKENS = 4


def get_input_dtype(module: nn.Module) -> torch.dtype:
    """Return the floating-point type of a module's inputs, which is that of its first trainable parameter."""
    for parameter in module.parameters():
        if parameter.requires_grad:
            return parameter.dtype.to_real()
    return torch.float32


def make_sample_input(module: nn.Module, data: Description) -> Any:
    """Return the inputs of two made-up examples, on the module's device."""
    if data.parts:
        return tuple(make_sample_input(module, part) for part in data.parts)
    device = next(module.parameters(), torch.empty(0)).device
    if data.tokenizer:
        # An encoder-decoder answers at its end token, so the input must have one.
        end_token = getattr(getattr(module, "config", None), "eos_token_id", None)
        token = end_token if isinstance(end_token, int) else 0
        ids = torch.full((_SAMPLE_EXAMPLES, min(_SAMPLE_TOKENS, *data.input_shape)), token, device=device)
        mask = torch.ones_like(ids)
        return {"word_tags": (ids, mask), "text": (ids, mask, ids)}.get(data.target_kind, ids)
    shape = (_SAMPLE_EXAMPLES, *data.input_shape)
    if not data.takes_ids:
        return torch.zeros(shape, dtype=get_input_dtype(module), device=device)
    # Id 0 is usually padding, and PyTorch's encoder fails on a batch of nothing else.
    return torch.full(shape, 0 if data.vocabulary == 1 else 1, device=device)


@torch.no_grad()
def run_on_sample(module: nn.Module, data: Description) -> Any:
    """Return the outputs for two made-up examples, in eval mode."""
    was_training = module.training
    with SharedState(module).isolated(0):
        module.eval()
        outputs = call_module(module, make_sample_input(module, data))
        module.train(was_training)
    return outputs


def get_output_embedding(module: Any) -> nn.Module | None:
    """Return the output layer of a language model from transformers, or None for any other model."""
    return module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None


def find_head(module: nn.Module, data: Description) -> str:
    """Return the name of the last layer with parameters to run, which need not be the last one declared."""
    return find_last_layers(module, data, 1)[0]


def find_last_layers(module: nn.Module, data: Description, count: int) -> list[str]:
    """Return the names of the last `count` layers with parameters to run, the very last one first."""
    name_of_layer = {layer: name for name, layer in module.named_modules()}
    if count == 1:
        output_embedding = get_output_embedding(module)
        if output_embedding:
            return [name_of_layer[output_embedding]]
    layers_run = _record_layer_order(module, data)
    if not layers_run:
        raise ConfigError("model.name: no layer with parameters runs in this model, so it has no last layer.")
    names = list(dict.fromkeys(name_of_layer[layer] for layer in reversed(layers_run)))
    if len(names) < count:
        raise ConfigError(f"model.name: the method asks for the last {count} layers, and the model has {len(names)}.")
    return names[:count]


def _record_layer_order(module: nn.Module, data: Description) -> list[nn.Module]:
    """Return the layers with parameters in the order in which they run, with repeats."""
    layers = list_layers_with_parameters(module)
    layers_run: list[nn.Module] = []
    with ExitStack() as recorders:
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in layers):
            recorders.enter_context(_LayerRecorder(layers, layers_run))
        else:
            for layer in layers:
                recorders.enter_context(layer.register_forward_pre_hook(lambda layer, _: layers_run.append(layer)))
        run_on_sample(module, data)
    return layers_run


class _LayerRecorder(TorchDispatchMode):
    """Appends a layer to a list whenever an operation reads one of its parameters. TorchScript takes no hooks."""

    def __init__(self, layers: list[nn.Module], layers_run: list[nn.Module]) -> None:
        super().__init__()
        self._owners = {id(parameter): layer for layer in layers for parameter in layer.parameters(recurse=False)}
        self._layers_run = layers_run

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._layers_run += [self._owners[id(operand)] for operand in tree_leaves(args) if id(operand) in self._owners]
        return operation(*args, **(kwargs or {}))


def build_with_frozen_body(build: Callable[[], nn.Module], data: Description) -> nn.Module:
    """Build a model of which only the head trains. The body's norm layers keep their statistics too."""
    module = build()
    head = dict(module.named_modules())[find_head(module, data)]  # which also gives any lazy layer its shape
    _untie_head(module, head)
    head_tensor_ids = {id(tensor) for tensor in list_layer_tensors(head)}
    for parameter in module.parameters():
        parameter.requires_grad_(id(parameter) in head_tensor_ids)
    # The whole body of a Hugging Face classifier stays in eval mode, so it has no dropout either.
    is_linear_probe = is_hub_module(module) and not data.predicts_tokens
    for layer in module.modules():
        if layer is not head and (is_linear_probe or hasattr(layer, "track_running_stats")):
            setattr(layer, FROZEN_MARK, True)
    return module


def build_with_frozen_batch_norm(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a model whose BatchNorm layers stay in eval mode. Their scales and shifts still train."""
    module = build()
    for name, layer in find_batch_norms_with_statistics(module).items():
        if isinstance(layer, torch.jit.ScriptModule):
            raise ConfigError(f"model.freeze_batch_norm: the layer {name!r} is TorchScript, whose mode cannot be held.")
        setattr(layer, FROZEN_MARK, True)
    return module


def find_batch_norms_with_statistics(module: nn.Module) -> dict[str, nn.Module]:
    """Return, by name, the BatchNorm layers that have running statistics."""
    return {
        name: layer
        for name, layer in module.named_modules()
        if is_batch_norm(layer) and getattr(layer, "running_mean", None) is not None
    }


def _untie_head(module: nn.Module, head: nn.Module) -> None:
    """Give the head a copy of each parameter that it shares, as with an embedding, which is to stay as it is."""
    tied_ids = find_tied_parameter_ids(module)
    for name, parameter in list(head.named_parameters(recurse=False)):
        if id(parameter) in tied_ids:
            setattr(head, name, nn.Parameter(parameter.detach().clone()))
    hub_config: Any = getattr(module, "config", None)
    if get_output_embedding(module) and hasattr(hub_config, "tie_word_embeddings"):
        hub_config.tie_word_embeddings = False


def build_with_float32_training(build: Callable[[], nn.Module], data: Description) -> nn.Module:
    """Build a half-precision model whose trainable layers and logits are in float32."""
    module = build()
    layers = dict(module.named_modules())
    head = layers[find_head(module, data)]
    for name, layer in layers.items():
        if "lora_" not in name and any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
            layer.float().register_forward_pre_hook(_widen_input)
    head.register_forward_hook(_widen_output)
    return module


@mark_conversion_hook
def _widen_input(layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].to(layer.weight.dtype), *inputs[1:]


@mark_conversion_hook
def _widen_output(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.to(torch.promote_types(output.dtype, torch.float32))


def get_frozen_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the dense parameters and the buffers that training never changes, by name."""
    changed_by_model = get_state_mutations(module)["moving"]
    frozen = {
        name: parameter.detach().contiguous()
        for name, parameter in module.named_parameters()
        if parameter.layout == torch.strided and not parameter.requires_grad and name not in changed_by_model
    }
    for name, layer in module.named_modules():
        if hasattr(layer, FROZEN_MARK):
            frozen |= dict(layer.named_buffers(name, recurse=False))
    return frozen
