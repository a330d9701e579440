"""CRF (LF-MMI) training of a TDNN on synthetic frames. It needs no Kaldi, and uses any GPU."""

import pytest
import torch

from benchmarks.crf_alone import CorpusSize, add_synthetic_utterances
from steps_py.criteria.crf.config import (
    CrfBatchConfig,
    CrfConfig,
    CrfNetworkConfig,
    CrfOptimiserConfig,
)
from steps_py.criteria.crf.task import CrfTask
from steps_py.criteria.crf.train import CrfSettings, fit_crf
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.methods.rbm_stack import add_top_rbm
from steps_py.models.config import InputConfig
from steps_py.records.step import StepSpec, open_step
from steps_py.train.array_store import DiskArrayStore
from steps_py.train.config import AugmentationConfig
from steps_py.train.dataset import Dataset

require_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
SIZE = CorpusSize(utterances=8, phones=6, pdfs=36, feature_dim=12)
AUGMENTATION = AugmentationConfig(dropout=0.1, time_mask=0.05, stretch=0.1, colouring=0.1)


def train_tdnn(directory, compute, augmentation=AUGMENTATION):
    """Return the validation loss before training and after each epoch."""
    settings = CrfSettings(
        CrfConfig(num_iters=3, leaves=30),
        InputConfig(splice=1),
        CrfNetworkConfig(
            tdnn_dilations=(1, 2),
            tdnn_channels=(4, 4),
            tdnn_bins=8,
            tdnn_dim=32,
            tdnn_bottleneck=16,
        ),
        augmentation,
        CrfBatchConfig(minibatch_size=256, chunk_frames=32),
        CrfOptimiserConfig(step_size=0.02, max_grad_norm=5),
    )
    with (
        open_step(StepSpec("train-crf", directory, [])) as step,
        DiskArrayStore(step.scratch_directory / "features") as store,
    ):
        data, context = Dataset(store), DeviceContext.from_config(compute)
        units = add_synthetic_utterances(data, SIZE, settings.crf)
        fit_crf(step, settings, context, None, (data, data), units, SIZE.pdfs, add_top_rbm)
    return [entry["held_out"]["loss"] for entry in step.metadata["history"]["train"]]


def test_training_reduces_the_loss_on_the_default_device(tmp_path):
    losses = train_tdnn(tmp_path, ComputeConfig())
    assert losses[-1] < 0.5 * losses[0]


@require_gpu
def test_cuda_training_has_the_losses_of_cpu_training(tmp_path):
    actual, expected = (
        train_tdnn(tmp_path / device, ComputeConfig(device, "fp32"), AugmentationConfig())
        for device in ("cuda", "cpu")
    )
    assert actual == pytest.approx(expected, rel=0.05)


@require_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_training_step_does_not_synchronise(tmp_path, monkeypatch):
    compute_loss, step_count = CrfTask.compute_loss, 0

    def compute_loss_without_synchronising(task, batch, is_training):
        nonlocal step_count
        step_count += is_training
        # The first steps fill caches and capture CUDA graphs.
        torch.cuda.set_sync_debug_mode("error" if is_training and step_count > 8 else "default")
        try:
            return compute_loss(task, batch, is_training)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(CrfTask, "compute_loss", compute_loss_without_synchronising)
    train_tdnn(tmp_path, ComputeConfig("cuda"))
    assert step_count > 20
