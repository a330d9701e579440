"""The commands of docs/kaldi-setups.md, in a setup that has nothing but Kaldi's files."""

import hashlib
import re
import shutil
import sysconfig

import pytest

from steps_py.core.text import read_table, write_lines, write_table
from steps_py.kaldi.execution.tools import build_search_path
from tests.support import ROOT, call_senone, run_failing_command, run_kaldi, run_program, run_senone

SMALL_CONFIGS = {
    "dbn": ["nn_depth: 2", "hid_dim: 128"],
    "dnn": ["max_iters: 5", "optimiser: adamw", "step_size: 0.003", "minibatch_size: 256"],
    "denlats": ["beam: 9", "lattice_beam: 4"],
    "decode_gmm": ["beam: 11", "lattice_beam: 3", "max_active: 1500"],
    "decode_dnn": ["beam: 11", "lattice_beam: 3", "max_active: 1500"],
    "mmi": ["num_iters: 1"],
}


def compute_digests(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def write_small_configs(work_dir):
    for name, lines in SMALL_CONFIGS.items():
        write_lines(work_dir / f"conf/{name}.yaml", lines)


@pytest.fixture(scope="module")
def kaldi_setup(work_directory, tmp_path_factory):
    """The demo's GMMs without our records, and with paths relative to s5/, as Kaldi's may be."""
    s5 = tmp_path_factory.mktemp("setup") / "s5"
    skipped = shutil.ignore_patterns(".senone", "penalty_*", "conf")
    for name in ("data", "exp/tri1_ali", "exp/tri3", "exp/tri3_ali"):
        shutil.copytree(work_directory / name, s5 / name, ignore=skipped)
    shutil.copytree(work_directory / "data/train/conf", s5 / "conf")
    shutil.copytree(work_directory / "data/train/conf", s5 / "data/train/conf")
    shutil.copytree(work_directory / "data/dev/conf", s5 / "data/dev/conf")
    for index in s5.glob("data/*/*.scp"):
        index.write_text(index.read_text().replace(f"{work_directory}/", ""))
    return s5


@pytest.fixture(scope="module")
def documented_output(kaldi_setup):
    """The standard output of the commands of docs/kaldi-setups.md."""
    before = compute_digests(kaldi_setup)
    write_small_configs(kaldi_setup / "senone")
    page = (ROOT / "docs/kaldi-setups.md").read_text()
    script = "\n".join(re.findall(r"```bash\n(.*?)```", page, re.S))
    path = f"{sysconfig.get_path('scripts')}:{build_search_path()}"
    process = run_program("bash", "-euo", "pipefail", "-c", script, cwd=kaldi_setup, PATH=path)
    after = compute_digests(kaldi_setup)
    assert {name: after[name] for name in before} == before
    assert not [name for name in after.keys() - before if name.is_relative_to(kaldi_setup / "data")]
    return process.stdout.decode()


def parse_wer(output, system):
    return float(re.search(rf"^{system} +([\d.]+)", output, re.M)[1])


def test_documented_commands_train_and_report_wers(documented_output):
    assert (
        max(parse_wer(documented_output, name) for name in ("tri3", "dnn", "my_dnn", "my_dnn_mmi"))
        < 60
    )
    assert re.search(r"Relative change [-+][\d.]+% \[", documented_output)


def test_transcribe_and_ctm_match_decoded_hypotheses(kaldi_setup, documented_output):
    hypotheses = read_table(kaldi_setup / "exp/my_dnn/decode_dev/hyp.txt")
    timed_words = {}
    for line in (kaldi_setup / "exp/my_dnn/decode_dev/dev.ctm").read_text().splitlines():
        name, _, start, _, word, confidence = line.split()
        assert 0 < float(confidence) <= 1
        timed_words.setdefault(name, []).append((float(start), word))
    assert {
        name: " ".join(w for _, w in sorted(words)) for name, words in timed_words.items()
    } == hypotheses
    transcripts = [line.split() for line in documented_output.splitlines()[-3:]]
    assert [words[0] for words in transcripts] == list(hypotheses)[:3]
    assert all(len(words) > 2 for words in transcripts)


def test_nnet3_export_decodes_to_identical_wer(kaldi_setup, documented_output, monkeypatch):
    monkeypatch.chdir(kaldi_setup)
    (kaldi_setup / "exp/my_nnet3/decode_dev").mkdir()
    shutil.copy("exp/my_nnet3/lat.gz", "exp/my_nnet3/decode_dev/lat.1.gz")
    write_lines(kaldi_setup / "exp/my_nnet3/decode_dev/num_jobs", [1])
    call_senone("score", "data/dev", "exp/tri3/graph", "exp/my_nnet3/decode_dev")
    call_senone(
        "decode", "--precision=fp32", "exp/tri3/graph", "fmllr/dev", "exp/my_dnn/decode_fp32"
    )
    nnet3_wer, senone_wer = (
        (kaldi_setup / name / "scoring_kaldi/best_wer").read_text().split()[1]
        for name in ("exp/my_nnet3/decode_dev", "exp/my_dnn/decode_fp32")
    )
    assert nnet3_wer == senone_wer


def test_lattice_index_matches_denominator_lattice_archives(kaldi_setup, documented_output):
    denlats = kaldi_setup / "exp/my_dnn_denlats"
    expected_lattices = run_kaldi("gzip", "-dc", denlats / "lat.1.gz", denlats / "lat.2.gz")
    assert run_kaldi("lattice-copy", f"scp:{denlats / 'lat.scp'}", "ark:-") == expected_lattices


def test_local_score_script_receives_kaldi_arguments(
    kaldi_setup, documented_output, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "local/score.sh", ["#!/bin/sh", 'echo "$@" > called'])
    (tmp_path / "local/score.sh").chmod(0o755)
    words = [kaldi_setup / "exp/tri3/graph", kaldi_setup / "fmllr/dev", tmp_path / "decode"]
    call_senone(
        "decode", "--srcdir", kaldi_setup / "exp/my_nnet1", "--scoring-opts", "--min-lmwt 4", *words
    )
    assert (tmp_path / "called").read_text() == f"--min-lmwt 4 {words[1]} {words[0]} {words[2]}\n"
    assert not list(tmp_path.glob("decode/wer_*"))


def test_kaldi_recipe_builds_graph_for_delta_gmm_under_launcher(kaldi_setup, launcher):
    write_small_configs(kaldi_setup / "deltas")
    words = ("--data=data", "--lang=data/lang", "--ali=exp/tri1_ali", "--work-dir=deltas")
    shutil.copy(launcher, kaldi_setup / "run.pl")
    table = run_senone(
        "run", "kaldi", *words, "--cmd=./run.pl --mem 1G", cwd=kaldi_setup
    ).stdout.decode()
    assert max(parse_wer(table, name) for name in ("tri1", "dnn", "dnn_mmi")) < 70
    assert (kaldi_setup / "deltas/exp/dnn/decode_dev/log/decode.launcher.log").exists()


@pytest.mark.parametrize(
    "option", ["--nnet-proto=x", "--network-type=lstm", "--scheduler-opts=--x 1"]
)
def test_unsupported_options_are_refused_by_name(capsys, option):
    assert option.split("=")[0] in run_failing_command(capsys, "train", option, *"abcdef")


def test_results_pairs_kaldi_decodes_and_marks_biased_wers(tmp_path, capsys):
    def write_wer_file(path, errors, ending=""):
        write_lines(
            tmp_path / path, [f"%WER 0 [ {errors} / 100, 0 ins, 0 del, {errors} sub ]{ending}"]
        )

    write_wer_file("tri/decode_tg_dev93/wer_10_0.0", 20)
    write_wer_file("tri/decode_tg_dev93/wer_11_0.0", 10)
    write_wer_file("tri/decode_tg_eval92/wer_10_0.0", 5)
    write_wer_file("tri/decode_tg_eval92/wer_11_0.0", 7)
    write_wer_file("chain/tdnn/decode/wer_9", 3, " [PARTIAL]")
    write_table(tmp_path / "tri/decode_unscored/num_jobs", {"1": ""})
    call_senone("results", tmp_path)
    header, *rows = map(str.split, capsys.readouterr().out.splitlines()[2:5])
    assert header[1:8:2] == ["dev93", "test", "eval92", "pooled"]
    assert [row[:5] for row in rows] == [
        ["chain/tdnn", "-", "3.00*!", "-", "-"],
        ["tri_tg", "10.00", "-", "7.00", "8.50"],
    ]


def test_training_set_as_dev_is_rejected(kaldi_setup, tmp_path):
    options = ("--data=data/dev", "--dev=data/dev", "--lang=data/lang", "--gmm=exp/tri3")
    process = run_senone(
        "run", "kaldi", *options, "--work-dir", tmp_path, cwd=kaldi_setup, check=False
    )
    assert process.returncode == 1
    assert b"48 of 48 utterances of data/dev have the same audio" in process.stderr
