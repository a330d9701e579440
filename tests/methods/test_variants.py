"""The CNN, cheaper networks, attribute detectors and bottleneck features."""

import numpy as np
import pytest
import torch
from torch.nn.functional import conv1d, max_pool1d

from steps_py.core.text import read_table, write_lines
from steps_py.data.datadir import DataDir
from steps_py.kaldi.alignments import read_alignments
from steps_py.kaldi.transitions import TransitionModel
from steps_py.methods.attributes import read_attributes
from steps_py.models.backbones.base import InputLayout
from steps_py.models.backbones.cnn import Cnn
from steps_py.models.model import load_model
from steps_py.report.insight import plot_first_layer_filters
from tests.support import (
    ROOT,
    call_senone,
    parse_archive,
    run_failing_command,
    run_kaldi,
    run_senone,
)


@pytest.mark.parametrize("shared", [True, False])
def test_cnn_equals_torch_convolution_and_pooling(shared):
    cnn = Cnn(InputLayout(3, 40), bins=20, filters=5, size=6, pool=3, shift=4, shared=shared)
    torch.nn.init.normal_(cnn.bias)
    windows, bands = torch.randn(7, 3, 40), []
    for band in range(4):
        filter_set = 0 if shared else band
        weight, bias = cnn.weight[:, filter_set].view(5, 6, 6), cnn.bias.view(-1, 5)[filter_set]
        maps = conv1d(windows.view(7, 6, 20), weight, bias)
        bands.append(max_pool1d(maps, 3, 4)[:, :, band].relu())
    outputs, _ = cnn(windows.view(1, 7, 120), torch.tensor([7]))
    torch.testing.assert_close(outputs[0], torch.cat(bands, 1))


def test_int8_model_file_is_a_quarter_of_the_size(work_directory):
    sizes = [
        (work_directory / f"exp/{name}/model.safetensors").stat().st_size
        for name in ("dnn_int8", "dnn")
    ]
    assert sizes[0] < 0.3 * sizes[1]
    small, full = (
        load_model(work_directory / "exp" / name).network.layers[0].weight
        for name in ("dnn_int8", "dnn")
    )
    assert ((small - full).abs() <= full.abs().amax(1, keepdim=True) / 253).all()


@pytest.mark.parametrize("system", ["dnn", "cnn", "tdnn_crf"])
def test_report_plots_first_layer_filters(work_directory, system):
    assert plot_first_layer_filters(work_directory / "exp" / system).count(b"<image") >= 8


def test_reported_detector_accuracy_matches_forward_output(work_directory, tmp_path):
    model, ali = work_directory / "exp/attributes", work_directory / "exp/tri3_ali_dev"
    call_senone("forward", model, work_directory / "data-fmllr/dev", f"ark:{tmp_path / 'ark'}")
    posteriors, alignments = (
        parse_archive((tmp_path / "ark").read_bytes()),
        dict(read_alignments(ali)),
    )
    names, targets = read_attributes(ROOT / "conf/attributes.txt", ali / "phones.txt")
    phones = TransitionModel.from_file(ali / "final.mdl").phones[
        np.concatenate(list(alignments.values()))
    ]
    present = targets.numpy()[phones] > 0
    is_correct = (np.concatenate([posteriors[name] for name in alignments]) > 0.5) == present
    rows = [line.split() for line in (model / "summary.txt").read_text().splitlines()[3:]]
    assert [row[0] for row in rows] == names == (model / "attributes.txt").read_text().split()
    detector, majority = np.array([row[1:] for row in rows], float).T
    np.testing.assert_allclose(detector, 100 * is_correct.mean(0), atol=0.15)
    np.testing.assert_allclose(
        majority, 100 * np.maximum(present.mean(0), 1 - present.mean(0)), atol=0.06
    )
    assert detector.mean() > majority.mean() + 3


def test_attribute_table_with_a_missing_phone_raises_an_error(work_directory, tmp_path, capsys):
    write_lines(tmp_path / "table", ["sil silence", "spn"])
    data, ali = work_directory / "data-fmllr/dev", work_directory / "exp/tri3_ali_dev"
    arguments = (
        "train-attributes",
        "--table",
        tmp_path / "table",
        data,
        data,
        ali,
        ali,
        tmp_path / "a",
    )
    assert "has no line for these phones" in run_failing_command(capsys, *arguments)


@pytest.mark.parametrize("system", ["aebn", "tandem"])
def test_bottleneck_features_equal_nnet_forward(work_directory, tmp_path, system):
    model, data = work_directory / f"exp/{system}_nnet", work_directory / "data-fmllr/dev"
    call_senone(
        "make-bn-feats", "--precision=fp32", tmp_path / "bn", data, model, tmp_path, tmp_path
    )
    run_kaldi("nnet-copy", "--remove-last-components=4", model / "final.nnet", tmp_path / "nnet")
    transform = f"--feature-transform={model}/final.feature_transform"
    expected = parse_archive(
        run_kaldi("nnet-forward", transform, tmp_path / "nnet", f"scp:{data}/feats.scp", "ark:-")
    )
    actual = parse_archive(run_kaldi("copy-feats", f"scp:{tmp_path}/bn/feats.scp", "ark:-"))
    assert DataDir(tmp_path / "bn", "cmvn.scp", "text").utterances_with_features == list(expected)
    for name, matrix in expected.items():
        assert matrix.shape[1] == 40
        np.testing.assert_allclose(actual[name], matrix, atol=0.02 * np.ptp(matrix))


def test_bottleneck_gmm_transcripts_match_its_decode(work_directory):
    names = next(iter(read_table(work_directory / "data/dev/spk2utt").values())).split()
    files = [read_table(work_directory / "data/dev/wav.scp")[name] for name in names]
    lines = (
        run_senone("transcribe", work_directory / "exp/aebn_sat", *files)
        .stdout.decode()
        .splitlines()
    )
    decoded = read_table(work_directory / "exp/aebn_sat/decode_dev/hyp.txt")
    assert (
        np.mean(
            [line.partition(" ")[2] == decoded[n] for line, n in zip(lines, names, strict=True)]
        )
        > 0.6
    )
