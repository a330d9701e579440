"""Shared parts of the layer-wise pre-training methods."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

from steps_py.kernels.device import DeviceContext
from steps_py.methods.config import AdamConfig, DbnConfig
from steps_py.models.network import Network
from steps_py.records.step import Step
from steps_py.train.config import BatchConfig
from steps_py.train.dataset import Dataset, FrameBatch
from steps_py.train.optimisers import AdamW, ParameterGroup
from steps_py.train.schedules import Linear
from steps_py.train.task import Batch, Task
from steps_py.train.trainer import Trainer


class PretrainingRun(NamedTuple):
    """The arguments of a pre-training method, which appends layers to `network`."""

    step: Step
    config: DbnConfig
    batching: BatchConfig
    compute: DeviceContext
    network: Network
    data: Dataset


@dataclass
class LayerwiseTask:
    """The data of a task whose inputs are the outputs of the frozen lower layers."""

    lower_layers: Network
    data: Dataset
    batching: BatchConfig
    frames: int
    compute: DeviceContext

    def iterate_batches(self, epoch: int) -> Iterator[Batch]:
        return self.iterate_inputs(epoch)

    def iterate_inputs(self, epoch: int) -> Iterator[FrameBatch]:
        batches = self.data.iterate_shuffled(self.batching, epoch, self.compute.device)
        return islice(batches, math.ceil(self.frames / self.batching.minibatch_size))

    def iterate_validation_batches(self) -> None:
        return None


def iterate_seeded_layers(count: int, batching: BatchConfig) -> Iterator[tuple[int, BatchConfig]]:
    """Yield each depth and its `batching`, after seeding torch so that resumption is exact."""
    for depth in range(1, count + 1):
        torch.manual_seed(batching.seed + depth)
        yield depth, replace(batching, seed=batching.seed + depth)


def train_with_adam(
    step: Step, name: str, config: AdamConfig, compute: DeviceContext, module: nn.Module, task: Task
) -> None:
    optimiser = AdamW(ParameterGroup(list(module.parameters()), config.step_size), beta2=0.999)
    optimiser.with_default_rate(config, "step_size")
    schedule = Linear(config.num_iters, decay_epochs=config.num_iters)
    Trainer(step, name, module, [optimiser], schedule, compute).fit_task(task)
