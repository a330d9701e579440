"""Signals, full disks, moved directories, and irregular or corrupt data."""

import gzip
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile

from steps_py.core.text import read_table, write_lines, write_table
from steps_py.data.datadir import DataDir
from steps_py.gmm import workspace
from steps_py.kaldi.alignments import read_alignments
from steps_py.kaldi.archive import read_matrix_at_offset, write_int_entry
from steps_py.scoring.decodes import read_decode
from tests.support import (
    call_senone,
    parse_archive,
    run_failing_command,
    run_program,
    write_feature_dir,
)

# Signals and resource limits must reach the command itself, and not a client of the fork server.
SENONE = ("env", "TEST_FORK_SERVER=", sys.executable, "-m", "steps_py")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def list_live_processes(session):
    lines = run_program("ps", "-A", "-o", "pid=,stat=").stdout.decode().splitlines()
    pids = []
    for pid, state in map(str.split, lines):
        try:
            pids += [pid] * (state[0] != "Z" and os.getsid(int(pid)) == session)
        except ProcessLookupError:
            continue
    return pids


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_terminates_all_child_processes_of_recipe(tmp_path, number):
    """The children include a pipeline that wav.scp starts."""
    corpus, names = tmp_path / "corpus", ["a", "b", "c"]
    write_table(corpus / "utt2spk", {name: name for name in names})
    write_table(corpus / "text", dict.fromkeys(names, "some words"))
    write_table(
        corpus / "wav.scp", dict.fromkeys(names, f"touch {tmp_path}/begun; sleep 300 | cat |")
    )
    arguments = ("run", "custom", "--corpus", corpus, "--work-dir", tmp_path / "work")
    with subprocess.Popen(
        [*SENONE, *arguments], stderr=subprocess.PIPE, start_new_session=True
    ) as run:
        wait_until((tmp_path / "begun").exists)
        assert len(list_live_processes(run.pid)) > 5
        run.send_signal(number)
        messages = run.communicate()[1]
    wait_until(lambda: not list_live_processes(run.pid))
    assert run.returncode != 0
    assert b"Traceback" not in messages
    assert (b"the same command resumes" in messages) == (number != signal.SIGKILL)


def test_interrupted_gmm_training_resumes_to_identical_model(
    work_directory, tmp_path, monkeypatch, capsys
):
    arguments = ("train-gmm", "--config", work_directory / "conf/tri3.yaml", "--kind=sat", "--nj=2")
    arguments += (
        "--ali",
        work_directory / "exp/tri2_ali",
        work_directory / "data/train",
        work_directory / "data/lang",
    )
    call_senone(*arguments, tmp_path / "unbroken")
    write_job_files = workspace.Workspace.write_job_files

    def interrupt_after_alignment(self, name, log, make):
        paths = write_job_files(self, name, log, make)
        if log == "align":
            raise KeyboardInterrupt
        return paths

    with monkeypatch.context() as patch:
        patch.setattr(workspace.Workspace, "write_job_files", interrupt_after_alignment)
        patch.setattr(workspace, "CHECKPOINT_SECONDS", 0)
        assert "interrupted" in run_failing_command(capsys, *arguments, tmp_path / "broken")
    call_senone(*arguments, tmp_path / "broken")
    assert "resuming after iteration 3" in capsys.readouterr().err
    for name in ("final.mdl", "final.alimdl", "trans.1"):
        assert len({(tmp_path / run / name).read_bytes() for run in ("broken", "unbroken")}) == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_error_is_reported(work_directory, capsys):
    arguments = (
        "forward",
        work_directory / "exp/dnn",
        work_directory / "data-fmllr/dev",
        "ark:/dev/full",
    )
    assert "No space left on device" in run_failing_command(capsys, *arguments)


