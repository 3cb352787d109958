"""PyTorch's transformer modules, whose own `forward` looks at the values of tensors and so cannot be traced."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from raysim.training.compiled.graph import Layer, require
from raysim.training.compiled.layers import arithmetic, indexing, reductions, reshaping
from raysim.training.compiled.layers.attention import lower_attention
from raysim.training.compiled.layers.dropout import add_dropout, describe_torch_dropout
from raysim.training.compiled.layers.linear import lower_linear
from raysim.training.compiled.layers.products import lower_matmul
from raysim.training.compiled.layers.softmax import lower_softmax
from raysim.training.compiled.lowering import GraphBuilder, lowers_module
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedTensor, align_batches


@lowers_module(nn.MultiheadAttention)
def lower_multihead_attention(
    builder: GraphBuilder,
    module: nn.MultiheadAttention,
    name: str,
    query: TracedTensor,
    key: TracedTensor,
    value: TracedTensor,
    key_padding_mask: TracedTensor | None = None,
    need_weights: bool = True,
    attn_mask: TracedTensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[TracedTensor, TracedTensor | None]:
    require(module._parameters.get("bias_k") is None and not module.add_zero_attn, "adds keys to those of attention")
    require(query.rank == key.rank == value.rank == 3, "gives attention tensors that are not of three dimensions")
    require(attn_mask is not None or not is_causal, "calls attention with is_causal and no mask")
    require(builder.is_training or not (module.training and module.dropout), "drops out during evaluation")
    dropout = module.dropout if module.training else 0.0
    # From here on, the dimensions are the batch, the head, the token and the feature.
    order = (0, 2, 1, 3) if module.batch_first else (1, 2, 0, 3)
    queries, keys, values = (
        reshaping.lower_permute(builder, reshaping.lower_unflatten(builder, tensor, 2, (module.num_heads, -1)), order)
        for tensor in _project_inputs(builder, module, (query, key, value))
    )
    # PyTorch then takes the hint in place of the mask.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    bias = _merge_masks(builder, None if is_causal else attn_mask, key_padding_mask, module.num_heads)

    weights = None
    if need_weights:
        scores = lower_matmul(builder, queries, reshaping.lower_transpose(builder, keys, 2, 3))
        scores = arithmetic.lower_mul(builder, scores, module.head_dim**-0.5)
        weights = lower_softmax(builder, arithmetic.lower_add(builder, scores, bias or 0), 3)
        if dropout:
            weights = add_dropout(builder, weights, *describe_torch_dropout(dropout))
        mixed = lower_matmul(builder, weights, values)
        if average_attn_weights:
            weights = reductions.lower_mean(builder, weights, 1)
    else:
        mixed = lower_attention(builder, queries, keys, values, bias, dropout, is_causal)
    mixed = reshaping.lower_permute(builder, mixed, [order.index(dim) for dim in range(4)])
    weight, output_bias = (builder.get_parameter(module.out_proj, name) for name in ("weight", "bias"))
    assert weight is not None
    return lower_linear(builder, reshaping.lower_flatten(builder, mixed, 2), weight, output_bias), weights


def _project_inputs(
    builder: GraphBuilder, module: nn.MultiheadAttention, inputs: tuple[TracedTensor, ...]
) -> list[TracedTensor]:
    """Return the queries, keys and values of all heads."""
    packed_weight = builder.get_parameter(module, "in_proj_weight")
    bias = builder.get_parameter(module, "in_proj_bias")
    if packed_weight is not None:
        # A layer takes only whole parameters. So each distinct input gets all three projections, and keeps its own.
        projections = {tensor: lower_linear(builder, tensor, packed_weight, bias) for tensor in dict.fromkeys(inputs)}
        return [indexing.lower_chunk(builder, projections[tensor], 3, 2)[part] for part, tensor in enumerate(inputs)]
    biases = indexing.lower_chunk(builder, bias, 3) if bias else (0, 0, 0)
    projected = []
    for letter, tensor, part in zip("qkv", inputs, biases, strict=True):
        weight = builder.get_parameter(module, f"{letter}_proj_weight")
        assert weight is not None
        projected.append(arithmetic.lower_add(builder, lower_linear(builder, tensor, weight), part))
    return projected


def _merge_masks(
    builder: GraphBuilder, mask: TracedTensor | None, padding: TracedTensor | None, heads: int
) -> TracedTensor | None:
    """Return what the two masks add to the scores [batch, head, query, key]."""
    terms = []
    if mask is not None:
        terms.append(reshaping.lower_unflatten(builder, mask, 0, (-1, heads)) if mask.rank == 3 else mask)
    if padding is not None:
        terms.append(indexing.lower_getitem(builder, padding, (slice(None), None, None)))
    terms = [_convert_to_bias(builder, term) for term in terms]
    if len(terms) > 1:
        return arithmetic.lower_add(builder, terms[0], terms[1])
    return next(iter(terms), None)


def _convert_to_bias(builder: GraphBuilder, mask: TracedTensor) -> TracedTensor:
    """Return a mask as numbers to add, with -∞ in place of True."""
    if mask.dtype != torch.bool:
        return mask
    return arithmetic.lower_masked_fill(builder, replace(mask.clone(), dtype=builder.dtype), mask, -math.inf)


@lowers_module(nn.TransformerEncoderLayer)
def lower_encoder_layer(
    builder: GraphBuilder,
    module: nn.TransformerEncoderLayer,
    name: str,
    src: TracedTensor,
    src_mask: TracedTensor | None = None,
    src_key_padding_mask: TracedTensor | None = None,
    is_causal: bool = False,
) -> TracedTensor:
    def run_layer(x: Any, **masks: Any) -> Any:
        def attend(x: Any) -> Any:
            return module.dropout1(module.self_attn(x, x, x, need_weights=False, is_causal=is_causal, **masks)[0])

        def feed_forward(x: Any) -> Any:
            return module.dropout2(module.linear2(module.dropout(module.activation(module.linear1(x)))))

        if module.norm_first:
            x = x + attend(module.norm1(x))
            return x + feed_forward(module.norm2(x))
        x = module.norm1(x + attend(x))
        return module.norm2(x + feed_forward(x))

    return builder.trace_call(run_layer, src, attn_mask=src_mask, key_padding_mask=src_key_padding_mask)


@lowers_module(nn.TransformerEncoder)
def lower_encoder(
    builder: GraphBuilder,
    module: nn.TransformerEncoder,
    name: str,
    src: TracedTensor,
    mask: TracedTensor | None = None,
    src_key_padding_mask: TracedTensor | None = None,
    is_causal: bool | None = None,
) -> TracedTensor:
    masks = {"src_mask": mask, "src_key_padding_mask": src_key_padding_mask, "is_causal": bool(is_causal)}
    output = src
    for layer in module.layers:
        output = builder.trace_call(layer, output, **masks)
    if module.use_nested_tensor and mask is None and src_key_padding_mask is not None:
        is_usual = module.mask_check and module.layers[0].training == builder.is_training
        require(is_usual, "needs enable_nested_tensor=False for its padding mask")
        output = _clear_padding(builder, output, src_key_padding_mask)
    return output if module.norm is None else builder.trace_call(module.norm, output)


@lowers_module(nn.TransformerDecoder)
def lower_decoder(
    builder: GraphBuilder,
    module: nn.TransformerDecoder,
    name: str,
    tgt: TracedTensor,
    memory: TracedTensor,
    *masks: Any,
    tgt_is_causal: bool | None = None,
    **options: Any,
) -> TracedTensor:
    output = tgt
    for layer in module.layers:
        output = builder.trace_call(layer, output, memory, *masks, tgt_is_causal=bool(tgt_is_causal), **options)
    return output if module.norm is None else builder.trace_call(module.norm, output)


@dataclass(frozen=True)
class ClearPadding(Layer):
    """In evaluation only, makes its first input zero wherever the second is not."""


def _clear_padding(builder: GraphBuilder, tokens: TracedTensor, padding: TracedTensor) -> TracedTensor:
    """Return an encoder's output as PyTorch's nested tensors leave it in evaluation, with zeros for padding.

    PyTorch does so if all the padding of a batch comes last. Here that is decided for each example.
    """

    def find_cleared(padding: Any) -> Any:
        is_padding = padding != 0
        gaps = (is_padding[:, :-1] & ~is_padding[:, 1:]).to(builder.dtype).sum(1, keepdim=True)
        return (is_padding & (gaps == 0))[:, :, None]

    tokens, cleared = align_batches([tokens, builder.trace_call(find_cleared, padding)], builder.batch_size)
    cleared = reshaping.lower_expand_as(builder, cleared, tokens)
    inputs = [builder.read_as(tensor, [-1]) for tensor in (tokens, cleared)]
    return builder.add_layer_as(ClearPadding, inputs, tokens, tokens.sizes, [-1])


@emit_layer.register
def emit_clear_padding(layer: ClearPadding, builder: PassBuilder) -> EmitBackward:
    tokens, cleared = layer.inputs
    source = builder.get_view(tokens)
    if builder.mode.trained_names is None:
        builder.call(
            "fill_masked", builder.get_view(layer.output), source.values, builder.get_view(cleared).values, 0.0
        )
    else:
        builder.alias(layer.output, source)
    return lambda gradient: builder.add_gradient(tokens, gradient)
