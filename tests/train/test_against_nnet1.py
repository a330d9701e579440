"""Our steps and nnet1's programs, on the same network and data."""

import numpy as np
import pytest

from steps_py.kaldi.nnet1 import read_nnet1
from steps_py.models.model import load_model
from tests.support import (
    call_senone,
    compute_weight_changes,
    parse_archive,
    run_kaldi,
    run_senone,
    write_single_utterance_dir,
)


@pytest.mark.parametrize("activation", ["Sigmoid", "Tanh"])
def test_cross_entropy_update_equals_nnet_train_frmshuff(work_directory, tmp_path, activation):
    data, frames = write_single_utterance_dir(work_directory, tmp_path / "data")
    ali, start = work_directory / "exp/tri3_ali", tmp_path / "start.nnet"
    transform = work_directory / "exp/dbn/final.feature_transform"
    inputs, pdfs = (
        read_nnet1(transform)[0].outputs,
        load_model(work_directory / "exp/dnn").network.out_features,
    )
    prototype = f"""<NnetProto>
        <AffineTransform> <InputDim> {inputs} <OutputDim> 32 <ParamStddev> 0.05 <BiasMean> 0
        <{activation}> <InputDim> 32 <OutputDim> 32
        <AffineTransform> <InputDim> 32 <OutputDim> {pdfs} <BiasLearnRateCoef> 0.1
        <Softmax> <InputDim> {pdfs} <OutputDim> {pdfs}
        </NnetProto>"""
    lines = "\n".join(line.strip() for line in prototype.splitlines())
    run_kaldi("nnet-initialize", "-", start, stdin=lines.encode())

    labels = run_kaldi("gzip", "-dc", ali / "ali.1.gz")
    labels = run_kaldi("ali-to-pdf", ali / "final.mdl", "ark:-", "ark:-", stdin=labels)
    options = [f"--minibatch-size={frames}", "--learn-rate=0.008", "--l2-penalty=0.001"]
    options.append(f"--feature-transform={transform}")
    run_kaldi(
        *("nnet-train-frmshuff", *options, f"scp:{data / 'feats.scp'}", "ark:-"),
        *(start, tmp_path / "kaldi.nnet"),
        stdin=run_kaldi("ali-to-post", "ark:-", "ark:-", stdin=labels),
    )
    call_senone(
        *("train", *options, "--nnet-init", start, "--max-iters=1", "--min-iters=1"),
        *(
            "--precision=fp32",
            data,
            data,
            work_directory / "data/lang",
            ali,
            ali,
            tmp_path / "ours",
        ),
    )
    for actual, expected in compute_weight_changes(
        start, tmp_path / "ours", tmp_path / "kaldi.nnet"
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.fixture(scope="module")
def kaldi_scores(work_directory):
    def compute_scores(*options):
        transform = f"--feature-transform={work_directory}/exp/dnn/final.feature_transform"
        arguments = [transform, *options, work_directory / "exp/dnn/final.nnet"]
        return parse_archive(
            run_kaldi(
                "nnet-forward",
                *arguments,
                f"scp:{work_directory}/data-fmllr/dev/feats.scp",
                "ark:-",
            )
        )

    return compute_scores


@pytest.mark.parametrize("output", ["posterior", "log-posterior", "loglike"])
def test_forward_equals_nnet_forward(work_directory, tmp_path, kaldi_scores, output):
    counts = [
        f"--class-frame-counts={work_directory}/exp/dnn/ali_train_pdf.counts",
        "--prior-scale=0.8",
    ]
    options = {
        "posterior": [],
        "log-posterior": ["--apply-log"],
        "loglike": ["--apply-log", *counts],
    }
    call_senone(
        *("forward", "--output", output, "--prior-scale=0.8", "--precision=fp32"),
        *(
            work_directory / "exp/dnn",
            work_directory / "data-fmllr/dev",
            f"ark:{tmp_path / 'ours'}",
        ),
    )
    actual, expected = (
        parse_archive((tmp_path / "ours").read_bytes()),
        kaldi_scores(*options[output]),
    )
    assert list(actual) == list(expected)
    for name, matrix in expected.items():
        unfloored = matrix > -25  # Kaldi adds 1e-20 before the logarithm.
        np.testing.assert_allclose(actual[name][unfloored], matrix[unfloored], atol=1e-4)


def test_bf16_posteriors_on_stdout_approximate_nnet_forward(work_directory, kaldi_scores):
    arguments = (
        "--output=posterior",
        "--precision=bf16",
        work_directory / "exp/dnn",
        work_directory / "data-fmllr/dev",
    )
    actual = parse_archive(run_senone("forward", *arguments, "ark:-").stdout)
    for name, matrix in kaldi_scores().items():
        np.testing.assert_allclose(actual[name], matrix, atol=0.06)
        np.testing.assert_allclose(actual[name].sum(1), 1, atol=1e-4)


def test_dbn_file_and_dbn_directory_give_identical_models(work_directory, tmp_path):
    data, ali = (
        write_single_utterance_dir(work_directory, tmp_path / "data")[0],
        work_directory / "exp/tri3_ali",
    )
    for name, dbn in {
        "a": work_directory / "exp/dbn",
        "b": work_directory / "exp/dbn/2.dbn",
    }.items():
        options = ("--dbn", dbn, "--hid-layers=0", "--max-iters=1")
        call_senone(
            "train", *options, data, data, work_directory / "data/lang", ali, ali, tmp_path / name
        )
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in "ab")
    assert first == second
