"""An acoustic network: the input transform, an optional backbone, and affine layers."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from steps_py.core.errors import SenoneError
from steps_py.kernels.device import DeviceContext
from steps_py.kernels.linear import apply_affine, make_linear_kernel
from steps_py.models.backbones.base import Backbone, InputLayout
from steps_py.models.backbones.dropout import PooledDropout
from steps_py.models.backbones.sequences import get_frame_positions
from steps_py.models.frames import Frames

ACTIVATIONS = {"sigmoid": torch.sigmoid_, "tanh": torch.tanh_, "relu": torch.relu_}
_LAYER_ATTRIBUTES = {
    "inputs": "in_features",
    "outputs": "out_features",
    "activation": "activation",
    "weight_rate": "learn_rate_coef",
    "bias_rate": "bias_learn_rate_coef",
}
"""Maps each key of a layer in model.json to its attribute."""


class InputAugmentation(Protocol):
    """The interface of feature augmentation during training."""

    def perturb_tempo(self, offsets: Tensor, window_count: int) -> Tensor:
        """Return the splice offsets to use, with shape (offsets,) or (window_count, offsets)."""

    def augment_features(self, windows: Tensor) -> Tensor:
        """Augment normalised `windows` of shape (frames, window_size, feature_dim)."""


class Layer(nn.Module):
    """An affine map and an optional activation. The coefficients scale SGD's learning rate."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: str | None,
        learn_rate_coef: float = 1,
        bias_learn_rate_coef: float = 1,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.learn_rate_coef, self.bias_learn_rate_coef = learn_rate_coef, bias_learn_rate_coef
        self.weight = nn.Parameter(torch.zeros(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features))
        self._quantised_affine: Callable[[Tensor], Tensor] | None = None

    def to_description(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _LAYER_ATTRIBUTES.items()}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        return cls(**{_LAYER_ATTRIBUTES[key]: value for key, value in description.items()})

    def forward(self, values: Tensor) -> Tensor:
        if self._quantised_affine:
            values = self._quantised_affine(values)
        else:
            values = apply_affine(values, self.weight, self.bias)
        return ACTIVATIONS[self.activation](values) if self.activation else values

    def quantise_weights(self) -> None:
        """Use an int8 copy of the current weights in all later forward passes."""
        kernel = make_linear_kernel(self.weight, int8=True)
        self._quantised_affine = partial(kernel.compute_output, bias=self.bias.detach())

    @torch.no_grad()
    def initialise_weights(self, first: bool) -> Self:
        """Use nnet1's initialisation for sigmoids, scaled down if `first`, and otherwise He's."""
        if self.activation == "sigmoid":
            deviation = 3.5 * math.sqrt(2 / (self.in_features + self.out_features))
            self.weight.normal_(0, deviation / math.sqrt(12) if first else deviation)
            self.bias.uniform_(-4, 0)
        else:
            gain = 2 if self.activation == "relu" else 1
            self.weight.normal_(0, math.sqrt(gain / self.in_features))
        return self


