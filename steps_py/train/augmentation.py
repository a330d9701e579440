"""Feature augmentation for shuffled frames, sampled for each batch on its device."""

import math

import torch
from torch import Tensor

from steps_py.train.config import AugmentationConfig

_SPEAKERS_PER_BATCH = 8


class Augmentation:
    def __init__(self, config: AugmentationConfig | None = None) -> None:
        self.config = config or AugmentationConfig()

    def perturb_tempo(self, offsets: Tensor, window_count: int) -> Tensor:
        """Scale the splice `offsets` by one random tempo factor per window, and round to integers.

        Factors are uniform in [1 - config.stretch, 1 + config.stretch]. Return shape
        (window_count, len(offsets)), or `offsets` unchanged if `config.stretch` is 0.
        """
        if not (tempo_perturbation := self.config.stretch):
            return offsets
        factors = torch.empty(window_count, 1, device=offsets.device)
        factors.uniform_(1 - tempo_perturbation, 1 + tempo_perturbation)
        return (offsets * factors).round_().long()

    def augment_features(self, windows: Tensor) -> Tensor:
        """Perturb and mask normalised `windows` of shape (frames, window_size, feature_dim)."""
        config, device = self.config, windows.device
        frame_count, window_size, feature_dim = windows.shape
        if config.warp:
            map_count = math.gcd(frame_count, _SPEAKERS_PER_BATCH)
            maps = self.sample_affine_maps(map_count, feature_dim, device)
            windows = apply_affine_maps(windows, maps)
        masks = (config.time_mask, (window_size, 1)), (config.feature_mask, (1, feature_dim))
        for probability, shape in masks:
            if probability:
                is_kept = torch.rand(frame_count, *shape, device=device) >= probability
                windows.mul_(is_kept.to(windows.dtype).div_(1 - probability))
        return windows

    def sample_affine_maps(self, count: int, dim: int, device: torch.device) -> Tensor:
        """Return maps near the identity, of shape (count, 1 + dim, dim). Row 0 is the offset."""
        maps = torch.randn(count, dim + 1, dim, device=device)
        maps.mul_(self.config.warp / math.sqrt(dim))[:, 1:] += torch.eye(dim, device=device)
        return maps


def apply_affine_maps(windows: Tensor, maps: Tensor) -> Tensor:
    """Split `windows` into len(maps) equal groups, and apply one of `maps` to each."""
    groups = windows.view(len(maps), -1, windows.shape[2])
    return torch.baddbmm(maps[:, :1], groups, maps[:, 1:]).view(windows.shape)