def test_failed_write_preserves_previous_features(work_directory, tmp_path):
    call_senone("make-feats", work_directory / "data/dev", tmp_path)
    before = (tmp_path / "data/mfcc.1.ark").read_bytes()
    arguments = ("make-feats", "--snr=10", work_directory / "data/dev", tmp_path)
    done = run_program(
        "bash", "-c", 'ulimit -f 20; exec "$@"', "-", *SENONE, *arguments, check=False
    )
    assert (done.returncode, b"Traceback" in done.stderr) == (1, False)
    assert (tmp_path / "data/mfcc.1.ark").read_bytes() == before


def test_moved_directory_updates_feature_paths_without_retraining(work_directory, tmp_path, capsys):
    def build_dbn(root):
        call_senone("make-feats", work_directory / "data/dev", root / "data")
        call_senone("pretrain-dbn", "--nn-depth=1", "--hid-dim=8", root / "data", root / "dbn")
        return capsys.readouterr().err

    build_dbn(tmp_path / "first")
    assert "pretrain-dbn is up to date" in build_dbn(
        (tmp_path / "first").rename(tmp_path / "second")
    )
    assert "/first/" not in "".join(read_table(tmp_path / "second/data/feats.scp").values())


def test_wer_includes_empty_silent_and_short_audio(work_directory, tmp_path):
    data = DataDir(work_directory / "data/dev")
    data.write_subset(
        data.utterances_with_features, tmp_path / "audio", skip=("feats.scp", "cmvn.scp")
    )
    sample_counts = dict(zip(data.utterances_with_features, [0, 16000, 400], strict=False))
    for name, samples in sample_counts.items():
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(samples), 16000)
    paths = {name: tmp_path / f"{name}.wav" for name in sample_counts}
    write_table(tmp_path / "audio/wav.scp", data.read_table("wav.scp") | paths)
    write_table(
        tmp_path / "audio/text", {k: v.swapcase() for k, v in data.read_table("text").items()}
    )
    config = ("--feature-config", work_directory / "data/dev/conf/mfcc.conf", "--nj=99")
    call_senone("make-feats", *config, tmp_path / "audio", tmp_path / "data")
    gmm = work_directory / "exp/tri3"
    call_senone(
        "decode", "--nj=99", "--srcdir", gmm, gmm / "graph", tmp_path / "data", tmp_path / "out"
    )
    actual, baseline = (read_decode(path).total for path in (tmp_path / "out", gmm / "decode_dev"))
    assert actual.word_count == baseline.word_count
    assert baseline.total < actual.total < baseline.word_count / 2
    assert read_table(tmp_path / "out/hyp.txt").keys() == data.utt2spk.keys()


