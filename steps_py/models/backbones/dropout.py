"""Dropout whose masks are slices of precomputed random numbers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_POOL_SLACK = 2**20


class RandomPool:
    """Returns random slices of one long vector: on a CPU, sampling costs as much as a layer."""

    def __init__(self, from_uniform: Callable[[Tensor], Tensor] = lambda samples: samples) -> None:
        self._from_uniform = from_uniform
        self._pools: dict[torch.dtype, Tensor] = {}

    def sample_like(self, values: Tensor) -> Tensor:
        """Return random numbers with the shape, dtype and device of `values`."""
        size = values.numel()
        if len(self._pools.get(values.dtype, ())) < size + _POOL_SLACK:
            # A fixed seed gives the same prefix at any length, so a resumed run is identical.
            samples = torch.rand(2 * size + _POOL_SLACK, generator=torch.Generator().manual_seed(0))
            self._pools[values.dtype] = self._from_uniform(samples).to(values)
        start = 8 * int(torch.randint(_POOL_SLACK // 8, ()))
        return self._pools[values.dtype][start : start + size].view(values.shape)


class PooledDropout(nn.Module):
    """Dropout in training mode. `Network.set_dropout` gives it the probability --dropout."""

    def __init__(self) -> None:
        super().__init__()
        self._masks: RandomPool | None = None

    def set_probability(self, probability: float) -> None:
        masks = RandomPool(lambda samples: (samples >= probability) / (1 - probability))
        self._masks = masks if probability else None

    def forward(self, values: Tensor) -> Tensor:
        return values * self._masks.sample_like(values) if self.training and self._masks else values
