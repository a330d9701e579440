"""Ranks under the real torchrun, on loopback."""

import sys

import pytest

from steps_py.data.datadir import DataDir
from steps_py.models.model import load_model
from steps_py.records.record import Record
from tests.support import call_senone, run_program, run_senone

EXACT = ("--precision=fp32", "--device=cpu")


@pytest.fixture(scope="module")
def small_data(work_directory, tmp_path_factory):
    """An odd number of utterances."""
    data, directory = DataDir(work_directory / "data-fmllr/train"), tmp_path_factory.mktemp("few")
    data.write_subset(data.utterances_with_features[::24][:7], directory)
    return directory


def make_commands(work_directory, small_data):
    lang, dnn, ali = (
        work_directory / "data/lang",
        work_directory / "exp/dnn",
        work_directory / "exp/dnn_ali",
    )
    # Batches of one to three utterances give some ranks an empty shard.
    lattices = (
        "--num-iters=2",
        "--update-frames=300",
        "--learn-rate=1e-3",
        "--data-cv",
        small_data,
    )
    lattices += (small_data, lang, dnn, ali)
    return {
        "train": (
            *("--nnet-init", dnn, "--minibatch-size=101", "--max-iters=2", "--min-iters=2"),
            *("--learn-rate=1e-4", "--momentum=0.5", small_data, small_data, lang, ali, ali),
        ),
        "train-mmi": (*lattices, work_directory / "exp/dnn_denlats"),
        "train-joint": (*lattices, work_directory / "exp/dnn_joint_lats"),
        "train-crf": (
            *("--dbn", dnn, "--optimiser=sgd", "--learn-rate=5e-5", "--num-iters=2"),
            *("--hid-layers=1", "--hid-dim=64"),
            *("--chunk-frames=32", "--minibatch-size=96", "--ce-weight=0", small_data, lang, ali),
        ),
    }


@pytest.mark.parametrize("step", ["train", "train-mmi", "train-joint", "train-crf"])
def test_two_ranks_with_unequal_shards_match_one_rank(work_directory, small_data, tmp_path, step):
    arguments = (step, *EXACT, *make_commands(work_directory, small_data)[step])
    call_senone(*arguments, tmp_path / "one")
    run_senone(*arguments, "--ranks=2", tmp_path / "two")
    start, one, two = (
        load_model(path).network.layers[0].weight.detach()
        for path in (work_directory / "exp/dnn", tmp_path / "one", tmp_path / "two")
    )
    change = float((one - start).abs().max())
    assert change > 1e-4
    # Rounding can switch a ReLU on at some frame, which moves that one unit a little.
    assert (two - one).abs().amax(1).quantile(0.95) < 0.003 * change
    assert (two - one).norm() < 0.02 * (one - start).norm()
    single_metadata, distributed_metadata = (
        Record.load_step(tmp_path / name, step).facts for name in ("one", "two")
    )
    assert distributed_metadata["compute"].endswith("2 ranks")
    for first, second in zip(
        single_metadata["history"]["train"], distributed_metadata["history"]["train"], strict=True
    ):
        assert second.get("training", {}) == pytest.approx(first.get("training", {}), abs=1e-3)
        assert second["held_out"] == pytest.approx(first["held_out"], abs=1e-3)


def test_rbm_under_torchrun_matches_one_rank_and_is_not_rerun(small_data, tmp_path):
    arguments = ("pretrain-dbn", *EXACT, "--nn-depth=2", "--hid-dim=32", "--rbm-iter=5", small_data)
    call_senone(*arguments, tmp_path / "one")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    logs = [
        run_program(*torchrun, "-m", "steps_py", *arguments, tmp_path / "two").stderr
        for _ in range(2)
    ]
    assert [log.count(b"rbm2 epoch 5") for log in logs] == [1, 0]
    one, two = (
        Record.load_step(tmp_path / name, "pretrain-dbn").facts["history"]["rbm1"][-1]["training"]
        for name in ("one", "two")
    )
    assert two == pytest.approx(one, rel=0.03)
