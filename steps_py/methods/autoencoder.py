"""Denoising, contractive and sparse autoencoders, with tied weights and a linear decoder."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from steps_py.methods.config import DbnConfig
from steps_py.methods.layerwise import (
    LayerwiseTask,
    PretrainingRun,
    iterate_seeded_layers,
    train_with_adam,
)
from steps_py.models.network import Layer
from steps_py.train.convergence import BASELINE_LOSS
from steps_py.train.dataset import FrameBatch
from steps_py.train.task import Metrics


class Autoencoder(nn.Module):
    def __init__(self, inputs: int, config: DbnConfig) -> None:
        super().__init__()
        self.config = config
        self.layer = Layer(inputs, config.hid_dim, config.activation)
        self.output_bias = nn.Parameter(torch.zeros(inputs))
        nn.init.normal_(self.layer.weight, 0, (inputs + config.hid_dim) ** -0.5)

    def corrupt_inputs(self, clean: Tensor) -> Tensor:
        """Apply dropout to `clean`, if the method is denoising."""
        probability = self.config.corruption if self.config.method == "denoising" else 0
        return nn.functional.dropout(clean, probability)

    def forward(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Return half the squared error and the penalty, both summed over the rows."""
        hidden = self.layer(self.corrupt_inputs(clean))
        decoded = nn.functional.linear(hidden, self.layer.weight.T, self.output_bias)
        error = (decoded.float() - clean).square().sum() / 2
        if self.config.method == "contractive":
            return error, self.config.contraction * self.compute_jacobian_norms(hidden.float())
        if self.config.method == "sparse":
            return error, self.config.sparsity_weight * self.compute_sparsity_penalty(
                hidden.float()
            )
        return error, error.new_zeros(())

    def compute_jacobian_norms(self, hidden: Tensor) -> Tensor:
        """Return the squared Frobenius norms of d hidden / d inputs, summed over the rows."""
        if self.layer.activation == "relu":
            derivatives = (hidden > 0).float()
        else:
            derivatives = (
                hidden * (1 - hidden) if self.layer.activation == "sigmoid" else 1 - hidden**2
            )
        return (derivatives.square().sum(0) * self.layer.weight.square().sum(1)).sum()

    def compute_sparsity_penalty(self, hidden: Tensor) -> Tensor:
        """Return the KL divergence of the mean activations from the target, times the row count."""
        # Magnitudes of tanh units and ReLUs are not probabilities, but take the same penalty.
        mean, target = hidden.abs().mean(0), self.config.sparsity_target
        if self.layer.activation == "relu":
            mean = mean / (1 + mean)
        mean = mean.clamp(1e-6, 1 - 1e-6)
        divergence = (
            target * (target / mean).log() + (1 - target) * ((1 - target) / (1 - mean)).log()
        )
        return len(hidden) * divergence.sum()


@dataclass
class ReconstructionTask(LayerwiseTask):
    autoencoder: Autoencoder

    def compute_loss(self, batch: FrameBatch, is_training: bool) -> Metrics:
        inputs = self.lower_layers(batch.frames).float()
        error, penalty = self.autoencoder(inputs)
        metrics: Metrics = {
            "frames": len(inputs),
            "loss": error.detach(),
            "penalty": penalty.detach(),
        }
        if is_training:
            (error + penalty).backward()
        elif not self.lower_layers.layers:
            # Higher layers' inputs can vary so little that a short run learns only their mean.
            metrics[BASELINE_LOSS] = (inputs - inputs.mean(0)).square().sum() / 2
        return metrics


def stack_autoencoders(run: PretrainingRun) -> None:
    """Train `config.nn_depth` autoencoders in turn, and append their encoders to `network`."""
    step, config, batching, compute, network, data = run
    frames = config.limit_epoch_frames(data.frames)
    for depth, layer_batching in iterate_seeded_layers(config.nn_depth, batching):
        autoencoder = Autoencoder(network.out_features, config).to(compute.device)
        lower_layers = network.make_frozen_copy(compute)
        task = ReconstructionTask(lower_layers, data, layer_batching, frames, compute, autoencoder)
        train_with_adam(step, f"autoencoder{depth}", config, compute, autoencoder, task)
        network.stack.append(autoencoder.layer)
