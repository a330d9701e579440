"""The trainer on synthetic frames. These tests need no Kaldi, and use a GPU if there is one."""

import dataclasses

import numpy as np
import pytest
import torch

from steps_py.criteria.cross_entropy import CrossEntropyTask, TrainSettings, fit_network
from steps_py.criteria.frame_loss import compute_cross_entropy
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.kernels.linear import apply_affine
from steps_py.models.config import ForwardConfig, InputConfig, NetworkConfig
from steps_py.models.inputs import FeaturePipeline
from steps_py.models.model import Model
from steps_py.models.scores import score_utterances
from steps_py.records.step import StepSpec, open_step
from steps_py.train import trainer
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.config import AugmentationConfig, BatchConfig, OptimiserConfig, ScheduleConfig
from steps_py.train.dataset import Dataset
from steps_py.train.schedules import EpochDecision, make_schedule

CLASSES = 8
SETTINGS = TrainSettings(
    InputConfig(splice=1),
    NetworkConfig(hid_layers=2, hid_dim=32, activation="relu"),
    AugmentationConfig(dropout=0.1, time_mask=0.05, feature_mask=0.05, warp=0.1, stretch=0.1),
    BatchConfig(minibatch_size=64, randomizer_size=1000),
    OptimiserConfig("muon", step_size=0.01),
    ScheduleConfig("linear", max_iters=4),
)


@pytest.fixture
def datasets(tmp_path):
    """Frames around their class's centre, with one constant dimension."""
    rng = np.random.default_rng(0)
    centres = 3 * np.eye(CLASSES, CLASSES + 1)
    with DiskArrayStore(tmp_path / "a") as first, DiskArrayStore(tmp_path / "b") as second:
        train_and_validation = Dataset(first), Dataset(second)
        for number in range(60):
            labels = rng.integers(CLASSES, size=10).repeat(8)
            features = centres[labels] + rng.normal(size=(80, CLASSES + 1)) * centres.any(0)
            train_and_validation[number >= 50].add_utterance(
                str(number), (features + 7).astype(np.float32), labels
            )
        yield train_and_validation


def train_network(directory, settings, datasets, precision="fp32"):
    device = "cpu" if precision == "int8" else "auto"
    compute = DeviceContext.from_config(ComputeConfig(device, precision))
    with open_step(StepSpec("train", directory, [])) as step:
        network = fit_network(step, settings, compute, None, datasets, CLASSES)
    return network, step.metadata["history"]["train"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize(
    "optimiser",
    [
        OptimiserConfig("sgd", learn_rate=0.002, momentum=0.5),
        OptimiserConfig("adamw", step_size=0.01, weight_decay=0.01),
        SETTINGS.optimiser,
    ],
    ids=lambda optimiser: optimiser.optimiser,
)
def test_each_optimiser_reaches_high_accuracy(tmp_path, datasets, optimiser, precision):
    _, history = train_network(
        tmp_path, dataclasses.replace(SETTINGS, optimiser=optimiser), datasets, precision
    )
    assert history[0]["held_out"]["accuracy"] < 0.3 < 0.9 < history[-1]["held_out"]["accuracy"]


@pytest.mark.parametrize(("batches", "precision"), [(5, "fp32"), (100, "fp32"), (100, "int8")])
def test_resumed_run_has_identical_weights(
    tmp_path, datasets, monkeypatch, capsys, batches, precision
):
    uninterrupted, _ = train_network(tmp_path / "unbroken", SETTINGS, datasets, precision)
    compute_loss, calls = CrossEntropyTask.compute_loss, iter(range(batches, -1, -1))

    def interrupt_training(task, batch, is_training):
        if is_training and next(calls) == 0:
            raise KeyboardInterrupt
        return compute_loss(task, batch, is_training)

    with monkeypatch.context() as patch:
        patch.setattr(CrossEntropyTask, "compute_loss", interrupt_training)
        patch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            train_network(tmp_path / "broken", SETTINGS, datasets, precision)
    resumed, _ = train_network(tmp_path / "broken", SETTINGS, datasets, precision)
    assert f"resuming epoch {1 + batches // 70}" in capsys.readouterr().err
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_non_finite_epoch_is_repeated_at_a_lower_rate(tmp_path, datasets, capsys, precision):
    settings = dataclasses.replace(
        SETTINGS,
        optimiser=OptimiserConfig(learn_rate=0.5),
        schedule=ScheduleConfig(),
    )
    network, _ = train_network(tmp_path, settings, datasets, precision)
    assert "at half the rate" in capsys.readouterr().err
    assert all(parameter.isfinite().all() for parameter in network.parameters())


def test_scores_do_not_depend_on_device_or_chunking(tmp_path, datasets):
    network, _ = train_network(tmp_path, SETTINGS, datasets)
    model = Model(network, FeaturePipeline(), np.arange(1, CLASSES + 1, dtype=np.float32))
    long = np.random.default_rng(1).normal(7, 2, (2500, CLASSES + 1)).astype(np.float32)

    def compute_scores(features, device):
        compute = DeviceContext.from_config(ComputeConfig(device, "fp32"))
        return next(score_utterances(model, ForwardConfig(), compute, [("u", features)]))[1]

    piece = compute_scores(long[1000:1050], "cpu")
    np.testing.assert_allclose(compute_scores(long, "auto")[1001:1049], piece[1:-1], atol=1e-4)


def test_cross_entropy_gradient_equals_autograd():
    logits = torch.randn(9, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.arange(9) % 5
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    expected.backward()
    torch.testing.assert_close(compute_cross_entropy(logits, labels), (expected, logits.grad))


def test_newbob_schedule_matches_nnet1():
    schedule = make_schedule(ScheduleConfig())
    schedule.best_loss = 4
    results = [
        (schedule.step_epoch(epoch, loss), schedule.get_lr_scale(epoch), schedule.stopped)
        for epoch, loss in enumerate([2, 2.1, 1.5, 1.4999], 1)
    ]
    assert results == [
        (EpochDecision.KEEP, 1, False),
        (EpochDecision.REVERT, 0.5, False),
        (EpochDecision.KEEP, 0.25, False),
        (EpochDecision.KEEP, 0.125, True),
    ]


def test_linear_decay_starts_when_validation_loss_plateaus():
    schedule = make_schedule(ScheduleConfig("linear", max_iters=20, decay_iters=4))
    schedule.best_loss = 4
    for epoch, loss in enumerate([2, 1.5, 1.499], 1):
        assert schedule.get_lr_scale(epoch - 0.5) == 1
        schedule.step_epoch(epoch, loss)
    assert [schedule.epochs, *map(schedule.get_lr_scale, (3, 5, 7))] == [7, 1, 0.5, 0]


def test_apply_affine_and_its_gradients_equal_torch_linear():
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=generator).requires_grad_() for shape in ((7, 5), (3, 5), 3)
    ]
    actual, expected = (
        [result := product(*inputs), *torch.autograd.grad(result.square().sum(), inputs)]
        for product in (apply_affine, torch.nn.functional.linear)
    )
    torch.testing.assert_close(actual, expected)


def test_prefetched_buffers_equal_directly_loaded_ones(datasets):
    device = DeviceContext.from_config(ComputeConfig()).device
    groups = list(datasets[0].iterate_groups(1000, np.random.default_rng(0)))
    buffers = datasets[0].prefetch_buffers(iter(groups), device)
    for group, (frames, labels) in zip(groups, buffers, strict=True):
        expected = datasets[0].load_utterances(group, device)
        torch.testing.assert_close((vars(frames), labels), (vars(expected.frames), expected.labels))
