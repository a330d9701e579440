"""A network as a list of elementary operations on frames, which each export format can write."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steps_py.kaldi.objects import Doubles

FEATURES, IVECTOR = -1, -2


class Tap(NamedTuple):
    """The output of operation `source`, or an input, at an `offset` in feature frames."""

    source: int
    offset: int = 0


class Operation(NamedTuple):
    """`affine` concatenates its taps, and `sum` adds them. The other kinds have one tap.

    `normalise` divides by the root mean square.
    """

    kind: str
    taps: Sequence[Tap]
    out_features: int
    matrix: Doubles | None = None
    """The weights, with the bias as the last column."""


class OperationGraph:
    """Collects operations, and folds the input normalisation into those that read features."""

    def __init__(self, offsets: Tensor, shift: Tensor, scale: Tensor, has_ivector: bool) -> None:
        self.feature_taps = [Tap(FEATURES, offset) for offset in offsets.tolist()]
        self.ivector_taps = [Tap(IVECTOR)] * has_ivector
        self.operations: list[Operation] = []
        self._shift, self._scale = shift.numpy().ravel(), scale.numpy().ravel()

    def add_operation(self, kind: str, taps: Sequence[Tap], matrix: Doubles | None = None) -> Tap:
        size = self.operations[taps[0].source].out_features if matrix is None else len(matrix)
        self.operations.append(Operation(kind, taps, size, matrix))
        return Tap(len(self.operations) - 1)

    def add_affine(
        self, taps: Sequence[Tap], weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tap:
        """Add an affine map and its `activation`. Any feature `taps` must be the first ones."""
        last_column = torch.zeros(len(weight)) if bias is None else bias
        matrix = torch.column_stack([weight.flatten(1), last_column]).detach().double().numpy()
        if taps[0].source == FEATURES:
            matrix[:, : len(self._scale)] *= self._scale
            matrix[:, -1] += matrix[:, : len(self._scale)] @ self._shift
        result = self.add_operation("affine", taps, matrix)
        return self.add_operation(activation, [result]) if activation else result
