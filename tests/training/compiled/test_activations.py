"""Each activation's values and slopes against PyTorch's in float64, over the whole range of numbers."""

import pytest
import torch
from torch.nn import functional

from raysim.training.compiled import library
from raysim.training.compiled.graph import BLOCK, UnsupportedError
from raysim.training.compiled.layers.activations import Activation, Kind
from raysim.training.compiled.network import C_TYPES
from raysim.training.compiled.program import Call, Program, StepState
from raysim.training.compiled.tracing import trace_graph
from tests.training.compiled.networks import Function

EXPECTED = {
    Activation(Kind.HARDTANH, 0, 6): functional.relu6,
    Activation(Kind.HARDTANH, -3, 6): lambda x: x.clamp(-3, 6),
    Activation(Kind.LEAKY_RELU, 0.01, 1): functional.leaky_relu,
    Activation(Kind.HARDSIGMOID): functional.hardsigmoid,
    Activation(Kind.HARDSWISH): functional.hardswish,
    Activation(Kind.SIGMOID): torch.sigmoid,
    Activation(Kind.SILU): functional.silu,
    Activation(Kind.TANH): torch.tanh,
    Activation(Kind.GELU): functional.gelu,
    Activation(Kind.GELU_TANH): lambda x: functional.gelu(x, approximate="tanh"),
    Activation(Kind.ELU, 1, 1): functional.elu,
    Activation(Kind.SOFTPLUS, 1, 20): functional.softplus,
    Activation(Kind.MISH): functional.mish,
    Activation(Kind.ABS): torch.abs,
    Activation(Kind.EXP): torch.exp,
    Activation(Kind.ERF): torch.erf,
    Activation(Kind.POWER, 3): lambda x: x**3,
}


def run_kernel(kernel, activation, inputs):
    target = torch.ones_like(inputs)
    as_map = (inputs, 1, len(inputs) // BLOCK, 1, len(inputs))
    call = Call(kernel, (*as_map, target, BLOCK, activation.kind, float(activation.first), float(activation.second)))
    Program(library.load_kernels(C_TYPES[inputs.dtype]), [call]).run(StepState())
    return target.double()


def spread_values(dtype):
    """These include each function's kinks."""
    magnitudes = torch.cat([torch.arange(1024) / 128, torch.logspace(-30, 1.9, 1024)])
    return torch.cat([magnitudes, -magnitudes]).to(dtype)


@pytest.mark.parametrize("dtype", C_TYPES)
@pytest.mark.parametrize("activation", EXPECTED, ids=lambda activation: activation.kind.name)
def test_values_and_slopes(activation, dtype):
    inputs = spread_values(dtype)
    exact_inputs = inputs.double().clone().requires_grad_()
    values = EXPECTED[activation](exact_inputs)
    (slopes,) = torch.autograd.grad(values.sum(), exact_inputs)
    error = 6 * torch.finfo(dtype).eps
    torch.testing.assert_close(run_kernel("activate", activation, inputs), values, rtol=error, atol=error)
    torch.testing.assert_close(run_kernel("activate_backward", activation, inputs), slopes, rtol=error, atol=10 * error)


@pytest.mark.parametrize("dtype", C_TYPES)
@pytest.mark.parametrize("kind", [Kind.EXP, Kind.TANH, Kind.SIGMOID])
def test_small_results_keep_their_digits_and_the_ends_are_the_limits(kind, dtype):
    activation = Activation(kind)
    ends = torch.tensor([torch.inf, -torch.inf, 1e30, -1e30, 800, -800, 88.7, torch.nan] * 2, dtype=dtype)
    inputs = torch.cat([spread_values(dtype), ends])
    expected = EXPECTED[activation](inputs.double())
    limits = torch.finfo(dtype)
    found = run_kernel("activate", activation, inputs)
    torch.testing.assert_close(found, expected, rtol=6 * limits.eps, atol=2 * limits.tiny, equal_nan=True)


@pytest.mark.parametrize("activation", EXPECTED, ids=lambda activation: activation.kind.name)
def test_a_nan_gets_through(activation):
    assert run_kernel("activate", activation, torch.full([BLOCK], torch.nan)).isnan().all()


@pytest.mark.parametrize(
    ("function", "reason"), [(lambda x: x**0.3, "power of 0.3"), (lambda x: x.clamp(min=x), "need a number")]
)
def test_settings_that_the_kernels_lack_are_refused(function, reason):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), Function(lambda x, _: function(x)))
    with pytest.raises(UnsupportedError, match=reason):
        trace_graph(model, (2,))
