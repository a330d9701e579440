import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.text import write_lines
from steps_py.criteria.lattice.config import MmiConfig, MpeConfig
from steps_py.criteria.lattice.objectives import Mmi, Mpe
from steps_py.data.datadir import DataDir
from steps_py.models.model import load_model
from steps_py.records.record import Record
from tests.support import (
    TRANSITIONS,
    call_senone,
    compute_weight_changes,
    make_random_lattice,
    parse_lattice,
    run_failing_command,
    run_kaldi,
    write_single_utterance_dir,
)


@given(st.integers(0, 10**6), st.sampled_from([0, 0.3]), st.booleans())
def test_posteriors_and_objective_equal_enumeration(seed, boost, drop_frames):
    text, paths = make_random_lattice(seed)
    rng, frames = np.random.default_rng(seed), np.arange(len(paths[0][1]))
    log_likelihoods = rng.normal(0, 5, (len(frames), 5)).astype(np.float32)
    alignment = rng.integers(1, 10, len(frames)).astype(np.int32)
    pdfs, phones = TRANSITIONS.pdfs, TRANSITIONS.phones

    scores, expected = [], np.zeros(log_likelihoods.shape)
    for _, ids, graph_cost, _ in paths:
        wrong = (phones[list(ids)] != phones[alignment]) & (phones[list(ids)] != 1)
        acoustic = log_likelihoods[frames, pdfs[list(ids)]].sum()
        scores.append(0.2 * acoustic + 0.7 * (boost * wrong.sum() - graph_cost))
    total = np.logaddexp.reduce(scores)
    for (_, ids, _, _), score in zip(paths, scores, strict=True):
        expected[frames, pdfs[list(ids)]] += np.exp(score - total)
    absent = (expected[frames, pdfs[alignment]] == 0) & drop_frames
    expected[frames, pdfs[alignment]] -= 1
    expected[absent] = 0

    criterion = Mmi(MmiConfig(0.2, 0.7, 0, boost, drop_frames), TRANSITIONS, [1])
    gradient = torch.zeros(log_likelihoods.shape)
    metrics, _ = criterion(torch.tensor(log_likelihoods), alignment, parse_lattice(text), gradient)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
    reference = 0.2 * log_likelihoods[frames, pdfs[alignment]].sum()
    assert metrics["loss"].item() == pytest.approx(total - reference, abs=1e-4)
    assert metrics["dropped"] == absent.sum()


@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_expected_errors_and_their_gradient_equal_enumeration(seed, do_smbr, one_silence_class):
    text, paths = make_random_lattice(seed)
    rng, frames = np.random.default_rng(seed), np.arange(len(paths[0][1]))
    log_likelihoods = torch.tensor(rng.normal(0, 5, (len(frames), 5)), requires_grad=True)
    alignment = rng.integers(1, 10, len(frames)).astype(np.int32)
    labels, silent = TRANSITIONS.pdfs if do_smbr else TRANSITIONS.phones, TRANSITIONS.phones == 1

    scores, errors = [], []
    for _, ids, graph_cost, _ in paths:
        same, is_silence = labels[list(ids)] == labels[alignment], silent[list(ids)]
        is_correct = (
            same | (is_silence & silent[alignment]) if one_silence_class else same & ~is_silence
        )
        errors.append(float(np.sum(~is_correct)))
        scores.append(
            0.2 * log_likelihoods[frames, TRANSITIONS.pdfs[list(ids)]].sum() - 0.7 * graph_cost
        )
    loss = torch.stack(scores).softmax(0) @ torch.tensor(errors, dtype=torch.float64)
    loss.backward()

    criterion = Mpe(MpeConfig(0.2, 0.7, 0, do_smbr, one_silence_class), TRANSITIONS, [1])
    gradient = torch.zeros_like(log_likelihoods)
    metrics, _ = criterion(log_likelihoods.detach(), alignment, parse_lattice(text), gradient)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    np.testing.assert_allclose(0.2 * gradient, log_likelihoods.grad, atol=1e-5)


