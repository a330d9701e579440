"""Autoencoders and layer growing. These tests need no Kaldi, and use a GPU if there is one."""

import numpy as np
import pytest
import torch

from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.methods.autoencoder import Autoencoder, stack_autoencoders
from steps_py.methods.bottleneck import append_autoencoder
from steps_py.methods.config import BottleneckConfig, DbnConfig
from steps_py.methods.dbn import grow_layers
from steps_py.methods.layerwise import PretrainingRun
from steps_py.models.extraction import remove_components
from steps_py.models.network import Layer, Network
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.config import BatchConfig
from steps_py.train.dataset import Dataset

UNITS = ["sigmoid", "tanh", "relu"]
COMPUTE = DeviceContext.from_config(ComputeConfig(precision="fp32"))
BATCHES = BatchConfig(50)


@pytest.fixture
def data(step):
    """Twelve features of three latent variables. The label is the sign of a product of two."""
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(4000, 3))
    features = latents @ rng.normal(size=(3, 12)) / 3**0.5
    with DiskArrayStore(step.scratch_directory / "arrays") as store:
        data = Dataset(store)
        data.add_utterance(
            "all", features.astype(np.float32), (latents[:, 0] * latents[:, 1] > 0).astype(int)
        )
        yield data


def compute_outputs(network, data):
    with torch.no_grad():
        return network(data.load_utterances(["all"], COMPUTE.device).frames).cpu()


@pytest.mark.parametrize("units", UNITS)
def test_contractive_penalty_equals_autograd_jacobian_norm(units):
    config = DbnConfig(method="contractive", activation=units, hid_dim=5, contraction=0.3)
    autoencoder, inputs = Autoencoder(7, config), torch.randn(4, 7)
    jacobians = [torch.autograd.functional.jacobian(autoencoder.layer, row) for row in inputs]
    expected = 0.3 * sum(jacobian.square().sum() for jacobian in jacobians)
    assert autoencoder(inputs)[1].item() == pytest.approx(expected.item(), rel=1e-5)


def test_sparsity_penalty_equals_kl_divergence():
    autoencoder = Autoencoder(7, DbnConfig(method="sparse", hid_dim=5, sparsity_weight=2))
    inputs, bernoulli = torch.randn(4, 7), torch.distributions.Bernoulli
    divergences = torch.distributions.kl_divergence(
        bernoulli(0.1), bernoulli(autoencoder.layer(inputs).mean(0))
    )
    assert autoencoder(inputs)[1].item() == pytest.approx(
        2 * 4 * divergences.sum().item(), rel=1e-5
    )


def test_denoising_reconstructs_the_clean_input_from_a_corrupted_one():
    autoencoder = Autoencoder(50, DbnConfig(method="denoising", hid_dim=5, corruption=0.4))
    clean, layer = torch.rand(200, 50) + 1, autoencoder.layer
    torch.manual_seed(0)
    corrupted = autoencoder.corrupt_inputs(clean)
    assert (corrupted == 0).float().mean() == pytest.approx(0.4, abs=0.02)
    torch.manual_seed(0)
    expected = (layer(corrupted) @ layer.weight - clean).square().sum() / 2
    assert autoencoder(clean)[0].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("method", ["denoising", "contractive", "sparse"])
def test_loss_of_each_stacked_autoencoder_decreases(step, data, method):
    config, network = DbnConfig(4, 0.02, method, nn_depth=2, hid_dim=24), Network(12, [0])
    stack_autoencoders(PretrainingRun(step, config, BATCHES, COMPUTE, network, data))
    for history in step.metadata["history"].values():
        totals = [entry["training"]["loss"] + entry["training"]["penalty"] for entry in history]
        assert totals[-1] < 0.8 * totals[0]
    if method == "sparse":
        assert compute_outputs(network, data).mean() == pytest.approx(0.1, abs=0.03)


def test_layer_growing_reduces_loss_and_removes_the_output_layer(step, data):
    config = DbnConfig(2, 0.01, "growing", ali="given", activation="relu", nn_depth=3, hid_dim=32)
    network = Network(12, [0])
    grow_layers(PretrainingRun(step, config, BATCHES, COMPUTE, network, data), 2)
    assert [layer.activation for layer in network.layers] == ["relu"] * 3
    losses = [history[-1]["training"]["loss"] for history in step.metadata["history"].values()]
    assert losses[-1] < losses[0] < np.log(2)


@pytest.mark.parametrize("units", ["tanh", "relu"])
def test_random_initialisation_preserves_activation_variance(step, data, units):
    config, network = DbnConfig(method="none", activation=units, hid_dim=256), Network(12, [0])
    grow_layers(PretrainingRun(step, config, BATCHES, COMPUTE, network, data), 0)
    assert 0.2 < compute_outputs(network, data).std(0).mean() < 2


def test_bottleneck_autoencoder_preserves_posteriors(step, data):
    torch.manual_seed(0)
    layers = [
        Layer(12, 30, "relu").initialise_weights(True),
        Layer(30, 20, None).initialise_weights(False),
    ]
    network = Network(12, [0], layers).to(COMPUTE.device)
    expected_log_probs = compute_outputs(network, data).log_softmax(1)
    append_autoencoder(step, BottleneckConfig(10, 0.01, 32, 4), BATCHES, COMPUTE, network, data)

    def compute_divergence(logits):
        return (
            (expected_log_probs.exp() * (expected_log_probs - logits.log_softmax(1)))
            .sum(1)
            .mean()
            .item()
        )

    divergence = compute_divergence(compute_outputs(network, data))
    assert divergence < 0.1 * compute_divergence(
        expected_log_probs.exp().mean(0, keepdim=True).log()
    )
    assert divergence == pytest.approx(
        step.metadata["history"]["train"][-1]["training"]["loss"], rel=0.3
    )
    remove_components(network, 4)
    assert compute_outputs(network, data).shape == (4000, 4)
