"""Random transformers: attention in its usual spellings, layer norms, softmaxes, dropout and stochastic depth."""

import math
import random

import torch
from torch import nn
from torch.nn import functional

from tests.training.compiled.networks import CLASSES, Function

# Heads and their width: within a block, across blocks, and of whole blocks.
HEADS = ((1, 5), (2, 8), (3, 12), (2, 24), (2, 16), (1, 32), (1, 40))
LENGTHS = (1, 3, 16, 17, 35)


class Spelled(nn.Module):
    """Attention of tokens [batch, length, width], whose middle is one of the functions below."""

    def __init__(self, attend, heads, width, length, rng):
        super().__init__()
        self.attend, self.heads = attend, heads
        self.qkv, self.drop = nn.Linear(width, 3 * width), nn.Dropout(rng.choice([0, 0.3]))
        self.register_buffer("lower", torch.ones(length, length).tril(), persistent=False)
        if attend in (with_learned_bias, fused_with_learned_bias):
            self.bias = nn.Parameter(torch.randn(rng.choice([1, heads]), length, length))

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        return self.attend(self, q, k, v).transpose(1, 2).reshape(batch, length, width)


def by_operators(layer, q, k, v):
    return layer.drop((q @ k.transpose(-2, -1) * 0.3).softmax(-1)) @ v


def with_causal_buffer(layer, q, k, v):
    scores = torch.matmul(q, k.transpose(2, 3)) / math.sqrt(q.size(-1))
    return torch.matmul(layer.drop(functional.softmax(scores.masked_fill(layer.lower == 0, -math.inf), dim=-1)), v)


def with_hidden_rows(layer, q, k, v):
    return ((q @ k.transpose(2, 3)).masked_fill(layer.lower == 1, -1e9) * 0.5).softmax(3) @ v


def with_learned_bias(layer, q, k, v):
    return functional.dropout(torch.softmax((q * 0.2) @ k.transpose(2, 3) + layer.bias, -1), 0.2, layer.training) @ v


def by_einsum(layer, q, k, v):
    weights = (torch.einsum("b h i d, b h j d -> b h i j", q, k) * 0.4).softmax(dim=-1)
    return torch.einsum("bhij,bhjd->bihd", layer.drop(weights), v).transpose(1, 2)


def by_bmm(layer, q, k, v):
    shape = q.shape
    q, k, v = (part.flatten(0, 1) for part in (q, k, v))
    return torch.bmm(layer.drop(torch.bmm(q, k.transpose(1, 2)).div(3).softmax(2)), v).view(shape)


def with_values_first(layer, q, k, v):
    weights = (q @ k.transpose(2, 3)).softmax(-1)
    return (v.transpose(2, 3) @ weights.transpose(2, 3)).transpose(2, 3)


def linear_attention(layer, q, k, v):
    return q.softmax(-1) @ (k.softmax(-2).transpose(2, 3) @ v)


def with_weights_read_twice(layer, q, k, v):
    weights = layer.drop((q @ k.transpose(2, 3)).softmax(-1))
    return weights @ v + weights @ k


def fused(layer, q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, dropout_p=layer.drop.p if layer.training else 0)


def fused_causal(layer, q, k, v):
    return functional.scaled_dot_product_attention(q, q, v, is_causal=True, scale=0.7) + k


def fused_with_blind_query(layer, q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, layer.lower == 0)


def fused_with_learned_bias(layer, q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, attn_mask=layer.bias)


def fused_across(layer, q, k, v):
    return functional.scaled_dot_product_attention(q, k[:, :1, :2], v[:, :1, :2], enable_gqa=True)


SPELLINGS = (
    *(by_operators, with_causal_buffer, with_hidden_rows, with_learned_bias, by_einsum, by_bmm, with_values_first),
    *(linear_attention, with_weights_read_twice),
    *(fused, fused_causal, fused_with_blind_query, fused_with_learned_bias, fused_across),
)


class Multihead(nn.Module):
    def __init__(self, heads, width, length, rng, style):
        super().__init__()
        self.style = style
        sizes = {"kdim": 1, "vdim": 1} if style == "other widths" else {}
        self.attention = nn.MultiheadAttention(width, heads, 0.2, rng.random() < 0.7, batch_first=True, **sizes)

    def forward(self, x):
        if self.style == "weights":
            output, weights = self.attention(x, x, x)
            return output + weights[:, :, :1]
        keys = x[:, :2, :1] if self.style == "other widths" else x[:, :2]
        return self.attention(x, keys, keys, need_weights=False)[0]


