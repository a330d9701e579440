import json
import os
import shutil

import numpy as np
import pytest

import senone
from steps_py.api.bundle import read_bundle
from steps_py.core.text import read_table, write_lines
from steps_py.frontend.stages import ModelStage, iterate_stages
from steps_py.kaldi.objects import load_floats, save_text_vector
from steps_py.models.checksums import compute_file_digest
from steps_py.models.model import load_model
from tests.support import call_senone, run_failing_command


def copy_as_nnet1(work_directory, directory):
    """Return a copy of exp/dnn with only nnet1's files, and the flags that describe its input."""
    ignored = shutil.ignore_patterns("model.*", ".senone", "conf", "decode*")
    shutil.copytree(work_directory / "exp/dnn", directory, ignore=ignored)
    return directory, ("--gmm", work_directory / "exp/tri3")


@pytest.mark.parametrize("system", ["tri3", "dnn_mmi", "tdnn_crf", "tandem", "subword"])
def test_moved_bundle_gives_the_words_of_decode(
    work_directory, get_bundle, speaker_files, capsys, system
):
    bundle, hypotheses = (
        get_bundle(system),
        read_table(work_directory / f"exp/{system}/decode_dev/hyp.txt"),
    )
    expected_texts = [hypotheses[path.stem] for path in speaker_files]
    with senone.load_model(bundle) as recognizer:
        assert [result.text for result in recognizer.transcribe_files(speaker_files)] == (
            expected_texts
        )

    description = read_bundle(bundle)
    stages = [s for s in iterate_stages(description.front_end) if isinstance(s, ModelStage)]
    directories = [stage.directory for stage in stages]
    directories += [spec.graph_directory for spec in description.searches.values()]
    assert all(directory.is_relative_to(bundle.resolve()) for directory in directories)
    for path in bundle.rglob("*"):
        assert not path.is_symlink()
        if path.is_file():
            assert path.stat().st_nlink == 1
            for outside_directory in (work_directory, bundle.parent):
                assert os.fsencode(outside_directory.name) + b"/" not in path.read_bytes(), path


@pytest.mark.parametrize("system", ["tri3", "tdnn_crf"])
def test_graph_can_be_rebuilt_from_bundle(get_bundle, speaker_files, tmp_path, system):
    bundle = get_bundle(system)
    call_senone("mkgraph", bundle / "lang", bundle / "model", tmp_path)
    assert (tmp_path / "HCLG.fst").read_bytes() == (bundle / "graph/HCLG.fst").read_bytes()
    with senone.load_model(bundle, graph=tmp_path) as recognizer:
        assert recognizer.transcribe_file(speaker_files[0]).words


def test_export_is_resumable_and_protects_foreign_files(work_directory, tmp_path, capsys):
    command = ("export", "--format", "bundle")
    write_lines(tmp_path / "graph/HCLG.fst", ["foreign"])
    assert "graph/HCLG.fst" in run_failing_command(
        capsys, *command, work_directory / "exp/tri2", tmp_path
    )
    assert (tmp_path / "graph/HCLG.fst").read_text() == "foreign\n"

    call_senone(*command, work_directory / "exp/tri2", tmp_path / "bundle")
    call_senone(*command, work_directory / "exp/tri2", tmp_path / "bundle")
    assert "is up to date" in capsys.readouterr().err
    assert str(tmp_path) not in (tmp_path / "bundle/.senone/export-bundle.json").read_text()
    call_senone(*command, work_directory / "exp/tri1", tmp_path / "bundle")
    assert not (tmp_path / "bundle/model/final.mat").exists()


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "message"),
    [
        ("graph/words.txt", "<eps>", "<EPS>", "words.txt is corrupt"),
        ("bundle.json", '"format": 1', '"format": 2', "format 2"),
        ("bundle.json", '"lm_weight"', '"weight"', "lm_weight is missing"),
        ("bundle.json", '"beam": ', '"beam": -', "beam must be"),
        ("bundle.json", '"graph": "graph"', '"graph": "../graph"', "outside the bundle"),
    ],
)
def test_corrupt_bundle_is_refused(get_bundle, tmp_path, name, old_text, new_text, message):
    bundle = shutil.copytree(get_bundle("tri3"), tmp_path / "bundle")
    (bundle / name).write_text((bundle / name).read_text().replace(old_text, new_text))
    with pytest.raises(senone.ModelError, match=message):
        senone.load_model(bundle)


