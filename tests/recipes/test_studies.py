import gzip
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from steps_py.core.systems import STUDIES
from steps_py.core.text import read_table, write_lines
from steps_py.data.datadir import DataDir
from steps_py.records.record import Record
from steps_py.scoring.layout import BEST_WER
from tests.support import run_senone

ROW_COUNTS = {"pretraining": 6, "depth": 4, "context": 4, "targets": 3, "features": 3, "data": 4}
ROW_COUNTS |= {"noise": 6, "sequence": 5, "bigram": 3}
SMALL_CONFIGS = {
    "study": "hid_dim: 96\nhid_layers: 2\nminibatch_size: 256\noptimiser: adamw\n",
    "study_dbn": "hid_dim: 96\n",
    "study_cnn": "cnn_filters: 8\nhid_dim: 96\nhid_layers: 1\n",
    "decode_study": "beam: 9\nlattice_beam: 2\nmin_active: 20\nmax_active: 100\n",
}


IGNORED_PATTERNS = (
    "subword*",
    "*aebn*",
    "*tandem*",
    "cnn",
    "combined",
    "tri3_bmmi",
    "*tdnn*",
    "dnn_s*",
)


def copy_work_directory(work_directory, destination):
    shutil.copytree(
        work_directory, destination, symlinks=True, ignore=shutil.ignore_patterns(*IGNORED_PATTERNS)
    )
    for name, text in SMALL_CONFIGS.items():
        (destination / f"conf/{name}.yaml").write_text(text)
    return destination


@pytest.fixture(scope="module")
def study_runs(work_directory, tmp_path_factory):
    """Each study's work directory and output. Two run at a time, since each uses one core."""
    directory = tmp_path_factory.mktemp("studies")

    def run_study(name):
        copy = copy_work_directory(work_directory, directory / name)
        arguments = ("run", "--study", name, "--stage=27", "--nj=1", "--work-dir", copy)
        return copy, run_senone(*arguments, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(2) as pool:
        return {name: pool.submit(run_study, name) for name in STUDIES}


@pytest.mark.parametrize("name", STUDIES)
def test_study_tabulates_each_configurations_wer(study_runs, name):
    copy, process = study_runs[name].result()
    table = (copy / f"exp/study_{name}/summary.txt").read_text()
    assert table in process.stdout.decode()
    rows = table.splitlines()[3:]
    assert len(rows) == ROW_COUNTS[name]
    assert "% [" in rows[-1]
    study_dir = copy / f"exp/study_{name}"
    record = Record.load_step(study_dir, "study")
    decode_dirs = record.get_input_paths(study_dir)[: 2 * len(rows)]
    assert [path.name for path in decode_dirs] == ["decode_dev", "decode_test"] * len(rows)
    expected_rates = [(path / BEST_WER).read_text().split()[1] for path in decode_dirs]
    assert [rate for row in rows for rate in re.split(" {2,}", row)[1:3]] == expected_rates
    if name == "sequence":
        # On so little data, joint training may keep its initial weights as the best.
        records = [Record.load_step(path.parent, "train-joint") for path in decode_dirs[2:8:2]]
        parts = ["weights", "transitions", "lm"]
        assert [record.settings["learn"] for record in records] == [parts[:1], parts[:2], parts]
    else:
        # An option that had no effect would give two configurations the same lattices.
        lattices = {gzip.decompress((path / "lat.1.gz").read_bytes()) for path in decode_dirs}
        assert len(lattices) == len(decode_dirs)
    assert f"<h2>Study: {name}</h2>" in (copy / "report.html").read_text()


def test_extra_audio_is_used_in_pretraining(work_directory, tmp_path_factory, tmp_path):
    copy = copy_work_directory(work_directory, tmp_path_factory.mktemp("extra") / "copy")
    for name, path in list(read_table(copy / "data/train/wav.scp").items())[:12]:
        (tmp_path / "a speaker").mkdir(exist_ok=True)
        shutil.copyfile(path, tmp_path / "a speaker" / f"{name}.wav")
    write_lines(tmp_path / "notes.txt", ["not audio"])
    before = (copy / "exp/dbn/model.safetensors").read_bytes()
    stages = ("--stage=9", "--stop-stage=9", "--systems=dnn")
    run_senone("run", *stages, "--extra-audio", tmp_path, "--work-dir", copy)
    assert len(DataDir(copy / "data-fmllr/extra").utterances_with_features) == 12
    assert Record.load_step(copy / "exp/dbn", "pretrain-dbn").settings["extra_data"]
    assert (copy / "exp/dbn/model.safetensors").read_bytes() != before
