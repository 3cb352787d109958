"""The server's half of FedOpt (Reddi et al. 2021). The mean update G is treated as a gradient.

sgd        x ← x − η·G
momentum   v ← β·v + G;  x ← x − η·v
nesterov   v ← β·v + G;  x ← x − η·(G + β·v)
adam       u ← β₁u + (1 − β₁)G;  v ← β₂v + (1 − β₂)G²;  x ← x − η·û/(√v̂ + ε)
yogi       as adam, with v ← v − (1 − β₂)·G²·sign(v − G²)
adagrad    v ← v + G²;  x ← x − η·G/(√v + ε)
"""

import torch
from torch import Tensor

from raysim.config.server_schema import ServerConfig
from raysim.core.allocation import allocate_empty
from raysim.core.weights import Moments

# A large model goes through in pieces, so that no temporary is of its size and each value is fetched once.
_CACHED_VALUES = 1 << 17
# In float32, the root of this floor rounds away beside any ε from the second number up.
_LEAST_SQUARE = 1e-37
_LEAST_EPS_FOR_FLOOR = 1e-10


def step(
    server: ServerConfig, parameters: Tensor, gradient: Tensor, moments: Moments, lr: float | None = None
) -> tuple[Tensor, Moments]:
    """Return the parameters after one step of `server.optimizer`, and its new state. The arguments stay unchanged.

    `lr` replaces `server.lr`, as under a schedule.
    """
    if lr is not None:
        server = server.model_copy(update={"lr": lr})
    is_cpu_vector = parameters.is_cpu and parameters.ndim == 1 and parameters.shape == gradient.shape
    if server.optimizer == "sgd" or not is_cpu_vector or not len(parameters):
        return _step_whole(server, parameters, gradient, moments)
    return _step_in_pieces(server, parameters, gradient, moments)


def _step_whole(server: ServerConfig, parameters: Tensor, gradient: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    direction, moments = _DIRECTIONS[server.optimizer](server, gradient, moments)
    return torch.add(parameters, direction, alpha=-server.lr, out=_allocate_result(parameters, direction)), moments


def _allocate_result(parameters: Tensor, direction: Tensor) -> Tensor | None:
    """Return memory for the new parameters that needs few page faults, or None where PyTorch is to allocate it."""
    is_alike = (parameters.shape, parameters.dtype) == (direction.shape, direction.dtype)
    if parameters.is_cpu and is_alike and not (parameters.requires_grad or direction.requires_grad):
        return allocate_empty(parameters.shape, parameters.dtype)
    return None


def _step_in_pieces(
    server: ServerConfig, parameters: Tensor, gradient: Tensor, moments: Moments
) -> tuple[Tensor, Moments]:
    size = len(parameters)
    stepped = first = second = None
    for start in range(0, size, _CACHED_VALUES):
        rows = slice(start, start + _CACHED_VALUES)
        old_moments = Moments(moments.steps, _read_piece(moments.first, rows), _read_piece(moments.second, rows))
        piece, new_moments = _step_whole(server, parameters[rows], gradient[rows], old_moments)
        stepped = _write_piece(stepped, rows, piece, size)
        first = _write_piece(first, rows, new_moments.first, size)
        second = _write_piece(second, rows, new_moments.second, size)
    assert stepped is not None
    return stepped, Moments(new_moments.steps, first, second)


def _read_piece(vector: Tensor | None, rows: slice) -> Tensor | None:
    return None if vector is None else vector[rows]


def _write_piece(vector: Tensor | None, rows: slice, piece: Tensor | None, size: int) -> Tensor | None:
    """Return the vector with the piece in it. The first piece allocates it, and a moment that is unused has none."""
    if piece is None:
        return None
    if vector is None:
        vector = piece.new_empty(size)
    vector[rows] = piece
    return vector


def _compute_sgd_direction(server: ServerConfig, gradient: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    return gradient, moments


def _compute_momentum_direction(server: ServerConfig, gradient: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    velocity = gradient if moments.first is None else gradient.add(moments.first, alpha=server.momentum)
    return velocity, Moments(moments.steps + 1, velocity)


def _compute_nesterov_direction(server: ServerConfig, gradient: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    velocity, moments = _compute_momentum_direction(server, gradient, moments)
    return gradient.add(velocity, alpha=server.momentum), moments


def _compute_adam_direction(server: ServerConfig, gradient: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    steps = moments.steps + 1
    first = torch.zeros_like(gradient) if moments.first is None else moments.first
    first = first.lerp(gradient, 1 - server.beta1)
    square = gradient.square()
    second = _get_second_moment(server, gradient, moments)
    if server.optimizer == "yogi":
        second = second.addcmul(square, (second - square).sign_(), value=server.beta2 - 1)
    else:
        second = second.lerp(square, 1 - server.beta2)
    bias1 = 1 - server.beta1**steps if server.bias_correction else 1
    bias2 = 1 - server.beta2**steps if server.bias_correction else 1
    direction = (first / bias1).div_(_sqrt_plus_eps(second / bias2, server.eps))
    return direction, Moments(steps, first, second)


def _compute_adagrad_direction(server: ServerConfig, gradient: Tensor, moments: Moments) -> tuple[Tensor, Moments]:
    second = _get_second_moment(server, gradient, moments).addcmul(gradient, gradient)
    return gradient / _sqrt_plus_eps(second.clone(), server.eps), Moments(moments.steps + 1, second=second)


def _sqrt_plus_eps(squares: Tensor, eps: float) -> Tensor:
    """Return √v + ε, in place. Intel's library takes ten times as long over a zero, so v gets a floor."""
    if eps >= _LEAST_EPS_FOR_FLOOR and squares.itemsize == torch.float32.itemsize:
        squares.clamp_(min=_LEAST_SQUARE)
    return squares.sqrt_().add_(eps)


def _get_second_moment(server: ServerConfig, gradient: Tensor, moments: Moments) -> Tensor:
    return torch.full_like(gradient, server.initial_accumulator) if moments.second is None else moments.second


_DIRECTIONS = {
    "sgd": _compute_sgd_direction,
    "momentum": _compute_momentum_direction,
    "nesterov": _compute_nesterov_direction,
    "adam": _compute_adam_direction,
    "yogi": _compute_adam_direction,
    "adagrad": _compute_adagrad_direction,
}
