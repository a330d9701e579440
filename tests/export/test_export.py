"""Scores of exported networks in nnet1, nnet3 and ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from steps_py.core.text import read_table, write_lines
from steps_py.data.datadir import DataDir
from steps_py.models.layout import read_decoding_scales
from steps_py.models.model import load_model
from tests.support import call_senone, parse_archive, run_failing_command, run_kaldi

MODEL_OPTIONS = {
    "relu": ["--activation=relu", "--splice=2", "--splice-step=3", "--step-size=0.004"],
    "ivectors": [
        "--activation=tanh",
        "--cmvn-opts=--norm-vars=true",
        "--delta-opts=--delta-order=1",
    ],
    "cnn": [
        "--cnn-filters=3",
        "--cnn-bins=13",
        "--cnn-size=4",
        "--cnn-pool=3",
    ],
    "tdnn": ["--tdnn-dilations=1,3", "--tdnn-dim=20", "--tdnn-bottleneck=12"],
}
MODEL_OPTIONS["crf_ivectors"] = [
    *MODEL_OPTIONS["tdnn"],
    "--tdnn-channels=3,4",
    "--tdnn-bins=7",
    *MODEL_OPTIONS["ivectors"],
]


@pytest.fixture(scope="module", params=MODEL_OPTIONS)
def trained_model(request, work_directory, tmp_path_factory):
    """Return a model, its input features, its i-vector rspecifier if any, and its scores."""
    directory, ali = tmp_path_factory.mktemp("export"), work_directory / "exp/tri3_ali"
    source, data, model = (
        DataDir(work_directory / "data/train"),
        directory / "data",
        directory / "model",
    )
    source.write_subset(source.utterances_with_features[:6], data)
    features, ivectors = run_kaldi("copy-feats", f"scp:{data}/feats.scp", "ark:-"), ""
    if "ivectors" in request.param:
        write_lines(
            directory / "ivectors",
            (f"{u} [ {n} -1 0.5 ]" for n, u in enumerate(source.utterances_with_features[:6])),
        )
        ivectors, statistics = f"ark:{directory}/ivectors", f"scp:{data}/cmvn.scp"
        normalise = ("apply-cmvn", "--norm-vars=true", f"--utt2spk=ark:{data}/utt2spk", statistics)
        features = run_kaldi(*normalise, "ark:-", "ark:-", stdin=features)
        features = run_kaldi("add-deltas", "--delta-order=1", "ark:-", "ark:-", stdin=features)
    layer_options = (
        "--hid-layers=2",
        "--hid-dim=24",
        "--optimiser=adamw",
        "--step-size=0.01",
        "--minibatch-size=128",
    )
    options = (*layer_options, *MODEL_OPTIONS[request.param], "--ivector", ivectors)
    if "crf" in request.param:
        call_senone(
            "train-crf", *options, "--num-iters=4", data, work_directory / "data/lang", ali, model
        )
    else:
        call_senone(
            "train",
            *options,
            "--max-iters=4",
            data,
            data,
            work_directory / "data/lang",
            ali,
            ali,
            model,
        )
    return model, features, ivectors, compute_scores(model, data, ivectors)


def compute_scores(model, data, ivectors):
    call_senone(
        "forward", "--precision=fp32", "--ivector", ivectors, model, data, f"ark:{data}.ark"
    )
    return parse_archive(data.with_suffix(".ark").read_bytes())


def assert_scores_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, matrix in expected.items():
        np.testing.assert_allclose(actual[name], matrix, atol=1e-4)


def test_nnet1_export_round_trip_preserves_scores(trained_model, tmp_path, capsys):
    model, features, ivectors, expected = trained_model
    if load_model(model).network.backbone:
        assert "export to nnet3 or onnx" in run_failing_command(capsys, "export", model, tmp_path)
        return
    call_senone("export", "--format=nnet1", model, tmp_path)
    if ivectors:
        features = run_kaldi("append-vector-to-feats", "ark:-", ivectors, "ark:-", stdin=features)
    options = (
        f"--feature-transform={tmp_path}/final.feature_transform",
        f"--class-frame-counts={tmp_path}/ali_train_pdf.counts",
    )
    arguments = ("nnet-forward", "--apply-log", *options, tmp_path / "final.nnet", "ark:-", "ark:-")
    assert_scores_close(parse_archive(run_kaldi(*arguments, stdin=features)), expected)
    for name in ("final.nnet", "final.feature_transform"):
        run_kaldi("nnet-copy", "--binary=false", tmp_path / name, tmp_path / name)
    assert_scores_close(compute_scores(tmp_path, model.with_name("data"), ivectors), expected)


def test_nnet3_export_preserves_scores(trained_model, tmp_path):
    model, features, ivectors, expected = trained_model
    call_senone("export", "--format=nnet3", model, tmp_path)
    arguments = (
        "--use-priors=true",
        f"--ivectors={ivectors}",
        tmp_path / "final.mdl",
        "ark:-",
        "ark:-",
    )
    stride = f"--frame-subsampling-factor={read_decoding_scales(model).frame_subsampling}"
    actual = parse_archive(run_kaldi("nnet3-compute", stride, *arguments, stdin=features))
    # Without priors, nnet3 assumes uniform ones.
    uniform = (
        0
        if read_decoding_scales(model).prior_scale
        else np.log(load_model(model).network.out_features)
    )
    assert_scores_close({name: matrix - uniform for name, matrix in actual.items()}, expected)


def test_onnx_export_preserves_scores(trained_model, tmp_path):
    model, features, ivectors, expected = trained_model
    call_senone("export", "--format=onnx", model, tmp_path)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    table = parse_archive(run_kaldi("copy-vector", ivectors, "ark:-")) if ivectors else {}
    actual = {
        name: session.run(None, {"features": matrix} | ({"ivector": table[name]} if table else {}))[
            0
        ]
        for name, matrix in parse_archive(features).items()
    }
    assert_scores_close(actual, expected)


def test_ivector_dimension_mismatch_is_rejected(trained_model, tmp_path, capsys):
    model, _, ivectors, _ = trained_model
    data = model.with_name("data")
    write_lines(tmp_path / "ivectors", (f"{name} [ 1 ]" for name in read_table(data / "utt2spk")))
    arguments = ("forward", f"--ivector=ark:{tmp_path}/ivectors", model, data, "ark:/dev/null")
    assert f"takes i-vectors of {3 if ivectors else 0} dimensions" in run_failing_command(
        capsys, *arguments
    )
