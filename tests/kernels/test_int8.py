"""Products in 8 bits, against exact ones."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.errors import SenoneError
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.kernels.int8 import Int8LinearKernel, quantise_rows
from steps_py.kernels.linear import apply_affine
from steps_py.models.network import Layer

INT8 = DeviceContext.from_config(ComputeConfig("cpu", "int8"))
SIZES = st.integers(1, 70)


def make_uneven_rows(rows, columns):
    """Return rows of very different norms, like the gradients of a batch's frames."""
    return torch.randn(rows, columns) * (3 * torch.randn(rows, 1)).exp()


def quantise_and_dequantise(matrix):
    integers, scales = quantise_rows(matrix)
    return integers.double() * torch.from_numpy(scales)[:, None]


@given(SIZES, SIZES, st.integers(0, 1000))
def test_each_row_is_quantised_with_its_own_scale(rows, columns, seed):
    torch.manual_seed(seed)
    matrix = make_uneven_rows(rows, columns)
    assert (
        (quantise_and_dequantise(matrix) - matrix).abs() <= matrix.abs().amax(1, keepdim=True) / 253
    ).all()


@given(SIZES, SIZES, SIZES, st.integers(0, 1000))
def test_quantised_layer_equals_product_of_dequantised_operands(frames, inputs, outputs, seed):
    torch.manual_seed(seed)
    layer, values = (
        Layer(inputs, outputs, "tanh").initialise_weights(False),
        torch.randn(frames, inputs),
    )
    layer.bias.data.normal_()
    expected = (
        quantise_and_dequantise(values) @ quantise_and_dequantise(layer.weight).T + layer.bias
    ).tanh()
    layer.quantise_weights()
    torch.testing.assert_close(layer(values), expected.float())


@given(SIZES, SIZES, SIZES, st.integers(0, 1000))
def test_int8_gradients_approximate_exact_gradients(frames, inputs, outputs, seed):
    torch.manual_seed(seed)
    grad_output, arguments = (
        make_uneven_rows(frames, outputs),
        [make_uneven_rows(frames, inputs), make_uneven_rows(outputs, inputs)],
    )
    arguments = [tensor.requires_grad_() for tensor in (*arguments, torch.randn(outputs))]

    def compute_gradients(product, grad_output, arguments):
        return torch.autograd.grad(product(*arguments), arguments, grad_output)

    with INT8.enable_autocast():
        actual = compute_gradients(apply_affine, grad_output, arguments)
    exact = compute_gradients(torch.nn.functional.linear, grad_output, arguments)
    bounds = compute_gradients(
        torch.nn.functional.linear, grad_output.abs(), [tensor.abs() for tensor in arguments]
    )
    for gradient, expected, bound in zip(actual, exact, bounds, strict=True):
        assert (gradient - expected).norm() <= 0.03 * bound.norm()
    assert frames * inputs == 1 or not torch.equal(actual[1], exact[1])


def test_int8_product_has_only_quantisation_error():
    torch.manual_seed(0)
    layer, inputs = Layer(300, 40, None).initialise_weights(False), torch.randn(64, 300)
    steps = [tensor.abs().amax(1, keepdim=True) / 127 for tensor in (inputs, layer.weight)]
    left, right = (
        (tensor / step).round() * step
        for tensor, step in zip((inputs, layer.weight), steps, strict=True)
    )
    exact = layer(inputs)
    layer.quantise_weights()
    actual = layer(inputs)
    torch.testing.assert_close(actual, left @ right.T, atol=1e-4, rtol=0)
    assert 0 < (actual - exact).std() < 0.02


def test_stochastic_rounding_of_gradients_is_unbiased():
    torch.manual_seed(0)
    grad_output = torch.eye(40) + 0.001
    kernel, repeats = Int8LinearKernel(torch.eye(40)), 400
    for product in (
        kernel.compute_input_gradient,
        lambda grad_output: kernel.compute_weight_gradient(grad_output, torch.eye(40)),
    ):
        mean = sum(product(grad_output) for _ in range(repeats)) / repeats
        torch.testing.assert_close(mean, grad_output, atol=0.0007, rtol=0)


def test_zeros_and_nan_propagate():
    kernel, zeros = Int8LinearKernel(torch.zeros(3, 3)), torch.zeros(2, 3)
    for result in (
        kernel.compute_output(zeros),
        kernel.compute_input_gradient(zeros),
        kernel.compute_weight_gradient(zeros, zeros),
    ):
        assert not result.any()
    zeros[1, 2] = torch.nan
    for result in (
        kernel.compute_output(zeros),
        kernel.compute_input_gradient(zeros),
        kernel.compute_weight_gradient(zeros, zeros),
    ):
        assert result[-1].isnan().all()


def test_accumulator_overflow_raises_an_error():
    ones = torch.ones(140_000, 1)
    with pytest.raises(SenoneError, match="at most 131,072 frames"):
        Int8LinearKernel(torch.ones(1, 1)).compute_weight_gradient(ones, ones)


@pytest.mark.parametrize(
    ("units", "frames", "minibatch", "expected"),
    [
        (512, 10**6, 256, "int8"),
        (512, 10**5, 256, "bf16"),
        (128, 10**8, 256, "bf16"),
        (512, 10**6, 16, "bf16"),
    ],
)
def test_auto_precision_selects_int8_only_for_large_workloads(units, frames, minibatch, expected):
    bf16_context, workload = (
        DeviceContext.from_config(ComputeConfig("cpu", "bf16")),
        ([units**2] * 4, frames, minibatch),
    )
    assert bf16_context.choose_training_precision(*workload).precision == "bf16"
    auto = dataclasses.replace(bf16_context, allows_int8=True)
    assert auto.choose_training_precision(*workload).precision == expected
