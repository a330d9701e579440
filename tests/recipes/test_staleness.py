"""A finished work directory after edits and moves: rows are current, or named as out of date."""

import shutil

import pytest

from steps_py.core.text import read_table, write_table
from steps_py.records.record import Record
from steps_py.records.staleness import find_stale_reason
from tests.support import ALL_SYSTEMS, call_senone, run_senone


def run_demo(work_directory, *options):
    """Return the directories in which a step ran."""
    log = run_senone("run", "demo", "--work-dir", work_directory, *options).stderr.decode()
    lines = (line for line in log.splitlines() if " took " in line and "draw" not in line)
    return {line.split(":")[0] for line in lines}


def list_stale_reasons(work_directory):
    cache = {}
    return {
        path.parent.name: reason
        for path in work_directory.glob("exp/*/decode_test")
        if (reason := find_stale_reason(path, cache))
    }


@pytest.fixture
def copy(work_directory, tmp_path):
    return shutil.copytree(work_directory, tmp_path / "copy", symlinks=True)


def test_moved_work_directory_keeps_its_rows_and_runs_no_step(copy, tmp_path):
    options = "--systems", ALL_SYSTEMS, "--nj", 1
    assert run_demo(copy, *options) == set()
    results = (copy / "RESULTS").read_text()
    (tmp_path / "deeper").mkdir()
    moved = copy.rename(tmp_path / "deeper/it moved")
    for name in ("exp/tri3_ali/ali.1.gz.bak", "exp/tri3_ali/todo.txt", "data/lang/phones/x~"):
        (moved / name).write_text("unrelated")
    assert list_stale_reasons(moved) == {}
    assert run_demo(moved, *options) == set()
    assert (moved / "RESULTS").read_text() == results
    for index in moved.rglob("*.scp"):
        assert "it moved" in index.read_text().splitlines()[0]


def test_changed_audio_makes_rows_stale(copy):
    first, second, *_ = sorted(copy.glob("data/audio/test*"))
    second.rename(first)
    reasons = list_stale_reasons(copy)
    assert len(reasons) == len(list(copy.glob("exp/*/decode_test")))
    assert reasons["dnn_mmi"] == f"{first} has changed"


def test_deleted_audio_leaves_rows_current(copy):
    run_demo(copy, "--stop-stage", 0)
    shutil.rmtree(copy / "data/audio")
    assert list_stale_reasons(copy) == {}


def test_only_a_config_change_that_affects_a_step_makes_it_stale(copy):
    config = copy / "conf/smbr.yaml"
    config.write_text("# A comment, a default, and an option that is no setting.\n")
    with config.open("a") as file:
        file.write("num_iters: 1\nseed: 777\nthreads: 1\n")
    assert list_stale_reasons(copy) == {}
    config.write_text("num_iters: 2\n")
    assert list_stale_reasons(copy) == {"dnn_smbr": f"{config} has changed"}
    config.unlink()
    assert list_stale_reasons(copy).keys() == {"dnn_smbr"}
    (copy / "conf/mfcc.conf").write_text("--num-ceps=12\n")
    assert list_stale_reasons(copy)["mono"] == f"{copy / 'conf/mfcc.conf'} has changed"


def test_changed_manifest_makes_the_imported_sets_stale(work_directory, tmp_path):
    audio, text = (read_table(work_directory / "data/dev" / name) for name in ("wav.scp", "text"))
    rows = [f"{audio[name]}\t{text[name]}\t{name.split('-')[0]}\n" for name in audio]
    (manifest := tmp_path / "all.tsv").write_text("".join(rows))
    run_senone(
        "run", "custom", "--corpus", manifest, "--work-dir", tmp_path / "w", "--stop-stage=0"
    )
    call_senone("train-lm", tmp_path / "w/data/test/text", tmp_path / "lm")
    assert find_stale_reason(tmp_path / "lm", {}) is None
    manifest.write_text("".join(rows[1:]))
    assert find_stale_reason(tmp_path / "lm", {}) == f"{manifest} has changed"


def test_corrected_transcript_is_kept_and_rescored(copy):
    text = read_table(copy / "data/test/text")
    corrected = text | {min(text): "never said at all"}
    write_table(copy / "data/test/text", corrected)
    assert run_demo(copy, "--systems", "mono") >= {"exp/mono/decode_test"}
    assert read_table(copy / "data/test/text") == corrected
    assert read_table(copy / "exp/mono/decode_test/scoring_kaldi/test_filt.txt") == corrected
    assert "mono" not in list_stale_reasons(copy)


def test_training_under_a_launcher_gets_the_recipes_settings(copy, launcher):
    """The launcher passes on no variable, and the job's record still names the config files."""
    expected = Record.load_step(copy / "exp/dbn", "pretrain-dbn")
    shutil.rmtree(copy / "exp/dbn")
    options = "--systems=dnn", "--stage=9", "--stop-stage=9", "--train-cmd", launcher
    run_senone("run", "demo", "--work-dir", ".", *options, cwd=copy)
    record = Record.load_step(copy / "exp/dbn", "pretrain-dbn")
    assert (copy / "exp/dbn/log/pretrain-dbn.launcher.log").exists()
    assert (record.settings, record.configs) == (expected.settings, expected.configs)