def test_option_with_a_specifier_is_refused(get_bundle, tmp_path):
    bundle = shutil.copytree(get_bundle("tri3"), tmp_path / "bundle")
    write_lines(bundle / "model/cmvn_opts", ["'--utt2spk=ark:cat utt2spk|'"])
    manifest = json.loads((bundle / "bundle.json").read_text())
    manifest["checksums"]["model/cmvn_opts"] = compute_file_digest(bundle / "model/cmvn_opts")
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    with pytest.raises(senone.ModelError, match="--utt2spk"):
        senone.load_model(bundle)


def test_model_whose_gmm_was_retrained_is_refused(work_directory, tmp_path):
    for system in ("dnn", "tri3"):
        ignored = shutil.ignore_patterns("decode*", "log")
        shutil.copytree(work_directory / "exp" / system, tmp_path / system, ignore=ignored)
    shutil.copy(tmp_path / "tri3/final.mdl", tmp_path / "tri3/final.alimdl")
    with pytest.raises(senone.ModelError, match=r"fMLLR of .* has changed"):
        senone.load_model(tmp_path / "dnn")


def test_nnet1_bundle_keeps_prior_counts_and_norm_vars(
    work_directory, speaker_files, tmp_path, capsys
):
    network, flags = copy_as_nnet1(work_directory, tmp_path / "nnet1")
    counts = load_floats(network / "ali_train_pdf.counts") + 1000
    save_text_vector(network / "prior_counts", counts)

    def transcribe_bundle(name):
        call_senone("export", "--format", "bundle", *flags, network, tmp_path / name)
        with senone.load_model(tmp_path / name) as recognizer:
            return recognizer.transcribe_file(speaker_files[0])

    unnormalised = transcribe_bundle("plain")
    np.testing.assert_array_equal(load_model(tmp_path / "plain/model").counts, counts)
    write_lines(network / "norm_vars", ["true"])
    old_style = transcribe_bundle("old_style")
    (network / "norm_vars").unlink()
    write_lines(network / "cmvn_opts", ["--norm-vars=true"])
    with senone.load_model(network, gmm=flags[1]) as recognizer:
        assert recognizer.transcribe_file(speaker_files[0]) == old_style != unnormalised


def test_online_cmvn_opts_is_refused_by_name(work_directory, speaker_files, tmp_path, capsys):
    network, flags = copy_as_nnet1(work_directory, tmp_path / "nnet1")
    write_lines(network / "online_cmvn_opts", ["--cmn-window=600"])
    for command in (
        ("transcribe", *flags, network, speaker_files[0]),
        ("export", "--format", "bundle", *flags, network, tmp_path / "bundle"),
        ("export", "--format", "onnx", network, tmp_path / "onnx"),
    ):
        assert "online_cmvn_opts" in run_failing_command(capsys, *command)


def test_export_refuses_a_front_end_of_the_wrong_dimension(work_directory, tmp_path, capsys):
    network, _ = copy_as_nnet1(work_directory, tmp_path / "nnet1")
    flags = (
        "--graph",
        work_directory / "exp/tri3/graph",
        "--feature-config",
        work_directory / "data/dev/conf/mfcc.conf",
    )
    message = run_failing_command(
        capsys, "export", "--format", "bundle", *flags, network, tmp_path / "bundle"
    )
    assert "gives 13 dimensions, but the model takes 40" in message
    assert not (tmp_path / "bundle/bundle.json").exists()
