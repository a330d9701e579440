"""Update rules and clipping, against torch.optim. These tests need no Kaldi."""

import copy
import sys

import pytest
import torch
from torch import nn

from steps_py.kernels.newton_schulz import orthogonalise_matrices
from steps_py.models.backbones.tdnn import TdnnfBlock
from steps_py.train.config import OptimiserConfig
from steps_py.train.optimisers import AdamW, Muon, ParameterGroup, Sgd, find_matrix_layouts
from tests.support import ROOT, run_program
from tests.train import stock_module
from tests.train.stock_module import (
    BATCH_SIZE,
    CLIPPED_SGD,
    RegressionTask,
    StockNetwork,
    train_network,
)


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_updates_with_weight_decay_equal_torch_optim(kind):
    actual, expected = (torch.arange(6.0).requires_grad_() for _ in range(2))
    if kind == "sgd":
        optimiser = Sgd(ParameterGroup([actual], 0.1, 0.01), momentum=0.5)
        reference = torch.optim.SGD([expected], 0.1, 0.5, weight_decay=0.01)
    else:
        optimiser = AdamW(ParameterGroup([actual], 0.1, 0.01))
        reference = torch.optim.AdamW([expected], 0.1, (0.9, 0.98), weight_decay=0.01)
    for _ in range(3):
        reference.zero_grad()
        (actual.sin() + expected.sin()).sum().backward()
        optimiser.step()
        reference.step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    "config",
    [
        OptimiserConfig("adamw", step_size=0.01),
        OptimiserConfig("adamw", step_size=0.01, max_grad_norm=0.5),
        CLIPPED_SGD,
    ],
    ids=["adamw", "clipped-adamw", "clipped-sgd"],
)
def test_trainer_on_stock_modules_equals_torch_optim(tmp_path, config):
    actual, _ = train_network(tmp_path, config, device="cpu")
    expected = StockNetwork()
    if config.optimiser == "sgd":
        reference = torch.optim.SGD(expected.parameters(), config.learn_rate, config.momentum)
    else:
        reference = torch.optim.AdamW(expected.parameters(), 0.01, (0.9, 0.98), weight_decay=0)
    task = RegressionTask(expected)
    for batch in (*task.iterate_batches(0), *task.iterate_batches(1)):
        reference.zero_grad()
        task.compute_loss(batch, is_training=True)
        if config.max_grad_norm:
            max_norm = config.max_grad_norm * BATCH_SIZE
            assert nn.utils.clip_grad_norm_(expected.parameters(), max_norm) > max_norm
        reference.step()
    assert actual.gain != 1.5
    assert not actual.training
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_muon_run_updates_every_used_parameter(tmp_path):
    trained, _ = train_network(tmp_path, OptimiserConfig("muon", step_size=0.01))
    initial = StockNetwork().state_dict()
    for name, parameter in trained.cpu().named_parameters():
        assert torch.equal(parameter, initial[name]) == (name == "unused")


@pytest.mark.parametrize(
    ("module", "name", "split_matrices"),
    [
        (nn.Linear(12, 8), "weight", lambda weight: [weight]),
        (nn.Conv1d(4, 8, 3), "weight", lambda weight: [weight.flatten(1)]),
        (nn.Conv2d(4, 8, 3), "weight", lambda weight: [weight.flatten(1)]),
        (nn.Conv1d(8, 8, 3, groups=2), "weight", lambda weight: weight.flatten(1).chunk(2)),
        (nn.LSTM(12, 6), "weight_ih_l0", lambda weight: weight.chunk(4)),
        (nn.GRU(12, 6), "weight_ih_l0", lambda weight: weight.chunk(3)),
        (nn.MultiheadAttention(8, 2), "in_proj_weight", lambda weight: weight.chunk(3)),
        (TdnnfBlock(4, 12, 1), "widen", lambda weight: weight.unbind(1)),
    ],
    ids=["linear", "conv1d", "conv2d", "grouped", "lstm", "gru", "attention", "tdnn"],
)
def test_muon_equals_torch_muon_on_each_matrix_of_a_weight(module, name, split_matrices):
    torch.manual_seed(0)
    weight = nn.init.normal_(module.get_parameter(name), std=0.1)
    optimiser = Muon(ParameterGroup([weight], 0.1, 0.1), torch.float32, find_matrix_layouts(module))
    expected = [matrix.detach().clone() for matrix in split_matrices(weight)]
    reference = torch.optim.Muon(expected, 0.1, 0.1, Muon.MOMENTUM, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        weight.grad = torch.randn_like(weight)
        for matrix, gradient in zip(expected, split_matrices(weight.grad), strict=True):
            matrix.grad = gradient.clone()
        optimiser.step()
        reference.step()
    # torch multiplies in bf16. Each update has an RMS of about 0.02.
    torch.testing.assert_close(list(split_matrices(weight)), expected, atol=0.005, rtol=0)


def test_muon_skips_weights_that_are_not_linear_maps():
    embedding, tied, linear = nn.Embedding(5, 4), nn.Linear(4, 5), nn.Linear(4, 4)
    tied.weight = embedding.weight
    others = nn.Conv1d(4, 4, 3, groups=4), nn.LayerNorm((3, 4))
    layouts = find_matrix_layouts(nn.Sequential(embedding, tied, *others, linear))
    assert list(map(id, layouts)) == [id(linear.weight)]


def test_sparse_gradients_give_the_updates_of_dense_ones():
    dense = nn.Embedding(5, 4)
    sparse = copy.deepcopy(dense)
    sparse.sparse = True
    for embedding in (dense, sparse):
        embedding(torch.tensor([1, 3])).square().sum().backward()
        AdamW(ParameterGroup([embedding.weight], 0.1)).step()
    torch.testing.assert_close(sparse.weight, dense.weight)


@pytest.mark.parametrize("shape", [(20, 60), (60, 20)])
def test_orthogonalisation_keeps_singular_vectors_and_equalises_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(
        left.T @ orthogonalise_matrices(matrix[None])[0] @ right.T, torch.eye(20), atol=0.35, rtol=0
    )


def test_two_ranks_clip_like_one_and_share_their_buffers(tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    run_program(*torchrun, "-m", stock_module.__name__, tmp_path, cwd=ROOT)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["input_statistics.running_mean"].min() > 1
    expected = dict(train_network(tmp_path / "single", CLIPPED_SGD)[0].named_parameters())
    actual = {name: first[name] for name in expected}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
