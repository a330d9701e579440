"""These tests need no Kaldi, and use a GPU if there is one."""

import itertools
import math

import numpy as np
import pytest
import torch

from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.methods.config import DbnConfig
from steps_py.methods.layerwise import PretrainingRun
from steps_py.methods.rbm import Rbm
from steps_py.methods.rbm_stack import stack_rbms
from steps_py.models.network import Network
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.config import BatchConfig
from steps_py.train.dataset import Dataset

PATTERNS = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 1, 0]])


def make_samples(gaussian, count=2000):
    rng = np.random.default_rng(0)
    clean = PATTERNS[rng.integers(len(PATTERNS), size=count)]
    noisy = (
        4 * clean - 2 + rng.normal(size=clean.shape)
        if gaussian
        else clean ^ (rng.random(clean.shape) < 0.05)
    )
    return noisy.astype(np.float32)


@torch.no_grad()
def compute_exact_log_likelihood(rbm, data):
    """Sum over all hidden states, for each of which the visible units integrate out."""
    weight, hidden_bias, visible_bias = rbm.layer.weight, rbm.layer.bias, rbm.visible_bias
    states = torch.tensor(list(itertools.product([0.0, 1.0], repeat=len(hidden_bias))))
    visible_logits = states @ weight + visible_bias
    if rbm.is_gaussian:
        integral = (visible_logits**2 / 2 + math.log(2 * math.pi) / 2).sum(1)
        visible_term = data @ visible_bias - (data**2).sum(1) / 2
    else:
        integral, visible_term = (
            torch.nn.functional.softplus(visible_logits).sum(1),
            data @ visible_bias,
        )
    log_partition = (states @ hidden_bias + integral).logsumexp(0)
    hidden_term = torch.nn.functional.softplus(data @ weight.T + hidden_bias).sum(1)
    return float((visible_term + hidden_term).mean() - log_partition)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gaussian", [False, True])
def test_cd1_increases_the_exact_likelihood(gaussian, dtype):
    torch.manual_seed(0)
    data, rbm = torch.from_numpy(make_samples(gaussian)), Rbm(6, 5, gaussian, 0.1)
    rate = (0.001 if gaussian else 0.3) / 100
    likelihoods = [compute_exact_log_likelihood(rbm, data)]
    for _ in range(3):
        for batch in data.repeat(8, 1).split(100):
            _, gradients = rbm.run_contrastive_divergence(batch.to(dtype))
            for parameter, gradient in zip(rbm.trainable_parameters, gradients, strict=True):
                parameter.data -= rate * gradient
        likelihoods.append(compute_exact_log_likelihood(rbm, data))
    assert likelihoods == sorted(likelihoods)
    assert likelihoods[-1] > likelihoods[0] + 1


@pytest.mark.parametrize("gaussian", [False, True])
def test_int8_cd1_gradients_approximate_fp32(gaussian):
    torch.manual_seed(0)
    data, rbm = torch.from_numpy(make_samples(gaussian)), Rbm(6, 5, gaussian, 0.5)
    gradients = []
    for int8 in (True, False):
        torch.manual_seed(1)
        gradients.append(rbm.run_contrastive_divergence(data, int8)[1])
    for actual, expected in zip(*gradients, strict=True):
        assert 0 < (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("compute", [ComputeConfig(), ComputeConfig("cpu", "int8")])
@pytest.mark.parametrize("deviation", [0.1, 3.0], ids=["stable", "diverging"])
def test_reconstruction_error_of_each_stacked_rbm_decreases(step, deviation, compute):
    config = DbnConfig(nn_depth=2, hid_dim=16, rbm_iter=4, param_stddev_first=deviation)
    network = Network(6, [0])
    with DiskArrayStore(step.scratch_directory / "arrays") as store:
        data = Dataset(store)
        data.add_utterance("all", make_samples(gaussian=True, count=4000) / 2)
        stack_rbms(
            PretrainingRun(
                step, config, BatchConfig(100), DeviceContext.from_config(compute), network, data
            )
        )
    assert [layer.out_features for layer in network.layers] == [16, 16]
    for history in step.metadata["history"].values():
        assert history[-1]["training"]["loss"] < 0.8 * history[0]["training"]["loss"]
