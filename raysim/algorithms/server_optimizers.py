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

Direction = tuple[Tensor, Moments]


def step(
    server: ServerConfig, parameters: Tensor, gradient: Tensor, moments: Moments, lr: float | None = None
) -> tuple[Tensor, Moments]:
    """Return the parameters after one step of `server.optimizer`, and its new state. The arguments stay unchanged.

    `lr` replaces `server.lr`, as under a schedule.
    """
    if lr is not None:
        server = server.model_copy(update={"lr": lr})
    is_cpu_vector = parameters.is_cpu and parameters.ndim == 1 and parameters.shape == gradient.shape
    is_plain = parameters.dtype == gradient.dtype and not (parameters.requires_grad or gradient.requires_grad)
    if server.optimizer == "sgd" or not (is_cpu_vector and is_plain) or len(parameters) <= _CACHED_VALUES:
        direction, moments = _DIRECTIONS[server.optimizer](server, gradient, moments, Moments())
        return torch.add(parameters, direction, alpha=-server.lr, out=_allocate_result(parameters, direction)), moments
    return _step_in_pieces(server, parameters, gradient, moments)


def _allocate_result(parameters: Tensor, direction: Tensor) -> Tensor | None:
    """Return memory for the new parameters that needs few page faults, or None where PyTorch is to allocate it."""
    is_alike = (parameters.shape, parameters.dtype) == (direction.shape, direction.dtype)
    if parameters.is_cpu and is_alike and not (parameters.requires_grad or direction.requires_grad):
        return allocate_empty(parameters.shape, parameters.dtype)
    return None


def _step_in_pieces(
    server: ServerConfig, parameters: Tensor, gradient: Tensor, moments: Moments
) -> tuple[Tensor, Moments]:
    stepped = allocate_empty(parameters.shape, parameters.dtype)
    first = None if server.optimizer == "adagrad" else allocate_empty(parameters.shape, parameters.dtype)
    second = (
        None if server.optimizer in ("momentum", "nesterov") else allocate_empty(parameters.shape, parameters.dtype)
    )
    new_moments = Moments(moments.steps + 1, first, second)
    for start in range(0, len(parameters), _CACHED_VALUES):
        rows = slice(start, start + _CACHED_VALUES)
        old = _select_piece(moments, rows)
        new = _select_piece(new_moments, rows)
        direction, _ = _DIRECTIONS[server.optimizer](server, gradient[rows], old, new)
        torch.add(parameters[rows], direction, alpha=-server.lr, out=stepped[rows])
    return stepped, new_moments


def _select_piece(moments: Moments, rows: slice) -> Moments:
    first = None if moments.first is None else moments.first[rows]
    second = None if moments.second is None else moments.second[rows]
    return Moments(moments.steps, first, second)


# Each of these returns the direction and the new moments. It writes those into the vectors of `out`, if that has any.


def _compute_sgd_direction(server: ServerConfig, gradient: Tensor, moments: Moments, out: Moments) -> Direction:
    return gradient, moments


def _compute_momentum_direction(server: ServerConfig, gradient: Tensor, moments: Moments, out: Moments) -> Direction:
    if moments.first is not None:
        velocity = torch.add(gradient, moments.first, alpha=server.momentum, out=out.first)
    else:
        velocity = gradient if out.first is None else out.first.copy_(gradient)
    return velocity, Moments(moments.steps + 1, velocity)


def _compute_nesterov_direction(server: ServerConfig, gradient: Tensor, moments: Moments, out: Moments) -> Direction:
    velocity, moments = _compute_momentum_direction(server, gradient, moments, out)
    return gradient.add(velocity, alpha=server.momentum), moments


def _compute_adam_direction(server: ServerConfig, gradient: Tensor, moments: Moments, out: Moments) -> Direction:
    steps = moments.steps + 1
    first = torch.zeros_like(gradient) if moments.first is None else moments.first
    first = torch.lerp(first, gradient, 1 - server.beta1, out=out.first)
    square = gradient * gradient
    second = _get_second_moment(server, gradient, moments)
    if server.optimizer == "yogi":
        second = torch.addcmul(second, square, (second - square).sign_(), value=server.beta2 - 1, out=out.second)
    else:
        second = torch.lerp(second, square, 1 - server.beta2, out=out.second)
    bias1 = 1 - server.beta1**steps if server.bias_correction else 1
    bias2 = 1 - server.beta2**steps if server.bias_correction else 1
    direction = (first / bias1).div_(_sqrt_plus_eps(second / bias2, server.eps))
    return direction, Moments(steps, first, second)


def _compute_adagrad_direction(server: ServerConfig, gradient: Tensor, moments: Moments, out: Moments) -> Direction:
    second = torch.addcmul(_get_second_moment(server, gradient, moments), gradient, gradient, out=out.second)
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
