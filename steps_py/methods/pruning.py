"""Networks with most of their weights fixed at zero."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from steps_py.criteria.cross_entropy import CrossEntropyTask
from steps_py.criteria.frame_loss import compute_cross_entropy
from steps_py.kernels.device import DeviceContext
from steps_py.kernels.linear import apply_affine
from steps_py.models.network import Layer, Network
from steps_py.train.augmentation import Augmentation
from steps_py.train.dataset import FrameBatch
from steps_py.train.optimisers import Optimiser

_PRUNING_ITERATIONS, _ADMM_ITERATIONS = 30, 40
_DAMPING = 0.02
_OUTPUT_DENSITY_RATIO = 2
"""Relative to the hidden layers' density, since no later layer compensates for its errors."""


def start_sparse_training(
    task: CrossEntropyTask, sparsity: float, compute: DeviceContext
) -> Optimiser:
    """Prune the network of `task`, distil from its dense copy, and return the mask's optimiser."""
    network = task.network
    task.teacher = Teacher(network.make_frozen_copy(compute)) if task.has_softmax else None
    prune_network(network, sparsity, task.sample_layer_inputs, task.has_softmax)
    return SparsityMask(layer.weight for layer in network.layers)


@torch.no_grad()
def prune_network(
    network: Network, sparsity: float, get_layer_inputs: Callable[[int], Tensor], has_softmax: bool
) -> None:
    """Zero the fraction `sparsity` of the layers' weights, from the first layer to the last."""
    *hidden, output = network.layers
    if has_softmax:
        # The mean row does not affect the posteriors, but would take up non-zero weights.
        output.weight.sub_(output.weight.mean(0))
    hidden_size, output_size = sum(layer.weight.numel() for layer in hidden), output.weight.numel()
    kept_count = (1 - sparsity) * (hidden_size + output_size)
    kept_output_count = min(
        kept_count
        * _OUTPUT_DENSITY_RATIO
        * output_size
        / (hidden_size + _OUTPUT_DENSITY_RATIO * output_size),
        output_size,
    )
    for depth, layer in enumerate(hidden):
        prune_layer(
            layer, 1 - (kept_count - kept_output_count) / hidden_size, get_layer_inputs(depth)
        )
    prune_layer(output, 1 - kept_output_count / output_size, get_layer_inputs(len(hidden)))


@torch.no_grad()
def prune_layer(layer: Layer, sparsity: float, inputs: Tensor) -> None:
    """Zero the fraction `sparsity` of each unit's weights, and refit the rest on `inputs`.

    Inputs are correlated, so the remaining weights can compensate. The fit is by ADMM, with a cubic
    sparsity schedule (Boža, 2024). One threshold for the whole layer would leave a rare pdf no
    weights, and division by its small prior would give it the best score.
    """
    deviation, mean = torch.std_mean(inputs, 0)
    scale = deviation + 0.02 * deviation.mean() + 1e-12
    standardised, identity = (inputs - mean) / scale, torch.eye(len(scale), device=inputs.device)
    correlation = apply_affine(standardised.T, standardised.T) / len(inputs) + _DAMPING * identity
    dense = layer.weight * scale
    target, inverse = apply_affine(dense, correlation), (correlation + identity).inverse()
    dual_variable = torch.zeros_like(dense)
    for iteration in range(1, _ADMM_ITERATIONS + 1):
        unpruned = dense + dual_variable
        if iteration <= _PRUNING_ITERATIONS:
            count = round(
                sparsity * (1 - (1 - iteration / _PRUNING_ITERATIONS) ** 3) * layer.in_features
            )
            count = min(count, layer.in_features - 1)
            pruned_indices = unpruned.abs().topk(count, largest=False, sorted=False).indices
        sparse = unpruned.scatter(1, pruned_indices, 0)
        dual_variable = unpruned - sparse
        dense = apply_affine(target + sparse - dual_variable, inverse)
    layer.bias.add_((layer.weight - sparse / scale) @ mean)
    layer.weight.copy_(sparse / scale)


@dataclass
class Teacher:
    """The unpruned network, whose posteriors are the distillation targets."""

    network: Network
    distillation_weight: float = 0.75

    @torch.no_grad()
    def __call__(self, batch: FrameBatch, augmentation: Augmentation | None) -> Tensor:
        """Return the distillation term of the gradient. The student gets the same augmentation."""
        with torch.random.fork_rng([batch.labels.device] if batch.labels.is_cuda else []):
            logits: Tensor = self.network(batch.frames, augmentation)
        return compute_cross_entropy(logits, batch.labels)[1].mul_(-self.distillation_weight)


class SparsityMask(Optimiser):
    """Keeps zero weights at zero, and masks their gradients, which Muon would mix into others."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._masks: dict[Tensor, Tensor] = {}
        for weight in weights:
            weight.register_hook(partial(self._mask_gradient, weight))

    def _mask_gradient(self, weight: Tensor, gradient: Tensor) -> Tensor:
        # The mask is built lazily, since a checkpoint or another rank may replace the weights.
        if weight not in self._masks:
            self._masks[weight] = (weight != 0).float()
        return gradient * self._masks[weight]

    def step(self) -> None:
        for weight, mask in self._masks.items():
            weight.data.mul_(mask)
