"""Work directories and checkpoints that earlier commits write, under the present code."""

import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from steps_py.core.text import read_table
from steps_py.kaldi.best_path import find_best_arcs
from steps_py.kaldi.lattice import read_lattices
from tests.support import ROOT, call_senone, parse_archive, run_program, run_senone

RELEASE, FIRST_FORMAT = "2a5a45f", "71f315b"
GMM_CONFIG = (
    "gaussians: 200\nleaves: 130\niterations: 3\ngrowing_iterations: 1\nrealign_at: [2]\n"
    "adapt_at: [1]\n"
)
SEARCH_CONFIG = "beam: 9\nlattice_beam: 1\nmax_active: 400\n"
CONFIGS = {
    "corpus": "train_speakers: 4\nheld_out_speakers: 1\nutterances: 8\n",
    "mono": "gaussians: 200\niterations: 5\ngrowing_iterations: 3\nrealign_at: [1, 2, 3, 4]\n",
    "tri1": GMM_CONFIG,
    "tri2": GMM_CONFIG,
    "tri3": GMM_CONFIG,
    "hold_out": "cv_percent: 10\n",
    "dbn": "nn_depth: 1\nhid_dim: 64\nsplice: 2\nrbm_frames: 6000\n",
    # Without augmentation, a resumed run depends on the checkpoint alone.
    "dnn": "max_iters: 4\ndecay_iters: 2\nstep_size: 0.01\nminibatch_size: 256\nprecision: fp32\n"
    "optimiser: adamw\nschedule: linear\nhid_layers: 0\n"
    "dropout: 0\nwarp: 0\ntime_mask: 0\nfeature_mask: 0\nstretch: 0\n",
    "decode_gmm": SEARCH_CONFIG,
    "decode_dnn": SEARCH_CONFIG + "precision: fp32\n",
    "score": "min_lmwt: 9\nmax_lmwt: 10\n",
}
RECIPE = ("run", "demo", "--systems", "tri3,dnn", "--nj", 1, "--work-dir", ".")
TRAINING_INPUTS = "data-fmllr/train_tr data-fmllr/train_cv data/lang exp/tri3_ali exp/tri3_ali"
BACKBONE_OPTIONS = {
    "tdnn": "--tdnn-dilations=1,2 --tdnn-channels=4 --tdnn-dim=16 --tdnn-bottleneck=8",
    "cnn": "--cnn-filters=4",
}


def make_training_command(name, options):
    return f"train --config conf/dnn.yaml {options} {TRAINING_INPUTS} models/{name}"


def make_backbone_command(name):
    return make_training_command(name, f"--max-iters=2 {BACKBONE_OPTIONS[name]}")


def make_forward_command(name, archive):
    return f"forward --precision=fp32 models/{name} data-fmllr/dev ark:{archive}"


def write_work_directory(root, commit):
    """Run the code of `commit` in root/commit/work, and return that directory."""
    source_dir, work_dir = root / commit / "source", root / commit / "work"
    source_dir.mkdir(parents=True)
    run_program(
        "tar", "-x", "-C", source_dir, stdin=run_program("git", "archive", commit, cwd=ROOT).stdout
    )
    (work_dir / "conf").mkdir(parents=True)
    for name, text in CONFIGS.items():
        (work_dir / "conf" / f"{name}.yaml").write_text(text)
    # These few small lattices take less time to interpret than their reader takes to compile.
    options = {"cwd": work_dir, "PYTHONPATH": str(source_dir), "NUMBA_DISABLE_JIT": "1"}
    run_senone(*RECIPE, OMP_NUM_THREADS="1", **options)
    if commit == RELEASE:
        commands = [
            *map(make_backbone_command, BACKBONE_OPTIONS),
            *(make_forward_command(name, f"{name}.ark") for name in BACKBONE_OPTIONS),
            *(make_training_command(name, "--dbn exp/dbn") for name in ("complete", "killed")),
        ]
        script = Path(__file__).with_name("train_with_release.py")
        result = run_program(sys.executable, script, *commands, check=False, **options)
        assert result.returncode == -signal.SIGKILL, result.stderr.decode()
    return work_dir


@pytest.fixture(scope="module")
def work_dirs(tmp_path_factory):
    commits, root = (RELEASE, FIRST_FORMAT), tmp_path_factory.mktemp("releases")
    for commit in commits:
        arguments = ("git", "cat-file", "-e", f"{commit}^{{commit}}")
        if not shutil.which("git") or run_program(*arguments, cwd=ROOT, check=False).returncode:
            pytest.skip(f"commit {commit} is not in this clone")
    with ThreadPoolExecutor() as executor:
        paths = executor.map(write_work_directory, [root] * len(commits), commits)
        return dict(zip(commits, paths, strict=True))