@pytest.fixture(scope="module")
def compare_with_kaldi(work_directory, tmp_path_factory):
    """A function that compares one update with nnet1's, and returns senone's history entry."""
    directory = tmp_path_factory.mktemp("lattices")
    data, _ = write_single_utterance_dir(work_directory, directory / "data")
    # The GMM's alignment deviates from the network's lattice, so there are frames to drop.
    dnn, ali, lang = (
        work_directory / "exp/dnn",
        work_directory / "exp/tri3_ali",
        work_directory / "data/lang",
    )
    call_senone(
        "make-denlats", "--acwt=0.03", "--lattice-beam=4", data, lang, dnn, directory / "lats"
    )
    (directory / "ali").write_bytes(run_kaldi("gzip", "-dc", ali / "ali.1.gz"))
    silence = f"--silence-phones={(lang / 'phones/silence.csl').read_text().strip()}"

    def compare_update(kind, options, output_directory, boost=0):
        lattices = run_kaldi(
            *("lattice-boost-ali", f"--b={boost}", silence, dnn / "final.mdl"),
            *("ark:-", f"ark:{directory / 'ali'}", "ark:-"),
            stdin=run_kaldi("gzip", "-dc", directory / "lats/lat.1.gz"),
        )
        run_kaldi(
            *(f"nnet-train-{kind}-sequential", *options, "--acoustic-scale=0.03"),
            *([silence] if kind == "mpe" else []),
            f"--feature-transform={dnn}/final.feature_transform",
            f"--class-frame-counts={dnn}/ali_train_pdf.counts",
            *(dnn / "final.nnet", dnn / "final.mdl", f"scp:{data / 'feats.scp'}", "ark:-"),
            *(f"ark:{directory / 'ali'}", output_directory / "kaldi.nnet"),
            stdin=lattices,
        )
        call_senone(
            *(f"train-{kind}", *options, "--acwt=0.03", "--num-iters=1", "--precision=fp32"),
            *(["--boost", boost] if boost else []),
            *(data, lang, dnn, ali, directory / "lats", output_directory / "ours"),
        )
        for actual, expected in compute_weight_changes(
            dnn / "final.nnet", output_directory / "ours", output_directory / "kaldi.nnet"
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
        return Record.load_step(output_directory / "ours", f"train-{kind}").facts["history"][
            "train"
        ][0]

    return compare_update


@pytest.mark.usefixtures("disable_restarts")
@pytest.mark.parametrize(("boost", "drop_frames"), [(0, "false"), (0, "true"), (0.1, "true")])
def test_gradient_equals_nnet_train_mmi_sequential(
    compare_with_kaldi, tmp_path, boost, drop_frames
):
    options = ("--learn-rate=0.05", f"--drop-frames={drop_frames}")
    epoch = compare_with_kaldi("mmi", options, tmp_path, boost)
    assert (epoch["training"]["dropped"] > 0) == (drop_frames == "true")


@pytest.mark.usefixtures("disable_restarts")
@pytest.mark.parametrize("do_smbr", ["true", "false"])
@pytest.mark.parametrize("one_class", ["true", "false"])
def test_gradient_equals_nnet_train_mpe_sequential(
    compare_with_kaldi, tmp_path, do_smbr, one_class
):
    options = ("--learn-rate=0.05", f"--do-smbr={do_smbr}", f"--one-silence-class={one_class}")
    assert 0 < compare_with_kaldi("mpe", options, tmp_path)["training"]["loss"] < 1


@pytest.mark.usefixtures("disable_restarts")
def test_smoothing_adds_a_cross_entropy_step(work_directory, tmp_path):
    data, frames = write_single_utterance_dir(work_directory, tmp_path / "data")
    dnn, ali, lang = (
        work_directory / "exp/dnn",
        work_directory / "exp/dnn_ali",
        work_directory / "data/lang",
    )
    common = ("--precision=fp32", "--learn-rate=0.01")
    for weight in (0, 0.5):
        arguments = (
            data,
            lang,
            dnn,
            ali,
            work_directory / "exp/dnn_denlats",
            tmp_path / str(weight),
        )
        call_senone("train-mmi", *common, "--num-iters=1", "--ce-weight", weight, *arguments)
    options = ("--nnet-init", dnn, "--minibatch-size", frames, "--max-iters=1", "--min-iters=1")
    call_senone("train", *common, *options, data, data, lang, ali, ali, tmp_path / "ce")
    start, plain, smoothed, frame_level = (
        load_model(tmp_path / name).network.layers[0].weight.detach()
        for name in (dnn, "0", "0.5", "ce")
    )
    assert (frame_level - start).abs().max() > 1e-3
    np.testing.assert_allclose(smoothed - plain, 0.5 * (frame_level - start), atol=1e-5)


def test_excessive_learning_rate_restarts_without_validation_data(work_directory, tmp_path):
    data = DataDir(work_directory / "data-fmllr/train")
    data.write_subset(data.utterances_with_features[:20], tmp_path / "data")
    inputs = [
        work_directory / name for name in ("data/lang", "exp/dnn", "exp/dnn_ali", "exp/dnn_denlats")
    ]
    for rate in ("1e-5", "0.8"):
        options = ("--num-iters=1", "--precision=fp32", f"--learn-rate={rate}")
        call_senone("train-mmi", *options, tmp_path / "data", *inputs, tmp_path / rate)
    assert Record.load_step(tmp_path / "0.8", "train-mmi").facts["restart_counts"] == {"train": 1}
    expected, restarted = (load_model(tmp_path / rate).network for rate in ("1e-5", "0.8"))
    torch.testing.assert_close(restarted.state_dict(), expected.state_dict())


def test_mismatched_tree_or_data_raises_an_error(work_directory, tmp_path, capsys):
    arguments = (
        "train-mmi",
        work_directory / "data-fmllr/train",
        work_directory / "data/lang",
        work_directory / "exp/dnn",
    )
    message = run_failing_command(
        capsys,
        *arguments,
        work_directory / "exp/tri1_ali",
        work_directory / "exp/dnn_denlats",
        tmp_path / "a",
    )
    assert "come from different trees" in message
    write_lines(tmp_path / "lats/num_jobs", [1])
    (tmp_path / "lats/lat.1.gz").write_bytes(
        (work_directory / "exp/dnn/decode_dev/lat.1.gz").read_bytes()
    )
    message = run_failing_command(
        capsys, *arguments, work_directory / "exp/dnn_ali", tmp_path / "lats", tmp_path / "a"
    )
    assert "has no lattice" in message


def test_tdnn_validation_loss_falls_under_cross_entropy_and_mmi(work_directory, tmp_path):
    data, lang, ali = (
        work_directory / "data-fmllr/train",
        work_directory / "data/lang",
        work_directory / "exp/dnn_ali",
    )
    shape = ("--tdnn-dilations=1,3", "--tdnn-dim=64", "--tdnn-bottleneck=32", "--hid-layers=0")
    loop = ("--optimiser=adamw", "--step-size=0.003", "--max-iters=2", "--chunk-frames=32")
    call_senone("train", *shape, *loop, "--splice=1", data, data, lang, ali, ali, tmp_path / "ce")
    inputs = (tmp_path / "ce", ali, work_directory / "exp/dnn_denlats", tmp_path / "mmi")
    loop = ("--optimiser=adamw", "--num-iters=1", "--data-cv", data)
    call_senone("train-mmi", *loop, data, lang, *inputs)
    for name, step in (("ce", "train"), ("mmi", "train-mmi")):
        history = Record.load_step(tmp_path / name, step).facts["history"]["train"]
        assert history[-1]["held_out"]["loss"] < history[0]["held_out"]["loss"]
