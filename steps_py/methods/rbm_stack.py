"""Greedy pre-training of a deep belief network, one RBM on the outputs of those below."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from steps_py.core.errors import SenoneError
from steps_py.kernels.device import DeviceContext
from steps_py.methods.config import DbnConfig
from steps_py.methods.layerwise import LayerwiseTask, PretrainingRun, iterate_seeded_layers
from steps_py.methods.rbm import Rbm
from steps_py.models.network import Network
from steps_py.records.step import Step
from steps_py.train import distributed
from steps_py.train.config import BatchConfig
from steps_py.train.dataset import Dataset, FrameBatch
from steps_py.train.optimisers import ParameterGroup, Sgd
from steps_py.train.schedules import Schedule
from steps_py.train.task import Metrics
from steps_py.train.trainer import Trainer

_MOMENTUM = 0.9
_BLOCK_FRAMES = 1600
_TOP_RBM_CONFIG = DbnConfig(rbm_lrate=0.1, rbm_lrate_low=0.005, param_stddev=0.03)
_MAX_RECONSTRUCTION_RATIO = 2.0
"""A Gaussian RBM has diverged if its reconstruction's norm is this many times its data's."""


@dataclass
class RbmSchedule(Schedule):
    """nnet1's rate: from 0.5 to 0.1 of the nominal one over the first 20 million frames."""

    epoch_frames: int = 0

    def get_lr_scale(self, epochs_done: float) -> float:
        steps = min(epochs_done * self.epoch_frames // 500_000, 40)
        return self.scale * (0.5 - 0.01 * steps)


class VisibleBatch(NamedTuple):
    values: Tensor

    @property
    def size(self) -> int:
        return len(self.values)

    def get_rank_shard(self) -> "VisibleBatch":
        return VisibleBatch(self.values[distributed.get_shard_slice(self.size)])


@dataclass
class ContrastiveDivergenceTask(LayerwiseTask):
    rbm: Rbm
    optimiser: Sgd
    schedule: Schedule
    label_column: int

    def iterate_batches(self, epoch: int) -> Iterator[VisibleBatch]:
        """Yield the lower layers' outputs, computed for several batches at once for speed."""
        size = self.batching.minibatch_size
        for _, buffer_batches in groupby(
            self.iterate_inputs(epoch), lambda batch: id(batch.frames.features)
        ):
            while block := list(islice(buffer_batches, max(_BLOCK_FRAMES // size, 1))):
                yield from map(VisibleBatch, self._compute_visible_values(block).split(size))

    def _compute_visible_values(self, block: list[FrameBatch]) -> Tensor:
        spans = torch.cat([batch.frames.spans for batch in block])
        with self.compute.enable_autocast():
            visible = self.lower_layers(dataclasses.replace(block[0].frames, spans=spans))
        if self.rbm.label_count:
            labels = torch.cat([batch.labels[:, self.label_column] for batch in block])
            visible = torch.cat([visible, one_hot(labels, self.rbm.label_count)], 1)
        values: Tensor = visible.to(torch.float32 if self.compute.int8 else self.compute.dtype)
        return values

    @torch.no_grad()
    def compute_loss(self, batch: VisibleBatch, is_training: bool) -> Metrics:
        visible = batch.values
        reconstruction, gradients = self.rbm.run_contrastive_divergence(visible, self.compute.int8)
        if is_training and not (
            self.rbm.is_gaussian and self._shrink_diverged_rbm(visible, reconstruction)
        ):
            distributed.set_gradients(self.rbm.trainable_parameters, gradients)
        error = _compute_squared_norm(reconstruction.sub_(visible)) / visible.shape[1]
        return {"frames": len(visible), "loss": error}

    def _shrink_diverged_rbm(self, visible: Tensor, reconstruction: Tensor) -> bool:
        """Return whether the reconstruction has diverged, and then shrink the RBM as nnet1 does."""
        data_norm = float(_compute_squared_norm(visible)) + 1e-6 * visible.numel()
        squared_norms = distributed.all_reduce_metrics(
            {"data": data_norm, "reconstruction": float(_compute_squared_norm(reconstruction))}
        )
        ratio = math.sqrt(squared_norms["reconstruction"] / squared_norms["data"])
        if ratio > _MAX_RECONSTRUCTION_RATIO:
            for parameter in self.rbm.parameters():
                parameter.div_(ratio)
            self.optimiser.state.clear()
            self.schedule.scale *= 0.9
        return ratio > _MAX_RECONSTRUCTION_RATIO


def _compute_squared_norm(values: Tensor) -> Tensor:
    flat = values.float().ravel()
    return flat.dot(flat)


def stack_rbms(run: PretrainingRun) -> None:
    """Train `config.nn_depth` RBMs in turn, and append their layers to `network`."""
    step, config, batching, compute, network, data = run
    if network.is_plain:
        weights = [
            network.out_features * config.hid_dim,
            *[config.hid_dim**2] * (config.nn_depth - 1),
        ]
        frames = config.limit_epoch_frames(data.frames)
        # A stack does about twice the products of backpropagation.
        compute = compute.choose_training_precision(weights, 2 * frames, batching.minibatch_size)
    for depth, layer_batching in iterate_seeded_layers(config.nn_depth, batching):
        gaussian = depth == 1 and config.input_vis_type == "gauss"
        deviation = config.param_stddev_first if depth == 1 else config.param_stddev
        rbm = Rbm(network.out_features, config.hid_dim, gaussian, deviation)
        epochs = config.rbm_iter * (2 if gaussian else 1)
        _add_rbm(step, f"rbm{depth}", config, layer_batching, compute, network, data, rbm, epochs)


def add_top_rbm(
    step: Step,
    compute: DeviceContext,
    network: Network,
    data: Dataset,
    hidden: int,
    labels: int,
    label_column: int,
    epochs: int,
) -> None:
    """Append a hidden and an output layer, from an RBM over `network`'s outputs and the labels."""
    binary = bool(network.layers) and network.layers[-1].activation == "sigmoid"
    rbm = Rbm(network.out_features, hidden, not binary, _TOP_RBM_CONFIG.param_stddev, labels)
    batching = BatchConfig()
    _add_rbm(
        step,
        "top_rbm",
        _TOP_RBM_CONFIG,
        batching,
        compute,
        network,
        data,
        rbm,
        epochs,
        label_column,
    )


def _add_rbm(
    step: Step,
    name: str,
    config: DbnConfig,
    batching: BatchConfig,
    compute: DeviceContext,
    network: Network,
    data: Dataset,
    rbm: Rbm,
    epochs: int,
    label_column: int = 0,
) -> None:
    frames = config.limit_epoch_frames(data.frames)
    lower_layers = network.make_frozen_copy(compute)
    rbm.to(compute.device)
    if not rbm.is_gaussian:
        _initialise_visible_bias(rbm, lower_layers, data, batching, compute)
    size = min(batching.minibatch_size, data.frames)
    if size < distributed.get_world_size():
        raise SenoneError(
            f"a minibatch of {size} frames is too small for {distributed.get_world_size()} ranks"
        )
    rate = (config.rbm_lrate_low if rbm.is_gaussian else config.rbm_lrate) / size
    weights = ParameterGroup([rbm.layer.weight], rate, config.rbm_l2penalty * size)
    optimiser = Sgd(
        weights, ParameterGroup([rbm.layer.bias, rbm.visible_bias], rate), momentum=_MOMENTUM
    )
    optimiser.with_default_rate(config, "rbm_lrate_low" if rbm.is_gaussian else "rbm_lrate")
    schedule = RbmSchedule(epochs, epoch_frames=frames)
    task = ContrastiveDivergenceTask(
        lower_layers, data, batching, frames, compute, rbm, optimiser, schedule, label_column
    )
    Trainer(step, name, rbm, [optimiser], schedule, compute).fit_task(task)
    network.stack.extend(rbm.to_layers())


@torch.no_grad()
def _initialise_visible_bias(
    rbm: Rbm, lower_layers: Network, data: Dataset, batching: BatchConfig, compute: DeviceContext
) -> None:
    """Set each visible bias of `rbm` to the logit of its unit's mean in `data`."""
    sample = dataclasses.replace(batching, minibatch_size=8192)
    with compute.enable_autocast():
        visible = lower_layers(next(data.iterate_shuffled(sample, 0, compute.device)).frames)
    rbm.visible_bias[: rbm.visible_dim].copy_(visible.mean(0, dtype=torch.float32).logit(1e-4))
