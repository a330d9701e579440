"""Matrix products and their gradients, on torch's fastest kernels."""

import platform
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# torch sends fp32 to MKL, which runs at under half of oneDNN's speed on AMD's processors.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"

TRAINS_IN_INT8 = ContextVar("trains_in_int8", default=False)
"""Whether `apply_affine` multiplies in 8 bits when gradients are required.

Validation stays in floating point, as inference does.
"""


class LinearKernel(Protocol):
    """The three matrix products of a linear layer with a given weight, without autograd."""

    def compute_output(self, values: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `values @ weight.T + bias`."""

    def compute_input_gradient(self, grad_output: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `grad_output @ weight + bias`."""

    def compute_weight_gradient(self, grad_output: Tensor, values: Tensor) -> Tensor:
        """Return `grad_output.T @ values`."""


class _FloatLinearKernel(NamedTuple):
    weight: Tensor

    def compute_output(self, values: Tensor, bias: Tensor | None = None) -> Tensor:
        return _multiply_transposed(values, self.weight, bias)

    def compute_input_gradient(self, grad_output: Tensor, bias: Tensor | None = None) -> Tensor:
        return _multiply_transposed(grad_output, self.weight.T, bias)

    def compute_weight_gradient(self, grad_output: Tensor, values: Tensor) -> Tensor:
        return _multiply_transposed(grad_output.T, values.T, None)


def make_linear_kernel(weight: Tensor, int8: bool) -> LinearKernel:
    if not int8:
        return _FloatLinearKernel(weight)
    from steps_py.kernels.int8 import Int8LinearKernel  # numba takes half a second to load.

    return Int8LinearKernel(weight)


def apply_affine(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `values @ weight.T + bias`."""
    int8 = TRAINS_IN_INT8.get() and weight.requires_grad and torch.is_grad_enabled()
    if int8 or _can_use_onednn(values):
        result: Tensor = _AffineFunction.apply(values, weight, bias, int8)
        return result
    return torch.nn.functional.linear(values, weight, bias)


def _can_use_onednn(values: Tensor) -> bool:
    is_fp32 = values.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_fp32 and values.is_cpu and _HAS_ONEDNN and values.dim() == 2 and values.numel() > 0


def _multiply_transposed(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _can_use_onednn(values):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
        return result
    return torch.nn.functional.linear(values, weight, bias)


class _AffineFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, values: Tensor, weight: Tensor, bias: Tensor | None, int8: bool
    ) -> Tensor:
        context.save_for_backward(values)
        context.kernel = kernel = make_linear_kernel(weight, int8)
        return kernel.compute_output(values, bias)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (values,), needs_gradient = context.saved_tensors, context.needs_input_grad
        return (
            context.kernel.compute_input_gradient(grad_output) if needs_gradient[0] else None,
            context.kernel.compute_weight_gradient(grad_output, values)
            if needs_gradient[1]
            else None,
            grad_output.sum(0) if needs_gradient[2] else None,
            None,
        )


def backpropagate_gradients(*pairs: tuple[Tensor, Tensor]) -> None:
    """Run the backward pass from `pairs` of an output and the loss's gradient with respect to it.

    `torch.autograd.backward` does the same, but first imports sympy, which is slow.
    """
    outputs, gradients = zip(*pairs, strict=True)
    _PrecomputedGradients.apply(gradients, *outputs).backward()


class _PrecomputedGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: tuple[Tensor, ...], *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.gradients
