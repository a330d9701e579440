"""A layer's products in 8 bits, on a CPU. With AVX-512 VNNI they take half the time of bf16's.

Each row of the weights and of the inputs is quantised with its own scale. Gradients are rounded
stochastically, so that they are unbiased. All results are fp32.
"""

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from steps_py.core.errors import SenoneError
from steps_py.kaldi.objects import Floats, Ints

Bytes = NDArray[np.int8]

_LEVELS, _MIN_MAGNITUDE = np.float32(127), np.float32(1e-20)
_MAX_TERM_COUNT = 2**17
"""The largest number of int8 products whose sum always fits in 32 bits."""
_STOCHASTIC_LEVELS = np.float32(126.99)
"""Below 127, so that floating-point error never rounds a value up to 128."""


class Int8LinearKernel:
    def __init__(self, weight: Tensor) -> None:
        self._quantised_weight, self._weight_scales = quantise_rows(weight)
        self._cached_input: tuple[Tensor, tuple[Tensor, Floats]] | None = None
        """The last inputs and their quantisation, which the weight gradient reuses."""

    def compute_output(self, values: Tensor, bias: Tensor | None = None) -> Tensor:
        integers, scales = quantise_rows(values)
        self._cached_input = values, (integers, scales)
        return _multiply_and_rescale(
            integers, _transpose_matrix(self._quantised_weight), scales, self._weight_scales, bias
        )

    def compute_input_gradient(self, grad_output: Tensor, bias: Tensor | None = None) -> Tensor:
        matrix = _to_float_array(grad_output)
        scales = _compute_row_scales(matrix, self._weight_scales)
        integers = _quantise_stochastically(matrix, np.reciprocal(scales), self._weight_scales)
        return _multiply_and_rescale(integers, self._quantised_weight, scales, None, bias)

    def compute_weight_gradient(self, grad_output: Tensor, values: Tensor) -> Tensor:
        inputs, frame_scales = (
            self._cached_input[1]
            if self._cached_input and self._cached_input[0] is values
            else quantise_rows(values)
        )
        matrix = _to_float_array(grad_output)
        scales = _compute_column_scales(matrix, frame_scales)
        integers = _quantise_stochastically(matrix, frame_scales, np.reciprocal(scales))
        return _multiply_and_rescale(_transpose_matrix(integers), inputs, scales, None, None)


def quantise_rows(matrix: Tensor) -> tuple[Tensor, Floats]:
    """Return `matrix` as int8, and the scale that dequantises each row."""
    integers = torch.empty(matrix.shape, dtype=torch.int8)
    return integers, _round_rows(_to_float_array(matrix), integers.numpy())


def _transpose_matrix(integers: Tensor) -> Tensor:
    """Return `integers.T`, but not with the strides for one column that `_int_mm` misreads."""
    return integers.view(1, -1) if integers.shape[1] == 1 else integers.T


def _to_float_array(values: Tensor) -> Floats:
    return values.detach().float().contiguous().numpy()


def _quantise_stochastically(matrix: Floats, row_scales: Floats, column_scales: Floats) -> Tensor:
    integers = torch.empty(matrix.shape, dtype=torch.int8)
    _round_stochastically(
        matrix, row_scales, column_scales, torch.rand(sum(matrix.shape)).numpy(), integers.numpy()
    )
    return integers


def _multiply_and_rescale(
    left: Tensor,
    right: Tensor,
    row_scales: Floats,
    column_scales: Floats | None,
    bias: Tensor | None,
) -> Tensor:
    if len(right) > _MAX_TERM_COUNT:
        raise SenoneError(
            f"8-bit products take at most {_MAX_TERM_COUNT:,} frames or units at once"
        )
    sums = torch._int_mm(left, right)
    _rescale_in_place(
        sums.numpy(), row_scales, column_scales, None if bias is None else _to_float_array(bias)
    )
    return sums.view(torch.float32)


# Each kernel is one pass, where torch would make several.
_compile_kernel = njit(cache=True, nogil=True, error_model="numpy")


@_compile_kernel
def _get_magnitude_bits(value: np.float32) -> np.int32:
    """Return the bits of abs(`value`), which compare without branches and order NaN last."""
    return np.float32(abs(value)).view(np.int32)


@_compile_kernel
def _compute_scale(magnitude_bits: np.int32, levels: np.float32) -> np.float32:
    return (
        np.int32(max(magnitude_bits, _get_magnitude_bits(_MIN_MAGNITUDE))).view(np.float32) / levels
    )


@_compile_kernel
def _round_rows(matrix: Floats, integers: Bytes) -> Floats:
    """Fill `integers` and return the row scales. One loop rounds a row and scans the next."""
    scales, max_bits = np.empty(len(matrix), np.float32), np.int32(0)
    for value in matrix[:1].ravel():
        max_bits = max(max_bits, _get_magnitude_bits(value))
    for row in range(len(matrix)):
        values, results = matrix[row], integers[row]
        next_row = matrix[min(row + 1, len(matrix) - 1)]
        scales[row], max_bits = _compute_scale(max_bits, _LEVELS), np.int32(0)
        factor = np.float32(1) / scales[row]
        for column in range(len(values)):
            max_bits = max(max_bits, _get_magnitude_bits(next_row[column]))
            results[column] = np.int32(np.rint(values[column] * factor))
    return scales


@_compile_kernel
def _compute_row_scales(matrix: Floats, column_scales: Floats) -> Floats:
    scales = np.empty(len(matrix), np.float32)
    for row in range(len(matrix)):
        values, max_bits = matrix[row], np.int32(0)
        for column in range(len(values)):
            max_bits = max(max_bits, _get_magnitude_bits(values[column] * column_scales[column]))
        scales[row] = _compute_scale(max_bits, _STOCHASTIC_LEVELS)
    return scales


@_compile_kernel
def _compute_column_scales(matrix: Floats, row_scales: Floats) -> Floats:
    max_bits, scales = np.zeros(matrix.shape[1], np.int32), np.empty(matrix.shape[1], np.float32)
    for row in range(len(matrix)):
        values, factor = matrix[row], row_scales[row]
        for column in range(len(values)):
            max_bits[column] = max(max_bits[column], _get_magnitude_bits(values[column] * factor))
    for column in range(len(scales)):
        scales[column] = _compute_scale(max_bits[column], _STOCHASTIC_LEVELS)
    return scales


@_compile_kernel
def _round_stochastically(
    matrix: Floats, row_scales: Floats, column_scales: Floats, draws: Floats, integers: Bytes
) -> None:
    """Write the stochastically rounded values to `integers`.

    One element of `draws` per row and per column gives pairwise independent thresholds.
    """
    for row in range(len(matrix)):
        values, results, factor = matrix[row], integers[row], row_scales[row]
        row_draw = draws[len(values) + row]
        for column in range(len(values)):
            draw = row_draw + draws[column]
            value = values[column] * column_scales[column] * factor
            results[column] = np.int32(np.floor(value + (draw - np.floor(draw))))


@_compile_kernel
def _rescale_in_place(
    sums: Ints, row_scales: Floats, column_scales: Floats | None, bias: Floats | None
) -> None:
    """Overwrite the int32 `sums` with the bits of their scaled float32 values."""
    for row in range(len(sums)):
        results, factor = sums[row], row_scales[row]
        for column in range(len(results)):
            value = np.float32(results[column]) * factor
            if column_scales is not None:
                value *= column_scales[column]
            if bias is not None:
                value += bias[column]
            results[column] = np.float32(value).view(np.int32)
