"""A factorised time-delay network (TDNN-F) with a convolutional front end.

The attribute names of parameters and submodules are stored in model files.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from steps_py.core.errors import SenoneError
from steps_py.kernels.device import copy_to_device
from steps_py.kernels.linear import apply_affine
from steps_py.models.backbones.base import Backbone, InputLayout
from steps_py.models.backbones.dropout import PooledDropout
from steps_py.models.backbones.operations import OperationGraph, Tap
from steps_py.models.backbones.sequences import get_frame_positions, pack_sequences, pad_sequences
from steps_py.models.config import LayersConfig
from steps_py.models.frames import ROW_MULTIPLE
from steps_py.models.manifest_schema import COUNT, SIZE, TaggedUnion, allow_null


class TdnnfBlock(nn.Module):
    """A residual block: an up-projection of three frames, a ReLU, and a down-projection."""

    stacked_parameters = ("widen",)
    """Muon treats a weight of shape (outputs, taps, inputs) as one matrix for each tap."""

    def __init__(self, bottleneck: int, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.widen = nn.Parameter(torch.empty(width, 3, bottleneck))
        self.bias = nn.Parameter(torch.empty(width))
        self.narrow = nn.Parameter(torch.empty(bottleneck, width))

    def forward(self, residual: Tensor, margins: Tensor | None, dropout: PooledDropout) -> Tensor:
        """Update `residual`, of shape (frames, bottleneck). For `margins`, see _compute_margins."""
        centre, dilation = _normalise_frames(residual), self.dilation
        padded = nn.functional.pad(centre, (0, 0, dilation, dilation))
        spliced = torch.stack([padded[: -2 * dilation], centre, padded[2 * dilation :]], 1)
        if margins is not None:
            spliced.mul_((margins >= dilation).to(spliced.dtype))
        hidden = apply_affine(spliced.flatten(1), self.widen.flatten(1), self.bias).relu_()
        return torch.addmm(residual, dropout(hidden), self.narrow.T)


class _PackedBackbone(Backbone):
    """A backbone that implements `forward_packed`, and derives `forward` from it."""

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        outputs, _ = self.forward_packed(pack_sequences(features, lengths), lengths.cpu())
        return pad_sequences(outputs, lengths), lengths

    def cast_weights(self, dtype: torch.dtype) -> None:
        self.to(dtype)


class Tdnn(_PackedBackbone):
    """Convolutions over time and frequency, each of which halves the bins, then TDNN-F blocks.

    Only the first `bins` columns are convolved. Each layer pads each sequence with zeros.
    """

    kind = "tdnn"
    option_schema: ClassVar = {
        "channels": [COUNT],
        "bottleneck": SIZE,
        "width": SIZE,
        "dilations": [COUNT],
        "bins": allow_null(COUNT),
    }

    def __init__(
        self,
        layout: InputLayout,
        channels: Sequence[int] = (),
        bottleneck: int = LayersConfig.tdnn_bottleneck,
        width: int = LayersConfig.tdnn_dim,
        dilations: Sequence[int] = (1, 1, 2, 2, 3),
        bins: int | None = None,
    ) -> None:
        sizes = {"channels": list(channels), "bottleneck": bottleneck, "width": width}
        super().__init__(layout, **sizes, dilations=list(dilations), bins=bins)
        self.out_features = bottleneck
        self.context = sum(dilations) + max(len(channels) - 1, 0)
        self.convolutions = nn.ModuleList()
        self.spectral_bins = bins = (bins or layout.feature_dim) if channels else 0
        if bins > layout.feature_dim:
            raise SenoneError(
                f"--tdnn-bins is {bins}, but the features have {layout.feature_dim} columns"
            )
        in_channels = layout.window_size
        unconvolved_dim = layout.in_features - in_channels * bins
        for out_channels in channels:
            # The first convolution's channels are the window's frames, which give it context.
            kernel = (3, 3) if self.convolutions else (1, 5)
            padding = (kernel[0] // 2, kernel[1] // 2)
            self.convolutions.append(nn.Conv2d(in_channels, out_channels, kernel, (1, 2), padding))
            in_channels, bins = out_channels, (bins + 1) // 2
        self.entry = nn.Linear(in_channels * bins + unconvolved_dim, bottleneck)
        self.blocks = nn.ModuleList(TdnnfBlock(bottleneck, width, step) for step in dilations)
        self.dropout = PooledDropout()
        for name, parameter in self.named_parameters():
            if parameter.dim() == 1:
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, 0, parameter[0].numel() ** -0.5)
                parameter.data *= 0.3 if "narrow" in name else 1.4

    @property
    def residual_blocks(self) -> list[TdnnfBlock]:
        return [block for block in self.blocks if isinstance(block, TdnnfBlock)]

    def forward_packed(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if padding := -len(features) % ROW_MULTIPLE:
            padded_lengths = torch.cat([lengths, torch.tensor([padding])])
            padded = nn.functional.pad(features, (0, 0, 0, padding))
            return self.forward_packed(padded, padded_lengths)[0][:-padding], lengths
        windows, ivectors = self.layout.split_features(features)
        parts = [windows[:, :, self.spectral_bins :].flatten(1), ivectors]
        if self.convolutions:
            parts.insert(0, self._convolve_spectra(windows[:, :, : self.spectral_bins], lengths))
        residual = self.entry(torch.cat([part.to(parts[0].dtype) for part in parts], 1))
        margins = (
            copy_to_device(_compute_margins(lengths), features.device) if len(lengths) > 1 else None
        )
        for block in self.blocks:
            residual = block(residual, margins, self.dropout)
        return _normalise_frames(residual), lengths

    def _convolve_spectra(self, spectra: Tensor, lengths: Tensor) -> Tensor:
        """Map (frames, window_size, bins) to (frames, output bins * channels)."""
        indices = gaps = None
        if len(lengths) > 1 and len(self.convolutions) > 1:
            # A row of zeros after each sequence is the padding of the 3x3 kernels.
            gap_count = len(lengths) + -len(lengths) % ROW_MULTIPLE
            indices = torch.arange(len(spectra)) + torch.repeat_interleave(lengths)
            indices = copy_to_device(indices, spectra.device)
            gaps = copy_to_device(lengths.cumsum(0) + torch.arange(len(lengths)), spectra.device)
            spaced = spectra.new_zeros(len(spectra) + gap_count, *spectra.shape[1:])
            spectra = spaced.index_copy_(0, indices, spectra)
        maps = spectra.transpose(0, 1)[None].contiguous(memory_format=torch.channels_last)
        for convolution in self.convolutions:
            maps = convolution(maps)
            if gaps is not None and convolution is not self.convolutions[-1]:
                with torch.no_grad():  # The ReLU's gradient is then 0 in the gaps.
                    maps.index_fill_(2, gaps, 0)
            maps = maps.relu_()
        outputs: Tensor = maps[0].permute(1, 2, 0).flatten(1)
        return outputs if indices is None else outputs.index_select(0, indices)

    def get_input_filters(self) -> Tensor:
        if self.convolutions:
            return next(self.convolutions.parameters())[:, :, 0]
        return self.layout.split_features(self.entry.weight)[0]

    def add_operations(self, graph: OperationGraph, stride: int) -> list[Tap]:
        def splice_tap(tap: Tap, dilation: int) -> list[Tap]:
            return [Tap(tap.source, step * dilation * stride) for step in (-1, 0, 1)]

        def add_layer_norm(tap: Tap) -> Tap:
            centring = torch.eye(self.out_features) - 1 / self.out_features
            return graph.add_operation("normalise", [graph.add_affine([tap], centring, None, None)])

        window_size, feature_dim, ivector_dim = self.layout
        columns = torch.arange(window_size * feature_dim).view(window_size, feature_dim)
        bins = self.spectral_bins
        convolved: list[Tap] = []
        for convolution in self.convolutions:
            assert isinstance(convolution, nn.Conv2d)
            assert convolution.bias is not None
            weight, bins = _convert_to_matrix(convolution, bins, not convolved), (bins + 1) // 2
            if not convolved:
                spectral_columns = columns[:, : self.spectral_bins].ravel()
                weight = _scatter_columns(weight, spectral_columns, columns.numel())
            inputs = splice_tap(convolved[0], 1) if convolved else graph.feature_taps
            convolved = [graph.add_affine(inputs, weight, convolution.bias.repeat(bins), "relu")]
        other_columns = columns[:, self.spectral_bins :].ravel()
        convolved_dim = self.entry.in_features - len(other_columns) - ivector_dim
        convolved_weight, other_weight, ivector_weight = self.entry.weight.split(
            [convolved_dim, len(other_columns), ivector_dim], 1
        )
        feature_weight = _scatter_columns(other_weight, other_columns, columns.numel())
        weight = torch.cat([feature_weight, convolved_weight, ivector_weight], 1)
        inputs = graph.feature_taps + convolved + graph.ivector_taps
        residual = graph.add_affine(inputs, weight, self.entry.bias, None)
        for block in self.residual_blocks:
            inputs = splice_tap(add_layer_norm(residual), block.dilation)
            hidden = graph.add_affine(inputs, block.widen, block.bias, "relu")
            update = graph.add_affine([hidden], block.narrow, None, None)
            residual = graph.add_operation("sum", [residual, update])
        return [add_layer_norm(residual)]


class TdnnEnsemble(_PackedBackbone):
    """Several TDNNs on the same input, with their outputs concatenated."""

    kind = "side_by_side"
    option_schema: ClassVar = {"members": [TaggedUnion({Tdnn.kind: Tdnn.option_schema})]}

    def __init__(self, layout: InputLayout, members: Sequence[dict[str, Any]] = ({}, {})) -> None:
        """Each of `members` is the description of a Tdnn."""
        options = [{name: member[name] for name in member.keys() - {"kind"}} for member in members]
        tdnns = [Tdnn(layout, **member_options) for member_options in options]
        super().__init__(layout, members=[tdnn.to_description() for tdnn in tdnns])
        self.members = nn.ModuleList(tdnns)
        self.out_features = sum(tdnn.out_features for tdnn in self.tdnns)
        self.context = max(tdnn.context or 0 for tdnn in self.tdnns)
        self.spectral_bins = self.tdnns[0].spectral_bins

    @property
    def tdnns(self) -> list[Tdnn]:
        return [member for member in self.members if isinstance(member, Tdnn)]

    def forward_packed(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        outputs = [tdnn.forward_packed(features, lengths)[0] for tdnn in self.tdnns]
        return torch.cat(outputs, 1), lengths

    def get_input_filters(self) -> Tensor:
        return self.tdnns[0].get_input_filters()

    def add_operations(self, graph: OperationGraph, stride: int) -> list[Tap]:
        return [tap for tdnn in self.tdnns for tap in tdnn.add_operations(graph, stride)]


def _normalise_frames(values: Tensor) -> Tensor:
    return nn.functional.layer_norm(values, values.shape[1:])


def _compute_margins(lengths: Tensor) -> Tensor:
    """Return the largest dilation at which each frame's three taps stay inside its sequence.

    The shape is (frames, 3, 1).
    """
    sequence_indices, times = get_frame_positions(lengths)
    unlimited = torch.full_like(times, torch.iinfo(times.dtype).max)
    return torch.stack([times, unlimited, lengths[sequence_indices] - 1 - times], 1)[:, :, None]


def _scatter_columns(weight: Tensor, columns: Tensor, column_count: int) -> Tensor:
    return weight.new_zeros(len(weight), column_count).index_copy(1, columns, weight)


@torch.no_grad()
def _convert_to_matrix(convolution: nn.Conv2d, bins: int, channels_first: bool) -> Tensor:
    """Return the matrix from the kernel's input frames to one output frame, by bin then channel."""
    _, channels, frames, _ = convolution.weight.shape
    impulses = torch.eye(size := channels * frames * bins)
    if channels_first:
        maps = impulses.view(size, channels, frames, bins)
    else:
        maps = impulses.view(size, frames, bins, channels).permute(0, 3, 1, 2)
    padding = (0, int(convolution.padding[1]))
    responses = nn.functional.conv2d(maps, convolution.weight, None, convolution.stride, padding)
    return responses[:, :, 0].transpose(1, 2).flatten(1).T