def test_train_and_forward_accept_one_hour_utterance(work_directory, tmp_path):
    source, ali = DataDir(work_directory / "data-fmllr/train"), tmp_path / "ali"
    name, ids = next(read_alignments(work_directory / "exp/tri3_ali"))
    features, copies = (
        read_matrix_at_offset(source.read_table("feats.scp")[name]),
        360_000 // len(ids) + 1,
    )
    data = write_feature_dir(tmp_path / "data", {"hour": np.tile(features, (copies, 1))})
    write_lines(ali / "num_jobs", [1])
    shutil.copy(work_directory / "exp/tri3_ali/final.mdl", ali)
    with gzip.open(ali / "ali.1.gz", "wb", compresslevel=1) as archive:
        write_int_entry(archive, "hour", np.tile(ids, copies))
    small_network = ("--hid-layers=0", "--splice=1", "--optimiser=adamw", "--minibatch-size=2048")
    paths = (data, data, work_directory / "data/lang", ali, ali, tmp_path / "dnn")
    call_senone("train", *small_network, "--max-iters=1", *paths)
    call_senone("forward", tmp_path / "dnn", data, f"ark,scp:{tmp_path / 'ark'},{tmp_path / 'scp'}")
    scores = read_matrix_at_offset(read_table(tmp_path / "scp")["hour"]).reshape(
        copies, len(ids), -1
    )
    assert scores[1].std() > 0.1
    np.testing.assert_allclose(scores[-2], scores[1], atol=0.05)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [(np.ones((50, 20)), "has features of 20 dimensions"), (np.full((50, 13), np.nan), "NaN")],
)
def test_gmm_decode_rejects_incompatible_features_before_search(
    work_directory, tmp_path, capsys, matrix, message
):
    data, gmm = write_feature_dir(tmp_path / "data", {"u": matrix}), work_directory / "exp/tri3"
    run_program(
        "compute-cmvn-stats", f"scp:{data}/feats.scp", f"ark,scp:{data}/cmvn,{data}/cmvn.scp"
    )
    arguments = ("decode", "--srcdir", gmm, gmm / "graph", data, tmp_path / "out")
    assert message in run_failing_command(capsys, *arguments)
    assert not (tmp_path / "out/log").exists()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("decode/num_jobs", b"1", "excludes lat.2.gz"),
        ("decode/num_jobs", "2".encode("utf-16"), "num_jobs is not UTF-8"),
        ("decode/lat.2.gz", b"\x1f\x8b\x08", "lat.2.gz cannot be read"),
        ("data/text", b"The title\n", "in only one of"),
    ],
)
def test_score_rejects_corrupt_inputs(work_directory, tmp_path, capsys, file, content, message):
    ignored = shutil.ignore_patterns(".senone")
    shutil.copytree(work_directory / "exp/tri3/decode_dev", tmp_path / "decode", ignore=ignored)
    shutil.copytree(work_directory / "data/dev", tmp_path / "data", ignore=ignored)
    (tmp_path / file).write_bytes(content)
    arguments = ("score", tmp_path / "data", work_directory / "exp/tri3/graph", tmp_path / "decode")
    assert message in run_failing_command(capsys, *arguments)


def test_score_rejects_mismatched_word_symbol_table(work_directory, tmp_path, capsys):
    gmm, data = work_directory / "exp/mono", work_directory / "data/dev"
    call_senone(
        "decode", "--srcdir", gmm, "--beam=9", "--skip-scoring=true", gmm / "graph", data, tmp_path
    )
    arguments = ("score", data, work_directory / "subword/data/lang_subwords", tmp_path)
    assert "was decoded with" in run_failing_command(capsys, *arguments)


def test_make_feats_reports_truncated_wav(work_directory, tmp_path, capsys):
    data = DataDir(work_directory / "data/dev")
    data.write_subset(data.utterances_with_features[:1], tmp_path)
    (tmp_path / "cut.wav").write_bytes(
        Path(data.read_table("wav.scp")[data.utterances_with_features[0]]).read_bytes()[:9000]
    )
    write_table(tmp_path / "wav.scp", {data.utterances_with_features[0]: tmp_path / "cut.wav"})
    assert "the file is truncated" in run_failing_command(capsys, "make-feats", tmp_path, tmp_path)


def test_train_lm_tolerates_empty_record_and_sentence_markers(tmp_path):
    (tmp_path / "text").write_text("a b\nb\n")
    call_senone("train-lm", tmp_path / "text", tmp_path / "lm")
    expected = (tmp_path / "lm/lm.arpa").read_text()
    (tmp_path / "lm/.senone/train-lm.json").write_text("")
    (tmp_path / "text").write_text("<s> a b </s>\r\n\ufeff<s> b </s>")
    call_senone("train-lm", tmp_path / "text", tmp_path / "lm")
    assert (tmp_path / "lm/lm.arpa").read_text() == expected


def test_sigstop_during_write_preserves_all_scores(work_directory):
    arguments = [
        *SENONE,
        "forward",
        work_directory / "exp/dnn",
        work_directory / "data-fmllr/dev",
        "ark:-",
    ]
    unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, env=unbuffered) as run:
        start = run.stdout.read(100)
        for number in (signal.SIGSTOP, signal.SIGCONT):
            time.sleep(0.1)
            run.send_signal(number)
        assert len(parse_archive(start + run.stdout.read())) == 48
