"""Random networks of views, broadcasts, learned tensors, buffers and constants. Each block maps images to images."""

import random

import torch
from torch import nn
from torch.nn import functional

from tests.training.compiled.networks import CLASSES


class Block(nn.Module):
    """Has a function of itself and its input, and the layers and tensors that the function names."""

    def __init__(self, function, buffers=None, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        for name, (values, persistent) in (buffers or {}).items():
            self.register_buffer(name, values, persistent)

    def forward(self, x):
        return self.function(self, x)


def learned(*shape):
    return nn.Parameter(torch.randn(shape) * 0.5)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def image(x):
    return x.mT.unsqueeze(-1)


def three_parts(m, x):
    q, k, v = m.layer(tokens(x)).unflatten(-1, (3, -1)).permute(2, 0, 1, 3)
    return image(q * k + v)


def mixed(m, x):
    y = m.tokens(m.features(tokens(x)).mT)
    return (y.mT.relu() + y.mT.mean(1, keepdim=True)).unsqueeze(-1).repeat(1, 1, 1, 2) * y.mT[..., None]


def overlapping_ranges(m, x):
    y = m.layer(x)
    return y[:, 16:32] * y[:, :16] + y[:, 16:].sum(1, keepdim=True) + y[:, 32:].mean(1)[:, None]


def class_token(m, x):
    y = torch.cat([m.token.expand(x.shape[0], -1, -1), tokens(x)], dim=1)
    y += m.positions[:, : y.size(1)]
    return image(m.layer(y)[:, 1:] + y[:, :1])


def sequence_first(m, x):
    y = m.layer(x.flatten(2).permute(2, 0, 1))
    y = torch.cat([m.token.repeat(1, len(x), 1), y + m.token])
    return image((y[1:] - y.mean(0)).transpose(0, 1))


def folded(m, x):
    batch, channels = x.shape[:2]
    by_token = m.layer(tokens(x).reshape(-1, channels)).relu().view(batch, -1, channels)
    by_position = m.layer(by_token.transpose(0, 1).reshape(-1, channels)) + m.shift.expand(by_token[..., 0].numel(), -1)
    return image(by_position.view(-1, batch, channels).transpose(0, 1))


def normalized(m, x):
    return (x - x.mean(1, keepdim=True)) / (1 + x.var((2, 3), unbiased=False, keepdim=True)) * m.scale[:, None, None]


def in_place(m, x):
    y = m.layer(x).permute(0, 2, 3, 1)[:, ::2]
    y *= m.scale
    y -= 0.5
    y /= 3
    return y.relu_().movedim(-1, 1)


def masked(m, x):
    hidden = (m.levels < 0) & ~(m.levels <= -1) | (m.levels >= 1.5)
    return torch.where(m.levels != 0, x.masked_fill(hidden, 0.25), -x) * (m.levels > -2).to(x.dtype)


def with_constants(m, x):
    positions = torch.arange(x.shape[-1], device=x.device)
    y = x + (positions / 4).to(x.dtype) - m.embedding(positions.expand(len(x), -1)).mT[:, :, None]
    return torch.ones(len(x), 1, 1, 1, dtype=x.dtype) - y[..., positions.flip(0)] * torch.tensor(0.5) + m.local.square()


def shuffled(m, x):
    first, second = m.layer(x).chunk(2, dim=1)
    return functional.channel_shuffle(torch.cat((first, second.relu()), 1), 2)


def make_blocks(rng, channels, height, width):
    size = rng.choice([3, 16, 20, 32])
    pixels = height * width

    def conv(outputs):
        return nn.Conv2d(channels, outputs, 1)

    def linear(outputs=channels):
        return nn.Linear(channels, outputs)

    def by_channel():
        return torch.rand(channels, 1, 1) + 0.5

    mode = rng.choice(["reflect", "replicate", "circular"])
    return [
        lambda: Block(lambda m, x: m.layer(x.permute(0, 2, 3, 1)).relu().permute(0, 3, 1, 2), layer=linear(size)),
        lambda: Block(lambda m, x: m.layer(x.flatten(2)).unsqueeze(2), layer=nn.Linear(pixels, size)),
        lambda: Block(mixed, tokens=nn.Linear(pixels, 35), features=linear(rng.choice([16, 36]))),
        lambda: Block(three_parts, layer=linear(48)),
        lambda: Block(three_parts, layer=linear(3 * size)),
        lambda: Block(overlapping_ranges, layer=conv(rng.choice([37, 48]))),
        lambda: Block(class_token, layer=linear(), token=learned(1, 1, channels), positions=learned(1, 999, channels)),
        lambda: Block(sequence_first, layer=linear(), token=learned(1, 1, channels)),
        lambda: Block(folded, layer=linear(), shift=learned(channels)),
        lambda: Block(lambda m, x: x * m.layer(x.mean((2, 3)))[..., None, None].expand_as(x), layer=linear()),
        lambda: Block(lambda m, x: m.layer(x) * x + x * x / 4, layer=conv(1)),
        lambda: Block(lambda m, x: 2 / (3 + x * x) - m.gain * x, gain=learned()),
        lambda: Block(
            lambda m, x: functional.normalize(m.layer(x).relu()) + x.std(3, keepdim=True), layer=conv(channels)
        ),
        lambda: Block(lambda m, x: x * x.max(1, keepdim=True)[0] + tokens(x).max(dim=1).values[..., None, None]),
        lambda: Block(lambda m, x: x.masked_fill(m.hidden, 0), {"hidden": (torch.rand(height, 1) < 0.4, True)}),
        lambda: Block(normalized, scale=learned(channels)),
        lambda: Block(in_place, layer=conv(size), scale=learned(size)),
        lambda: Block(lambda m, x: (x - m.mean) / m.std, {"mean": (by_channel(), True), "std": (by_channel(), True)}),
        lambda: Block(masked, {"levels": ((2 * torch.randn(height, width)).round() / 2, True)}),
        lambda: Block(with_constants, {"local": (by_channel(), False)}, embedding=nn.Embedding(width + 2, channels)),
        lambda: Block(lambda m, x: x.unfold(2, 2, 1).unfold(3, 2, 2).permute(0, 1, 4, 5, 2, 3).flatten(1, 3)),
        lambda: Block(lambda m, x: functional.unfold(x, (2, 1), padding=(1, 0), stride=2)[:, ::3, None]),
        lambda: Block(lambda m, x: torch.addcmul(x, x, x.norm(dim=(2, 3), keepdim=True).mean(axis=1, keepdims=True))),
        lambda: Block(shuffled, layer=conv(2 * size)),
        lambda: Block(lambda m, x: functional.pixel_shuffle(m.layer(x), 2), layer=conv(4 * size)),
        lambda: Block(lambda m, x: functional.pixel_unshuffle(x.repeat(1, 1, 2, 2), 2)[:, 1::3]),
        lambda: Block(lambda m, x: functional.pad(x, (1, 2, 2, -1, 0, 3))),
        lambda: Block(lambda m, x: functional.pad(x, (1, 1), value=0.7).roll((1, -2), (1, 3)).flip(2)),
        lambda: Block(lambda m, x: functional.pad(x.repeat_interleave(2, 3), (1, 0, 0, 0), mode)),
        lambda: Block(lambda m, x: torch.stack([x, m.layer(x)], 3).flatten(2, 3), layer=conv(channels)),
        lambda: Block(lambda m, x: torch.cat([*torch.cat([x, x.relu()], -1).split([1, 2 * width - 1], 3)][::-1], 3)),
        lambda: Block(lambda m, x: sum(m.layer(x).unbind(2))[:, [2, 0, 0], None].transpose(2, 3), layer=conv(size)),
    ]


BLOCKS = len(make_blocks(random.Random(0), 1, 1, 1))
SEEDS = range(2 * BLOCKS)


def random_network(seed, dtype=torch.float64):
    """And the shape of its inputs. The seeds take the blocks in turn, each with up to two others."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = (rng.choice([1, 3, 16]), rng.randint(2, 5), rng.randint(2, 5))
    layers = [nn.Conv2d(shape[0], rng.choice([5, 16, 32, 40]), 1)] if seed < BLOCKS or seed % 2 else []
    values = nn.Sequential(*layers)(torch.randn(2, *shape))
    for number in [seed % BLOCKS, *rng.sample(range(BLOCKS), rng.randint(0, 2))]:
        if values[0, 0].numel() < 200 and min(values.shape[2:]) > 1:
            layers.append(make_blocks(rng, *values.shape[1:])[number]())
            values = layers[-1](values)
    layers += [nn.Flatten(), nn.Linear(values[0].numel(), CLASSES)]
    network = nn.Sequential(*layers)
    for parameter in list(network.parameters())[:-1]:
        parameter.requires_grad_(seed % 5 > 0 or rng.random() < 0.5)
    return network.to(dtype), shape
