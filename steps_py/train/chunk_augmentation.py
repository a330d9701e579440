"""Augmentation for networks with temporal context: one transform for all frames of a chunk."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from steps_py.core.errors import SenoneError
from steps_py.models.backbones.sequences import pack_sequences, pad_sequences
from steps_py.models.frames import Frames
from steps_py.models.network import Network
from steps_py.train.augmentation import Augmentation, apply_affine_maps
from steps_py.train.config import AugmentationConfig

_MAX_TIME_MASK_FRAMES = 6
_FREQUENCY_MASK_COUNT = 2
_HARMONIC_COUNT = 3


def make_augmentation(network: Network, augmentation: Augmentation, frames: Frames) -> Augmentation:
    """Return `augmentation` if `network` is framewise, and else its form for chunks of `frames`."""
    config = augmentation.config
    bins = network.backbone.spectral_bins if network.backbone and not network.is_framewise else 0
    if (config.frequency_warp or config.colouring or config.extra_dropout) and not bins:
        raise SenoneError(
            "--frequency-warp, --colouring and --extra-dropout need --tdnn-channels, or a "
            "backbone with temporal context and spectral_bins"
        )
    if not network.is_framewise:
        return ChunkAugmentation(config, frames.get_group_lengths(), bins)
    if config.mixing:
        raise SenoneError("--mixing needs a TDNN, or another backbone with temporal context")
    return augmentation


class ChunkAugmentation(Augmentation):
    """Applies to each chunk or utterance a random affine map, and SpecAugment's masks.

    `lengths` are those of the chunks, in output frames. The first `bins` columns are filterbanks.
    """

    def __init__(self, config: AugmentationConfig, lengths: Tensor, bins: int) -> None:
        super().__init__(config)
        self._lengths, self._bins = lengths, bins

    def perturb_tempo(self, offsets: Tensor, window_count: int) -> Tensor:
        """Return `offsets` unchanged, since SequenceSampler perturbs the tempo."""
        return offsets

    def augment_features(self, windows: Tensor) -> Tensor:
        # A backbone that subsamples has several input frames per output frame.
        lengths = self._lengths * (len(windows) // int(self._lengths.sum()))
        padded = pad_sequences(windows, lengths)
        augmented = self._augment_chunks(padded.flatten(0, 1), len(lengths))
        return pack_sequences(augmented.view(padded.shape), lengths)

    def _augment_chunks(self, windows: Tensor, chunk_count: int) -> Tensor:
        """Augment `windows` of shape (chunk_count * chunk length, window_size, feature_dim)."""
        config, bins, (frame_count, _, dim) = self.config, self._bins, windows.shape
        with windows.device:
            maps, rows = torch.zeros(chunk_count, dim + 1, dim), torch.arange(frame_count)
            if bins:
                maps[:, : bins + 1, :bins] = self._sample_spectral_maps(chunk_count)
            if dim > bins:
                extra_maps = self.sample_affine_maps(chunk_count, dim - bins, windows.device)
                extra_maps *= torch.rand(chunk_count, 1, dim - bins) >= config.feature_mask
                extra_maps *= torch.rand(chunk_count, 1, 1) >= config.extra_dropout * bool(bins)
                maps[:, 0, bins:], maps[:, bins + 1 :, bins:] = extra_maps[:, 0], extra_maps[:, 1:]
            mask_lengths = torch.randint(1, _MAX_TIME_MASK_FRAMES + 1, (frame_count,))
            start_probability = config.time_mask * 2 / (_MAX_TIME_MASK_FRAMES + 1)
            mask_lengths *= torch.rand(frame_count) < start_probability
            mix_weights = config.mixing * torch.rand(chunk_count, 1)
        if config.mixing:
            chunks = windows.view(chunk_count, -1)
            windows = chunks.lerp(chunks.roll(1, 0), mix_weights).view_as(windows)
        is_kept = (rows + mask_lengths).cummax(0).values <= rows
        return apply_affine_maps(windows, maps).mul_(is_kept[:, None, None])

    def _sample_spectral_maps(self, chunk_count: int) -> Tensor:
        """Return (chunk_count, 1 + bins, bins) maps that warp, filter and mask the filterbanks."""
        config, bin_count, bins = self.config, self._bins, torch.arange(self._bins)

        def sample_symmetric(*shape: int) -> Tensor:
            return 2 * torch.rand(chunk_count, *shape) - 1

        def sample_smooth_curves(sinusoid: Callable[[Tensor], Tensor]) -> Tensor:
            """Return random sums of the first harmonics of `sinusoid` over the bins."""
            harmonics = torch.arange(1, _HARMONIC_COUNT + 1)[:, None]
            curves = sinusoid(harmonics * bins * (math.pi / max(bin_count - 1, 1))) / harmonics**1.5
            return (sample_symmetric(_HARMONIC_COUNT, 1) * curves).sum(1, keepdim=True)

        shifts = config.frequency_warp * bin_count * sample_smooth_curves(torch.sin)
        source_bins = (bins + shifts).clamp_(0, bin_count - 1)
        contrast = 1 + config.colouring / 2 * sample_symmetric(1, 1)
        weights = (1 - (source_bins - bins[:, None]).abs_()).clamp_(min=0) * contrast
        offsets = config.colouring * (sample_smooth_curves(torch.cos) + sample_symmetric(1, 1))
        widths, positions = torch.rand(2, chunk_count, _FREQUENCY_MASK_COUNT, 1)
        widths *= 2 * config.feature_mask * bin_count / _FREQUENCY_MASK_COUNT
        starts = positions * (bin_count + widths) - widths
        is_masked = ((bins >= starts) & (bins < starts + widths)).any(1, keepdim=True)
        return torch.cat([offsets, weights], 1).masked_fill(is_masked, 0)
