"""The interface of a backbone: the layers between the input transform and the output layers."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from steps_py.core.errors import SenoneError
from steps_py.kernels.device import copy_to_device
from steps_py.models.backbones.operations import OperationGraph, Tap
from steps_py.models.backbones.sequences import pack_sequences, pad_sequences


class InputLayout(NamedTuple):
    """A backbone's input frame: `window_size` spliced feature vectors, then the i-vector."""

    window_size: int
    feature_dim: int
    ivector_dim: int = 0

    @property
    def in_features(self) -> int:
        return self.window_size * self.feature_dim + self.ivector_dim

    def split_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Split (frames, in_features) into (frames, window_size, feature_dim) and the i-vectors."""
        windows, ivectors = features.tensor_split([self.window_size * self.feature_dim], 1)
        return windows.unflatten(1, (self.window_size, self.feature_dim)), ivectors


class Backbone(nn.Module):
    """A subclass sets `kind` and `out_features`, and implements `forward`. The rest is optional."""

    kind: ClassVar[str]
    """The name in model.json, and for --backbone."""
    option_schema: ClassVar[dict[str, Any]] = {}
    """The schema of the constructor's `options`, against which model.json is validated."""
    out_features: int
    subsampling: int = 1
    """Input frames per output frame."""
    context: int | None = None
    """Input frames on each side that an output depends on, or None for the whole utterance."""
    spectral_bins: int = 0
    """How many of a feature vector's first columns are filterbanks, for augmentation."""
    frozen_parameters: Sequence[Tensor] = ()
    """Parameters that no phase of training changes."""
    source_code: bytes | None = None
    """The Python file that defines the backbone, if it is not part of senone."""

    def __init__(self, layout: InputLayout, **options: Any) -> None:
        """`options` are the subclass's other constructor arguments, as JSON values."""
        super().__init__()
        self.layout, self._options = layout, options

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map (batch, time, in_features) to (batch, time / subsampling, out_features).

        `lengths` has shape (batch,), and is on the same device. Also return the output lengths.
        Frames past a sequence's length must not affect its outputs.
        """
        raise NotImplementedError

    def forward_packed(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Apply `forward` to concatenated sequences of shape (sum of `lengths`, in_features).

        Both length tensors are on the CPU. Override this to avoid computing on padding.
        """
        padded = pad_sequences(features, lengths)
        outputs, output_lengths = self(padded, copy_to_device(lengths, features.device))
        output_lengths = output_lengths.cpu()
        return pack_sequences(outputs, output_lengths), output_lengths

    def to_description(self) -> dict[str, Any]:
        return {"kind": self.kind, **self._options}

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Convert the weights for inference under autocast. By default they stay in fp32."""

    def get_input_filters(self) -> Tensor:
        """Return the first layer's weights, with shape (units, frames, dimensions)."""
        raise SenoneError(f"a backbone of kind '{self.kind}' does not expose its input filters")

    def add_operations(self, graph: OperationGraph, stride: int) -> list[Tap]:
        """Add the backbone to `graph` for export, and return the taps of its outputs.

        `stride` is the number of feature frames per output frame.
        """
        raise SenoneError(f"a backbone of kind '{self.kind}' cannot be exported to nnet3 or ONNX")
