"""The checkpoint format, and buffers across resumption and rejection. These need no Kaldi."""

import json

import pytest
import safetensors.torch
import torch

from steps_py.core.errors import SenoneError
from steps_py.train.config import OptimiserConfig
from steps_py.train.schedules import EpochDecision, Schedule
from tests.train.stock_module import RegressionTask, train_network

MUON = OptimiserConfig("muon", step_size=0.01)


@pytest.fixture
def checkpoint_path(tmp_path, monkeypatch):
    """The checkpoint of a run in `tmp_path` that was interrupted in its second epoch."""
    iterate_batches = RegressionTask.iterate_batches

    def interrupt_second_epoch(task, epoch):
        for index, batch in enumerate(iterate_batches(task, epoch)):
            if (epoch, index) == (1, 2):
                raise KeyboardInterrupt
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(RegressionTask, "iterate_batches", interrupt_second_epoch)
        patch.setattr("steps_py.train.trainer.CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            train_network(tmp_path, MUON, device="cpu")
    (path,) = tmp_path.rglob("train.safetensors")
    return path


def test_resumed_run_has_identical_parameters_and_buffers(tmp_path, checkpoint_path, capsys):
    resumed, _ = train_network(tmp_path, MUON, device="cpu")
    assert "resuming epoch 2 at batch 2" in capsys.readouterr().err
    expected, _ = train_network(tmp_path / "uninterrupted", MUON, device="cpu")
    assert resumed.input_statistics.num_batches_tracked == 12
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_rejected_epoch_restores_buffers(tmp_path):
    class RejectSecondEpoch(Schedule):
        def step_epoch(self, epoch, loss):
            return EpochDecision.REVERT if epoch == 2 else super().step_epoch(epoch, loss)

    network, _ = train_network(tmp_path, MUON, RejectSecondEpoch(3))
    assert network.input_statistics.num_batches_tracked == 12


@pytest.mark.parametrize(
    ("edit_checkpoint", "expected_message"),
    [
        (lambda header, _: header.update(format_version=3), "format version is 3, expected 2"),
        (lambda header, _: header["state"].pop("batch"), "state has missing fields: batch"),
        (lambda header, _: header["schedule"].update(rate=1), "schedule has unknown fields: rate"),
        (lambda _, tensors: tensors.pop("module/gain"), "'module' has missing fields: gain"),
        (lambda _, tensors: tensors.pop("optimiser0/0/step"), "has missing fields: 0/step"),
        (lambda _, tensors: tensors.update({"ema/a": torch.ones(1)}), "unknown fields: ema"),
        (lambda _, tensors: tensors.update({"accepted/gain": torch.ones(2)}), r"shape \(2,\)"),
    ],
)
def test_mismatched_field_is_an_error(tmp_path, checkpoint_path, edit_checkpoint, expected_message):
    with safetensors.safe_open(checkpoint_path, "pt") as file:
        header = json.loads(file.metadata()["progress"])
    tensors = safetensors.torch.load(checkpoint_path.read_bytes())
    edit_checkpoint(header, tensors)
    safetensors.torch.save_file(tensors, checkpoint_path, {"progress": json.dumps(header)})
    with pytest.raises(SenoneError, match=f"train.safetensors: .*{expected_message}"):
        train_network(tmp_path, MUON, device="cpu")