def read_wers(work_dir):
    return re.findall(
        r"^(tri3|dnn)\W+([\d.]+)\W+([\d.]+)", (work_dir / "RESULTS").read_text(), re.M
    )


def read_best_path_costs(decode_dir):
    return {
        utterance: lattice.acoustic_costs[find_best_arcs(lattice, 10, 0)].sum()
        for utterance, lattice in read_lattices(decode_dir)
    }


def assert_equal_archives(actual_path, expected_path, tolerance):
    actual, expected = (
        parse_archive(actual_path.read_bytes()),
        parse_archive(expected_path.read_bytes()),
    )
    assert actual.keys() == expected.keys() != set()
    for utterance, scores in expected.items():
        np.testing.assert_allclose(actual[utterance], scores, atol=tolerance)


@pytest.mark.parametrize("commit", [RELEASE, FIRST_FORMAT])
def test_recipe_retrains_nothing_and_reports_the_same_wers(work_dirs, commit):
    work_dir = work_dirs[commit]
    expected_wers = read_wers(work_dir)
    log = run_senone(*RECIPE, cwd=work_dir).stderr.decode()
    # Since 0.4.0, train-lm also reads the lexicon. It rewrites the same ARPA file once.
    allowed_steps = {"score", "draw", "check-leaks"} | (
        {"train-lm"} if commit == FIRST_FORMAT else set()
    )
    assert set(re.findall(r": (\S+) took ", log)) <= allowed_steps
    assert len(expected_wers) == 2
    assert read_wers(work_dir) == expected_wers


@pytest.mark.parametrize("commit", [RELEASE, FIRST_FORMAT])
@pytest.mark.parametrize(
    ("model", "data_root", "config"),
    [("tri3", "data", "decode_gmm"), ("dnn", "data-fmllr", "decode_dnn")],
)
def test_model_decodes_to_the_same_scores(
    work_dirs, tmp_path, monkeypatch, commit, model, data_root, config
):
    monkeypatch.chdir(work_dirs[commit])
    defaults = work_dirs[commit].with_name("source") / "conf" / f"{config}.yaml"
    options = (
        "--config",
        defaults,
        "--config",
        f"conf/{config}.yaml",
        "--nj=1",
        "--skip-scoring=true",
    )
    paths = ("exp/tri3/graph", f"{data_root}/dev", tmp_path)
    call_senone("decode", *options, "--srcdir", f"exp/{model}", *paths)
    expected = read_best_path_costs(Path("exp", model, "decode_dev"))
    assert expected.keys() == read_table(Path("data/dev/text")).keys()
    assert read_best_path_costs(tmp_path) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("commit", [RELEASE, FIRST_FORMAT])
@pytest.mark.parametrize("model", ["tri3", "dnn"])
def test_bundle_gives_the_decoded_words(work_dirs, tmp_path, capsys, commit, model):
    model_dir = work_dirs[commit] / "exp" / model
    audio_paths = read_table(work_dirs[commit] / "data/dev/wav.scp").values()
    call_senone("export", "--format=bundle", model_dir, tmp_path)
    assert (tmp_path / "lang/G.fst").exists()
    call_senone("transcribe", "--precision=fp32", tmp_path, *audio_paths)
    assert capsys.readouterr().out == (model_dir / "decode_dev/hyp.txt").read_text()


@pytest.mark.parametrize("name", BACKBONE_OPTIONS)
def test_backbone_is_up_to_date_and_gives_the_same_scores(work_dirs, monkeypatch, capsys, name):
    monkeypatch.chdir(work_dirs[RELEASE])
    call_senone(*make_backbone_command(name).split())
    assert "is up to date" in capsys.readouterr().err
    call_senone(*make_forward_command(name, f"{name}_now.ark").split())
    assert_equal_archives(Path(f"{name}_now.ark"), Path(f"{name}.ark"), 1e-3)


def test_killed_training_resumes_from_its_checkpoint(work_dirs, monkeypatch, capsys):
    monkeypatch.chdir(work_dirs[RELEASE])
    call_senone(*make_training_command("killed", "--dbn exp/dbn").split())
    log = capsys.readouterr().err
    assert "resuming epoch 2 at batch 3" in log
    assert re.findall(r"epoch (\d+):", log) == ["2", "3", "4"]
    for name in ("complete", "killed"):
        call_senone(*make_forward_command(name, f"{name}.ark").split())
    assert_equal_archives(Path("killed.ark"), Path("complete.ark"), 1e-2)
