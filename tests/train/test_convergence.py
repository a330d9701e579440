"""Runs that do not improve on their initial weights. These tests need no Kaldi."""

import dataclasses

import numpy as np
import pytest
import torch

from steps_py.core.errors import SenoneError
from steps_py.criteria.cross_entropy import CrossEntropyTask, TrainSettings, fit_network
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.methods.autoencoder import stack_autoencoders
from steps_py.methods.config import DbnConfig
from steps_py.methods.layerwise import PretrainingRun
from steps_py.methods.rbm_stack import stack_rbms
from steps_py.models.config import InputConfig, NetworkConfig
from steps_py.records.step import StepSpec, open_step
from steps_py.train import initialisation, trainer
from steps_py.train.config import AugmentationConfig, BatchConfig, OptimiserConfig, ScheduleConfig
from steps_py.train.convergence import LossComparison
from tests.train.test_training import CLASSES, datasets, train_network  # noqa: F401

# ruff: noqa: F811

EXCESSIVE_RATE = TrainSettings(
    InputConfig(splice=1),
    NetworkConfig(hid_layers=2, hid_dim=64),
    AugmentationConfig(dropout=0.1),
    BatchConfig(minibatch_size=64),
    OptimiserConfig(learn_rate=0.8),
    ScheduleConfig(max_iters=3),
)


def choose_compute():
    return DeviceContext.from_config(ComputeConfig(precision="fp32"))


@pytest.mark.parametrize(
    "schedule",
    [
        ScheduleConfig(max_iters=3),
        ScheduleConfig(max_iters=3, min_iters=3),
        ScheduleConfig("linear", max_iters=3),
    ],
    ids=["rejected", "forced", "linear"],
)
def test_excessive_learning_rate_restarts_at_the_default(tmp_path, datasets, schedule):
    _, history = train_network(
        tmp_path, dataclasses.replace(EXCESSIVE_RATE, schedule=schedule), datasets
    )
    assert [entry["epoch"] for entry in history] == [0, 1, 2, 3]
    assert history[-1]["held_out"]["accuracy"] > 0.9
    assert "at 0.01 times the learning rate" in (tmp_path / "log/train.log").read_text()


def test_resuming_after_a_restart_gives_identical_weights(tmp_path, datasets, monkeypatch, capsys):
    expected, _ = train_network(tmp_path / "uninterrupted", EXCESSIVE_RATE, datasets)
    compute_loss, countdown = CrossEntropyTask.compute_loss, iter(range(100, -1, -1))

    def interrupt_training(task, batch, is_training):
        if is_training and next(countdown) == 0:
            raise KeyboardInterrupt
        return compute_loss(task, batch, is_training)

    capsys.readouterr()
    with monkeypatch.context() as patch:
        patch.setattr(CrossEntropyTask, "compute_loss", interrupt_training)
        patch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            train_network(tmp_path / "resumed", EXCESSIVE_RATE, datasets)
    assert "restarting" in capsys.readouterr().err
    resumed, _ = train_network(tmp_path / "resumed", EXCESSIVE_RATE, datasets)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_learning_only_the_priors_is_an_error(tmp_path, datasets):
    rng = np.random.default_rng(0)
    for dataset in datasets:
        for name in dataset.lengths:
            dataset.add_utterance(name, dataset.store.get_arrays(name)[0], rng.integers(2, size=80))
    settings = dataclasses.replace(EXCESSIVE_RATE, optimiser=OptimiserConfig())
    with pytest.raises(SenoneError, match=r"also in 3 restarts.*learned only the priors"):
        train_network(tmp_path, settings, datasets)


def test_pretrained_network_that_cannot_improve_is_returned_unchanged(tmp_path, datasets, capsys):
    network, _ = train_network(tmp_path / "initial", EXCESSIVE_RATE, datasets)
    expected = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    settings = dataclasses.replace(
        EXCESSIVE_RATE,
        shape=NetworkConfig(nnet_init=tmp_path / "initial"),
        optimiser=OptimiserConfig(learn_rate=0),
    )
    capsys.readouterr()
    with open_step(StepSpec("train", tmp_path / "continued", [])) as step:
        fit_network(step, settings, choose_compute(), network, datasets, CLASSES)
    messages = capsys.readouterr().err
    assert "the model has the initial weights" in messages
    assert "restarting" not in messages
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stack_layers", "options"),
    [
        (stack_autoencoders, {"method": "denoising", "step_size": 30, "num_iters": 3}),
        (stack_rbms, {"input_vis_type": "gauss", "rbm_lrate": 1000}),
    ],
    ids=["autoencoder", "rbm"],
)
def test_pretraining_restarts_without_validation_data(step, datasets, stack_layers, options):
    network = initialisation.make_input_network(InputConfig(splice=1), datasets[0])
    dbn_config = DbnConfig(nn_depth=2, hid_dim=32, **options)
    stack_layers(
        PretrainingRun(
            step, dbn_config, EXCESSIVE_RATE.batching, choose_compute(), network, datasets[0]
        )
    )
    assert step.metadata["restart_counts"]
    assert all(layer.weight.abs().max() < 5 for layer in network.layers)


@pytest.mark.parametrize(
    ("trained_loss", "is_discarded", "is_pretrained", "is_failure"),
    [
        (-0.21, False, False, False),
        (-0.2, False, False, True),
        (-0.19, True, True, False),
        (-0.19, False, True, True),
        (-0.1, True, True, True),
        (float("nan"), False, True, True),
    ],
)
def test_only_pretrained_weights_get_a_tolerance(
    trained_loss, is_discarded, is_pretrained, is_failure
):
    comparison = LossComparison("held-out data", -0.2, trained_loss, None, is_discarded)
    assert bool(comparison.find_failure(is_pretrained)) == is_failure