class Network(nn.Module):
    """Maps frames to logits: splicing, normalisation, the backbone if any, and the layers.

    The attributes `body` (the backbone) and `stack` (the layers) name tensors in model files.
    """

    offsets: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(
        self,
        feature_dim: int,
        offsets: Sequence[int],
        layers: Iterable[Layer] = (),
        ivector_dim: int = 0,
    ) -> None:
        """A frame's last `ivector_dim` columns are neither spliced nor normalised."""
        super().__init__()
        self.feature_dim, self.ivector_dim = feature_dim, ivector_dim
        self.register_buffer("offsets", torch.tensor(list(offsets)), persistent=False)
        self.register_buffer("shift", torch.zeros(len(offsets), feature_dim))
        self.register_buffer("scale", torch.ones(len(offsets), feature_dim))
        self.body: Backbone | None = None
        self.stack = nn.ModuleList(layers)
        self.dropout = PooledDropout()

    @property
    def backbone(self) -> Backbone | None:
        return self.body

    def set_backbone(self, backbone: Backbone) -> None:
        self.body = backbone

    @property
    def input_layout(self) -> InputLayout:
        return InputLayout(len(self.offsets), *self.input_dims)

    @property
    def context(self) -> int | None:
        """The backbone's `context`: None if an output depends on the whole utterance."""
        return self.backbone.context if self.backbone else 0

    @property
    def subsampling(self) -> int:
        return self.backbone.subsampling if self.backbone else 1

    @property
    def is_framewise(self) -> bool:
        """Whether each output depends on only its own window, so that frames can be shuffled."""
        return self.context == 0 and self.subsampling == 1

    @property
    def is_plain(self) -> bool:
        """Whether there are only layers, and all their inputs are normalised."""
        return not (self.backbone or self.ivector_dim)

    @property
    def has_user_code(self) -> bool:
        return self.backbone is not None and self.backbone.source_code is not None

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.stack if isinstance(layer, Layer)]

    @property
    def input_dims(self) -> tuple[int, int]:
        return self.feature_dim, self.ivector_dim

    @property
    def out_features(self) -> int:
        last_module = self.layers[-1] if self.stack else self.backbone
        return last_module.out_features if last_module else self.input_layout.in_features

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def to_description(self) -> dict[str, Any]:
        layers = [layer.to_description() for layer in self.layers]
        dims = {"feature_dim": self.feature_dim, "vector_dim": self.ivector_dim}
        backbone = {"body": self.backbone.to_description()} if self.backbone else {}
        return {**dims, "offsets": self.offsets.tolist(), **backbone, "layers": layers}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        """Return the network of `description`, without its backbone."""
        layers = map(Layer.from_description, description["layers"])
        feature_dim, offsets = description["feature_dim"], description["offsets"]
        return cls(feature_dim, offsets, layers, description.get("vector_dim", 0))

    def get_input_filters(self) -> Tensor:
        """Return the first layer's weights, with shape (units, frames, dimensions)."""
        if self.backbone:
            return self.backbone.get_input_filters()
        return self.input_layout.split_features(self.layers[0].weight)[0]

    def check_frame_subsampling(self, stride: int) -> None:
        """Raise SenoneError unless the backbone can give one output per `stride` feature frames."""
        if stride > 1 and stride % self.subsampling:
            raise SenoneError(
                f"--frame-subsampling must be 1 or a multiple of the backbone's subsampling, "
                f"{self.subsampling}; got {stride}"
            )

    def set_dropout(self, probability: float) -> None:
        """Set the dropout `probability` of the hidden layers and the backbone in training mode."""
        for module in self.modules():
            if isinstance(module, PooledDropout):
                module.set_probability(probability)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on all parameters but the backbone's `frozen_parameters`."""
        super().requires_grad_(requires_grad)
        for parameter in self.backbone.frozen_parameters if self.backbone else ():
            parameter.requires_grad_(False)
        return self

    def quantise_weights(self) -> None:
        for layer in self.layers:
            layer.quantise_weights()

    def make_frozen_copy(self, compute: DeviceContext) -> Self:
        """Move this network to `compute.device`, and return a copy that has no gradients."""
        frozen = copy.deepcopy(self.to(compute.device)).requires_grad_(False)
        if compute.int8:
            frozen.quantise_weights()
        frozen.stack.to(compute.dtype)
        return frozen

    def forward(self, frames: Frames, augmentation: InputAugmentation | None = None) -> Tensor:
        """Return the logits, with shape (len(frames), out_features)."""
        return self.compute_hidden(frames, augmentation, len(self.stack))

    def compute_hidden(
        self, frames: Frames, augmentation: InputAugmentation | None = None, depth: int = -1
    ) -> Tensor:
        """Return the input of the layer at index `depth`, with one row for each of `frames`."""
        if self.backbone is None:
            values = self._transform_input(frames, augmentation)
        elif self.is_framewise:
            features = self._transform_input(frames, augmentation)[:, None]
            lengths = torch.ones(len(features), dtype=torch.long, device=features.device)
            values = self.backbone(features, lengths)[0][:, 0]
        else:
            values = self._apply_to_sequences(self.backbone, frames, augmentation)
        for layer in self.layers[:depth]:
            values = layer(values)
            if layer.activation:
                values = self.dropout(values)
        return values

    def _transform_input(self, frames: Frames, augmentation: InputAugmentation | None) -> Tensor:
        """Splice, normalise and augment `frames`. Return shape (len(frames), in_features)."""
        offsets = self.offsets
        if augmentation:
            offsets = augmentation.perturb_tempo(offsets, len(frames))
        windows = frames.splice_windows(offsets, self.feature_dim).add_(self.shift).mul_(self.scale)
        values = (augmentation.augment_features(windows) if augmentation else windows).flatten(1)
        if self.ivector_dim:
            return torch.cat([values, frames.get_centre_frames()[:, self.feature_dim :]], 1)
        return values

    def _apply_to_sequences(
        self, backbone: Backbone, frames: Frames, augmentation: InputAugmentation | None
    ) -> Tensor:
        """Apply `backbone` to each sequence of `frames`, and return one row for each frame.

        If `backbone` subsamples, it gets that many inputs per frame; but if `frames.stride` is 1,
        its outputs are repeated. The rows of padding frames are zero.
        """
        lengths = frames.get_sequence_lengths()
        padding = len(frames) - int(lengths.sum())
        frames = frames.select_sequences(slice(0, len(frames) - padding)) if padding else frames
        repeat_count = backbone.subsampling if frames.stride == 1 else 1
        if (factor := backbone.subsampling // repeat_count) > 1:
            frames = frames.upsample_frames(factor)
        features = self._transform_input(frames, augmentation)
        outputs, output_lengths = backbone.forward_packed(features, factor * lengths)
        if repeat_count > 1 or not torch.equal(output_lengths, lengths):
            sequence_indices, times = get_frame_positions(lengths)
            times = torch.minimum(times // repeat_count, output_lengths[sequence_indices] - 1)
            starts = output_lengths.cumsum(0) - output_lengths
            outputs = outputs.index_select(0, (starts[sequence_indices] + times).to(outputs.device))
        return nn.functional.pad(outputs, (0, 0, 0, padding)) if padding else outputs
