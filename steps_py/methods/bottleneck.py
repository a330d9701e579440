"""AE-BN: an autoencoder that compresses a trained network's logits into a narrow layer."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from steps_py.core.errors import SenoneError
from steps_py.data.datadir import DataDir
from steps_py.data.front_end import inherit_front_end
from steps_py.kernels.device import DeviceContext
from steps_py.kernels.linear import backpropagate_gradients
from steps_py.methods.config import BottleneckConfig
from steps_py.methods.layerwise import LayerwiseTask, train_with_adam
from steps_py.models.inputs import IvectorTable
from steps_py.models.model import load_acoustic_model, save_model
from steps_py.models.network import Layer, Network
from steps_py.records.step import Step
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.config import BatchConfig
from steps_py.train.convergence import BASELINE_LOSS
from steps_py.train.dataset import Dataset, FrameBatch
from steps_py.train.task import Metrics


@dataclass
class BottleneckAutoencoderTask(LayerwiseTask):
    """The loss is the KL divergence of the autoencoder's softmax from the network's."""

    layers: nn.Sequential
    logit_scale: float

    def compute_loss(self, batch: FrameBatch, is_training: bool) -> Metrics:
        logits = self.lower_layers(batch.frames)
        target_log_probs = logits.log_softmax(1, dtype=torch.float32)
        outputs = self.layers(logits * self.logit_scale)
        log_probs = outputs.detach().log_softmax(1, dtype=torch.float32)
        posteriors = target_log_probs.exp()
        metrics: Metrics = {"frames": len(logits)}
        if is_training:
            backpropagate_gradients((outputs, log_probs.exp().sub_(posteriors)))
        else:
            constant = log_probs.mean(0).log_softmax(0)
            metrics[BASELINE_LOSS] = (target_log_probs - constant).mul_(posteriors).sum()
        return metrics | {"loss": target_log_probs.sub_(log_probs).mul_(posteriors).sum()}


def train_bottleneck(
    step: Step,
    config: BottleneckConfig,
    batching: BatchConfig,
    compute: DeviceContext,
    ivectors: IvectorTable,
    source: DataDir,
    model_dir: Path,
    trust_model_code: bool = False,
) -> None:
    model = load_acoustic_model(model_dir, trust_model_code=trust_model_code)
    if not model.network.is_framewise:
        raise SenoneError(
            f"{model_dir} has temporal context; the autoencoder learns from single frames"
        )
    with DiskArrayStore(step.scratch_directory / "features") as store:
        data = Dataset(store, ivectors)
        data.add_data_directory(source, model.pipeline, model.network.input_dims, None)
        append_autoencoder(step, config, batching, compute, model.network, data)
    save_model(step, model, model_dir)
    inherit_front_end(step, source.path)


def append_autoencoder(
    step: Step,
    config: BottleneckConfig,
    batching: BatchConfig,
    compute: DeviceContext,
    network: Network,
    data: Dataset,
) -> None:
    torch.manual_seed(batching.seed)
    lower_layers, pdfs = network.make_frozen_copy(compute), network.out_features
    with compute.enable_autocast():
        sample = lower_layers(next(data.iterate_in_order(2048, compute.device)).frames)
    # Adam moves each of a unit's many weights by its step size, so their inputs must be small.
    scale = 0.3 / float(sample.float().square().mean().sqrt().clamp(min=1e-3))
    sizes = [(pdfs, config.hid_dim, "tanh"), (config.hid_dim, config.bn_dim, None)]
    sizes += [(config.bn_dim, config.hid_dim, "tanh"), (config.hid_dim, pdfs, None)]
    new_layers = [Layer(*size).initialise_weights(first=False).to(compute.device) for size in sizes]
    layers = nn.Sequential(*new_layers)
    task = BottleneckAutoencoderTask(
        lower_layers, data, batching, data.frames, compute, layers, scale
    )
    train_with_adam(step, "train", config, compute, layers, task)
    new_layers[0].weight.data *= scale
    network.stack.extend(new_layers)
