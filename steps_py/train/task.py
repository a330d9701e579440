"""The interface between the trainer and a criterion with its data, and the metrics it returns."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from steps_py.kernels.device import DeviceContext
from steps_py.train import distributed

Metrics = dict[str, Tensor | float]
"""Sums over the frames of a batch: `frames`, `loss`, and any others to log."""

CRITERION_SECONDS = "criterion seconds"
"""An optional metric, which is reported as a fraction of the epoch's duration."""


class Batch(Protocol):
    @property
    def size(self) -> int:
        """The number of frames."""

    def get_rank_shard(self) -> Self:
        """Return the part of the batch that this rank trains on."""


class Task(Protocol):
    """A criterion together with its data."""

    @property
    def frames(self) -> int:
        """The number of frames in an epoch."""

    def iterate_batches(self, epoch: int) -> Iterable[Batch]:
        """Yield the training batches, which depend only on `epoch` and not on torch's RNG."""

    def iterate_validation_batches(self) -> Iterable[Batch] | None:
        """Yield the validation batches, or return None if there is no validation data."""

    def compute_loss(self, batch: Any, is_training: bool, /) -> Metrics:
        """Return the metrics of `batch`. If `is_training`, also set the parameters' gradients."""


class MetricAccumulator:
    """Sums metrics on their device, since reading a GPU's result synchronises with it."""

    def __init__(self, initial_sums: dict[str, float] | None = None) -> None:
        self._sums: Metrics = defaultdict(float, initial_sums or {})

    def add_metrics(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            addend = value.double() if isinstance(value, Tensor) else value
            self._sums[name] = self._sums[name] + addend

    def compute_totals(self) -> dict[str, float]:
        """Return the sums over all ranks. Every rank must call this."""
        sums = {name: float(value) for name, value in self._sums.items()}
        return distributed.all_reduce_metrics(sums)


def average_over_frames(sums: dict[str, float]) -> dict[str, float]:
    excluded = ("frames", CRITERION_SECONDS)
    return {name: value / sums["frames"] for name, value in sums.items() if name not in excluded}


def evaluate_batches(
    task: Task, module: nn.Module, compute: DeviceContext, batches: Iterable[Batch]
) -> dict[str, float]:
    """Put `module` in evaluation mode, and return the metrics of `batches`, per frame.

    Each rank evaluates a subset of the batches.
    """
    module.eval()
    accumulator = MetricAccumulator()
    with torch.no_grad(), compute.enable_autocast():
        for batch in islice(batches, distributed.get_rank(), None, distributed.get_world_size()):
            accumulator.add_metrics(task.compute_loss(batch, False))
    return average_over_frames(accumulator.compute_totals())
