"""Pruning, and the training that follows it."""

import numpy as np
import pytest
import torch

from steps_py.criteria.cross_entropy import CrossEntropyTask
from steps_py.methods.pruning import SparsityMask, Teacher, prune_layer
from steps_py.models.frames import Frames
from steps_py.models.model import load_model
from steps_py.models.network import Layer, Network
from steps_py.train.augmentation import Augmentation
from steps_py.train.config import AugmentationConfig, BatchConfig
from steps_py.train.dataset import FrameBatch
from steps_py.train.optimisers import Muon, ParameterGroup


def test_pruned_weights_are_the_least_squares_fit():
    torch.manual_seed(0)
    inputs = 3 + torch.randn(4000, 12) @ torch.randn(12, 30) + torch.randn(4000, 30)
    inputs[:, 0] = 0
    layer = Layer(30, 5, None).initialise_weights(first=False).requires_grad_(False)
    expected, dense_weight = layer(inputs), layer.weight.clone()
    prune_layer(layer, 2 / 3, inputs)
    assert layer.weight.count_nonzero(1).tolist() == [10] * 5

    def compute_least_squares_error(unit, columns):
        design_matrix = torch.cat([inputs[:, columns], torch.ones(len(inputs), 1)], 1)
        fit = torch.linalg.lstsq(design_matrix, expected[:, unit], driver="gelsd").solution
        return float((design_matrix @ fit - expected[:, unit]).square().sum())

    errors = (layer(inputs) - expected).square().sum(0).numpy()
    best = [compute_least_squares_error(unit, row != 0) for unit, row in enumerate(layer.weight)]
    np.testing.assert_allclose(errors, best, rtol=0.03)
    magnitude_pruning_errors = [
        compute_least_squares_error(unit, row.abs().topk(10).indices)
        for unit, row in enumerate(dense_weight)
    ]
    assert errors.sum() < 0.8 * sum(magnitude_pruning_errors)


def test_recipe_model_has_two_thirds_sparsity(work_directory):
    kept = [
        layer.weight != 0 for layer in load_model(work_directory / "exp/dnn_sparse").network.layers
    ]
    assert torch.cat(list(map(torch.ravel, kept))).float().mean() == pytest.approx(1 / 3, abs=0.005)
    assert kept[-1].float().mean() == pytest.approx(2 * kept[0].numpy().mean(), abs=0.01)


def test_sparsity_mask_zeroes_gradients_and_updates():
    layer = Layer(30, 20, None).initialise_weights(first=False)
    prune_layer(layer, 0.5, inputs := torch.randn(500, 30))
    before, mask = layer.weight.detach().clone(), SparsityMask([layer.weight])
    layer(inputs).square().sum().backward()
    assert torch.equal(layer.weight.grad != 0, before != 0)
    for optimiser in (Muon(ParameterGroup([layer.weight], 0.01), torch.float32), mask):
        optimiser.step()
    assert torch.equal(layer.weight != before, before != 0)


def test_distillation_gradient_mixes_labels_and_teacher_posteriors():
    student, teacher = (
        Network(6, [-1, 0, 1], [Layer(18, 4, None).initialise_weights(False)]) for _ in "ab"
    )
    cpu, augmentation = (
        torch.device("cpu"),
        Augmentation(AugmentationConfig(warp=0.5, time_mask=0.3)),
    )
    batch = FrameBatch(
        Frames.from_utterances([torch.randn(16, 6).numpy()], cpu), torch.randint(4, (16,))
    )
    torch.manual_seed(1)
    task = CrossEntropyTask(
        student, None, None, BatchConfig(), augmentation, cpu, teacher=Teacher(teacher)
    )
    task.compute_loss(batch, is_training=True)

    def compute_logits(network):
        torch.manual_seed(1)
        return network(batch.frames, augmentation)

    targets = 0.25 * torch.eye(4)[batch.labels] + 0.75 * compute_logits(teacher).detach().softmax(1)
    loss = torch.nn.functional.cross_entropy(compute_logits(student), targets, reduction="sum")
    weight = student.layers[0].weight
    torch.testing.assert_close(weight.grad, torch.autograd.grad(loss, weight)[0])
