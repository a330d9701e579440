"""Convolution and max-pooling along frequency, over a window of frames."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from steps_py.core.errors import SenoneError
from steps_py.models.backbones.base import Backbone, InputLayout
from steps_py.models.backbones.dropout import PooledDropout
from steps_py.models.backbones.operations import OperationGraph, Tap
from steps_py.models.config import LayersConfig
from steps_py.models.manifest_schema import BOOLEAN, SIZE


class Cnn(Backbone):
    """Each band pools `pool` adjacent filter positions, and bands start `shift` bins apart.

    Unless `shared`, each band has its own filters. A feature vector is `bins` filterbanks,
    optionally followed by their deltas.
    """

    kind = "cnn"
    option_schema: ClassVar = {
        **dict.fromkeys(("bins", "filters", "size", "pool", "shift"), SIZE),
        "shared": BOOLEAN,
    }
    context = 0
    stacked_parameters = ("weight",)
    """Muon treats a weight of shape (outputs, bands, inputs) as one matrix for each band."""

    def __init__(
        self,
        layout: InputLayout,
        bins: int = LayersConfig.cnn_bins,
        filters: int = 96,
        size: int = LayersConfig.cnn_size,
        pool: int = LayersConfig.cnn_pool,
        shift: int = LayersConfig.cnn_shift,
        shared: bool = False,
    ) -> None:
        super().__init__(
            layout, bins=bins, filters=filters, size=size, pool=pool, shift=shift, shared=shared
        )
        if layout.feature_dim % bins or bins < size + pool - 1:
            raise SenoneError(
                f"the CNN needs filterbanks, optionally with deltas, of --cnn-bins ({bins}) and at "
                f"least {size + pool - 1} bins, but the features have {layout.feature_dim} columns"
            )
        self.bins, self.size, self.pool, self.shift = bins, size, pool, shift
        band_count = (bins - size - pool + 1) // shift + 1
        patch_size = layout.window_size * layout.feature_dim // bins * size
        self.out_features = band_count * filters + layout.ivector_dim
        bank_count = 1 if shared else band_count
        deviation = (2 / patch_size) ** 0.5
        self.weight = nn.Parameter(torch.randn(filters, bank_count, patch_size) * deviation)
        self.bias = nn.Parameter(torch.zeros(bank_count * filters))
        self.dropout = PooledDropout()

    def compute_responses(self, windows: Tensor) -> Tensor:
        """Return the filters' outputs before pooling: (frames, pool, bands * filters)."""
        frame_count, filter_count, bank_count = len(windows), *self.weight.shape[:2]
        channels = windows.reshape(frame_count, -1, self.bins).transpose(1, 2)
        patches = channels.unfold(1, self.size, 1).flatten(2)
        if bank_count == 1:
            responses = nn.functional.linear(patches, self.weight[:, 0], self.bias)
            return responses.unfold(1, self.pool, self.shift).permute(0, 3, 1, 2).flatten(2)
        bands = patches.unfold(1, self.pool, self.shift).permute(1, 0, 3, 2).flatten(1, 2)
        bias = self.bias.view(bank_count, 1, filter_count)
        responses = torch.baddbmm(bias, bands, self.weight.permute(1, 2, 0))
        responses = responses.view(bank_count, frame_count, self.pool, filter_count)
        return responses.permute(1, 2, 0, 3).flatten(2)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        windows, ivectors = self.layout.split_features(features.flatten(0, 1))
        if torch.is_autocast_enabled(windows.device.type):
            windows = windows.bfloat16()
        pooled = self.compute_responses(windows).max(1).values.relu()
        outputs = torch.cat([self.dropout(pooled), ivectors.to(pooled.dtype)], 1)
        return outputs.unflatten(0, features.shape[:2]), lengths

    def cast_weights(self, dtype: torch.dtype) -> None:
        self.to(dtype)

    def get_input_filters(self) -> Tensor:
        """Return shape (units, frames, bins), where deltas count as frames."""
        return self.weight.flatten(0, 1).view(len(self.bias), -1, self.size)

    def add_operations(self, graph: OperationGraph, stride: int) -> list[Tap]:
        """Pool by max(a, b) = a + relu(b - a). The initial a = 0 is the CNN's ReLU."""
        input_dim, taps = self.layout.window_size * self.layout.feature_dim, graph.feature_taps
        impulses = torch.cat([torch.eye(input_dim), torch.zeros(1, input_dim)])
        maximum = None
        for responses in self.compute_responses(impulses).unbind(1):
            weight, bias = (responses[:-1] - responses[-1]).T, responses[-1]
            if maximum is None:
                maximum = graph.add_affine(taps, weight, bias, "relu")
            else:
                difference = torch.cat([weight, -torch.eye(len(bias))], 1)
                excess = graph.add_affine([*taps, maximum], difference, bias, "relu")
                maximum = graph.add_operation("sum", [maximum, excess])
        assert maximum is not None
        return [maximum, *graph.ivector_taps]
