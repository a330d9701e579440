import gzip
import re
import shutil

import numpy as np

from steps_py.core.text import read_table, write_lines, write_table
from steps_py.data.datadir import DataDir
from steps_py.kaldi.alignments import read_alignments
from steps_py.kaldi.archive import read_indexed_matrices
from steps_py.kaldi.objects import load_floats
from steps_py.records.record import Record
from tests.support import (
    call_senone,
    parse_archive,
    run_failing_command,
    run_kaldi,
    run_program,
    write_feature_dir,
)


def test_stored_fmllr_features_equal_kaldis_pipeline(work_directory):
    pipeline = """set -o pipefail; d=data/dev
        apply-cmvn --utt2spk=ark:$d/utt2spk scp:$d/cmvn.scp scp:$d/feats.scp ark:- |
        splice-feats ark:- ark:- | transform-feats exp/tri3/final.mat ark:- ark:- |
        transform-feats --utt2spk=ark:$d/utt2spk \
            'ark:cat exp/tri3/decode_dev/trans.*|' ark:- ark:-"""
    expected = parse_archive(run_program("bash", "-c", pipeline, cwd=work_directory).stdout)
    stored = parse_archive(
        run_kaldi("copy-feats", f"scp:{work_directory / 'data-fmllr/dev/feats.scp'}", "ark:-")
    )
    assert stored.keys() == expected.keys()
    for name, matrix in expected.items():
        np.testing.assert_allclose(stored[name], matrix, atol=0.15)  # They are compressed.


def compute_log_likelihood(work_directory, model, features):
    output = run_program(
        "gmm-acc-stats-ali",
        model,
        features,
        "ark:gzip -dc exp/tri3_ali/ali.*.gz|",
        "-",
        cwd=work_directory,
    )
    return float(re.search(rb"per frame \(Gaussian only\) = (\S+)", output.stderr)[1])


def test_sat_model_has_higher_likelihood_than_alimdl_on_fmllr_features(work_directory):
    features = "scp:data-fmllr/train/feats.scp"
    adapted, unadapted = (
        compute_log_likelihood(work_directory, f"exp/tri3/final.{e}", features)
        for e in ("mdl", "alimdl")
    )
    assert adapted > unadapted + 0.3


def compute_mmi_objective(work_directory, model):
    """Return the per-frame MMI objective, less the constant graph cost of the references."""
    features = "scp:data-fmllr/train/feats.scp"
    lattices = "ark:gzip -dc exp/tri3_denlats/lat.*.gz|"
    rescored = run_program(
        "gmm-rescore-lattice", model, lattices, features, "ark:-", cwd=work_directory
    ).stdout
    arguments = ("--acoustic-scale=0.1", "ark:-", "ark:/dev/null")
    log = run_program("lattice-to-post", *arguments, stdin=rescored).stderr
    denominator = float(re.search(rb"Overall average log-like/frame is (\S+)", log)[1])
    return 0.1 * compute_log_likelihood(work_directory, model, features) - denominator


def test_boosted_mmi_raises_the_mmi_objective(work_directory):
    before, after = (
        compute_mmi_objective(work_directory, f"exp/{n}/final.mdl") for n in ("tri3", "tri3_bmmi")
    )
    assert after > before + 0.0005


def test_training_reaches_target_gaussian_count(work_directory):
    gaussians = Record.load_step(work_directory / "exp/tri2", "train-gmm").facts["parameters"] / 81
    assert 570 <= gaussians <= 630


def test_length_mismatch_within_tolerance_skips_no_utterance(work_directory, tmp_path):
    source = DataDir(work_directory / "data/train")
    source.write_subset(
        source.utterances_with_features, data := tmp_path / "data", skip=["feats.scp"]
    )
    features = dict(read_indexed_matrices(source.path / "feats.scp"))
    sizes = {name: len(features[name]) + index % 9 - 4 for index, name in enumerate(features)}
    resized_features = {name: np.resize(features[name], (size, 13)) for name, size in sizes.items()}
    write_feature_dir(data, resized_features)
    write_table(data / "utt2spk", source.utt2spk)
    options = (
        "--config",
        work_directory / "conf/tri1.yaml",
        "--iterations=2",
        "--growing-iterations=1",
    )
    ali = work_directory / "exp/mono_ali"
    call_senone(
        "train-gmm", *options, "--ali", ali, data, work_directory / "data/lang", tmp_path / "gmm"
    )
    total_occupancy = load_floats(tmp_path / "gmm/final.occs").sum()
    assert round(float(total_occupancy)) == sum(sizes[name] for name, _ in read_alignments(ali))


def test_transforms_of_other_speakers_are_rejected(work_directory, tmp_path, capsys):
    message = run_failing_command(
        capsys,
        *(
            "make-fmllr-feats",
            "--transform-dir",
            work_directory / "exp/tri3/decode_test",
            tmp_path / "new",
        ),
        *(
            work_directory / "data/dev",
            work_directory / "exp/tri3",
            tmp_path / "log",
            tmp_path / "feats",
        ),
    )
    assert "no fMLLR transform for 4 speakers" in message


def test_gmm_mmi_counts_missing_lattices(work_directory, tmp_path, capsys):
    lattice_dir = shutil.copytree(work_directory / "exp/tri3_denlats", tmp_path / "lattices")
    write_lines(tmp_path / "subset", list(read_table(work_directory / "data/train/utt2spk"))[::2])
    for path in lattice_dir.glob("lat.*.gz"):
        options = (f"--include={tmp_path / 'subset'}", "--ignore-missing")
        lattices = gzip.decompress(path.read_bytes())
        subset = run_kaldi("lattice-copy", *options, "ark:-", "ark:-", stdin=lattices)
        path.write_bytes(gzip.compress(subset, 1))
    inputs = (
        work_directory / "data/train",
        work_directory / "data/lang",
        work_directory / "exp/tri3_ali",
    )
    message = run_failing_command(capsys, "train-gmm-mmi", *inputs, lattice_dir, tmp_path / "model")
    assert "96 of 192 utterances" in message