class Encoder(nn.Module):
    def __init__(self, heads, width, length, rng, style):
        super().__init__()
        self.style = style
        options = {"activation": "gelu", "batch_first": True, "norm_first": True} if style == "pre-norm" else {}
        layer = nn.TransformerEncoderLayer(width, heads, 20, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        if style == "decoder":
            self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(width, heads, 20), 1)

    def forward(self, x):
        if self.style == "pre-norm":
            return self.encoder(x)
        x = x.transpose(0, 1)
        if self.style == "decoder":
            mask = nn.Transformer.generate_square_subsequent_mask(len(x), dtype=x.dtype)
            return self.decoder(x, self.encoder(x[:2]), tgt_mask=mask).transpose(0, 1)
        return self.encoder(x).transpose(0, 1)


class Padded(nn.Module):
    """Takes the tokens whose first feature is large for padding, which its output depends on all the same."""

    def __init__(self, heads, width, length, rng, style):
        super().__init__()
        self.style, self.embed = style, nn.Linear(4, width)
        if style == "encoder":
            layer = nn.TransformerEncoderLayer(width, heads, 20, batch_first=True)
            self.attention = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        else:
            self.attention = nn.MultiheadAttention(width, heads, 0.2, batch_first=True)
        self.mask = torch.ones(length, length, dtype=torch.bool).triu(2)

    def forward(self, x):
        is_padding = (x[:, :, 0] > 0.3) & (torch.arange(x.shape[1]) > 0)
        x = self.embed(x)
        if self.style == "encoder":
            return self.attention(x, src_key_padding_mask=is_padding)
        return self.attention(x, x, x, is_padding, attn_mask=self.mask)[0]


def drop_path_as_timm(x, training):
    if not training:
        return x
    noise = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(0.7)
    noise.div_(0.7)
    return x * noise


def drop_path_by_floor(x, training):
    if not training:
        return x
    noise = 0.7 + torch.rand((x.shape[0], 1, 1), dtype=x.dtype, device=x.device)
    noise.floor_()
    return x.div(0.7) * noise


def drop_path_by_comparison(x, training):
    return x * (torch.rand(len(x), 1, 1) > 0.3).to(x.dtype) / 0.7 if training else x


def drop_path_by_bernoulli(x, training):
    return torch.empty(x.size(0), 1, 1).bernoulli_(0.6) * x if training else x


def drop_in_another_order(x, training):
    return functional.dropout(x.transpose(0, 2).relu(), 0.3, training).transpose(0, 2)


def drop_tokens(x, training):
    return functional.dropout1d(x, 0.3, training)


NOISES = (
    *(drop_path_as_timm, drop_path_by_floor, drop_path_by_comparison, drop_path_by_bernoulli),
    *(drop_in_another_order, drop_tokens),
)
MIDDLES = (
    *((Spelled, attend) for attend in SPELLINGS),
    *((Multihead, style) for style in ("weights", "across", "other widths")),
    *((Encoder, style) for style in ("default", "pre-norm", "decoder")),
    *((Padded, style) for style in ("encoder", "multihead")),
)
SEEDS = range(len(MIDDLES))


class Block(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.branch(x)


def _norm(rng, width, length):
    return rng.choice(
        [
            lambda: nn.LayerNorm(width, 0.1),
            lambda: nn.LayerNorm(width, bias=False),
            lambda: nn.RMSNorm(width, rng.choice([0.1, None])),
            lambda: Function(lambda x, _: functional.layer_norm(x, (length, width))),
        ]
    )()


def random_network(seed, dtype=torch.float64):
    """And the shape of its inputs."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    (heads, head_width), length = rng.choice(HEADS), rng.choice(LENGTHS)
    if seed in (1, 9):  # so long that the weights are not saved
        heads, head_width, length = 2, 8, 130
    width, (kind, style) = heads * head_width, MIDDLES[seed % len(MIDDLES)]
    middle = Spelled(style, heads, width, length, rng) if kind is Spelled else kind(heads, width, length, rng, style)
    noise = Function(NOISES[seed // 3 % len(NOISES)]) if seed % 3 == 0 else nn.Dropout(rng.choice([0, 0.2]))
    layers = [nn.Linear(4, width), Block(_norm(rng, width, length), middle, noise), _norm(rng, width, length)]
    if kind is Padded:
        layers = [middle]
    if seed % 4 == 1:
        layers.append(nn.Softmax(rng.choice([1, 2])))
    tokens = length
    if seed % 2 == 0 and length > 3:  # Most of the last block is then not needed.
        layers.append(Function(lambda x, _: x[:, 1:3] * x[:, :1]))
        tokens = 2
    network = nn.Sequential(*layers, nn.Linear(width, 3), nn.Flatten(), nn.Linear(3 * tokens, CLASSES))
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    for parameter in list(network.parameters())[:-1]:
        parameter.requires_grad_(seed % 5 < 4 or rng.random() < 0.5)
    return network.to(dtype), (length, 4)
