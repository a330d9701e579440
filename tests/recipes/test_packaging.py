import shutil
import sys
import zipfile

import pytest

from tests.support import ROOT, run_program

SHIPPED = ("senone", "steps_py", "conf", "egs", "local")


def test_wheel_contains_all_files_and_runs_outside_checkout(tmp_path):
    source = tmp_path / "source"
    for name in SHIPPED:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run_program(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert expected <= {name.removeprefix("steps_py/recipes/") for name in wheel.namelist()}

    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/corpus.yaml").write_text(
        "train_speakers: 2\nheld_out_speakers: 1\nutterances: 1\n"
    )
    arguments = ("-m", "steps_py", "run", "demo", "--stop-stage=2", "--work-dir=.")
    run_program(sys.executable, *arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert (
        "site/steps_py/recipes/conf" in (tmp_path / "data/dev/.senone/make-feats.json").read_text()
    )
    assert (tmp_path / "data/dev/feats.scp").exists()


@pytest.mark.skipif(not (ROOT / ".venv").exists(), reason="run.sh has not set up this checkout")
def test_path_sh_finds_senone_and_kaldi_from_any_directory(tmp_path):
    script = 'set -eu; source "$0"; command -v senone latgen-faster-mapped'
    paths = (
        run_program("bash", "-c", script, ROOT / "path.sh", cwd=tmp_path)
        .stdout.decode()
        .splitlines()
    )
    assert paths[0] == str(ROOT / ".venv/bin/senone")
    assert paths[1].startswith("/")


def test_commands_without_networks_do_not_import_torch():
    script = "import sys, steps_py.cli.main as m; m.dispatch_command([]); print(*sys.modules)"
    loaded = run_program(sys.executable, "-c", script).stdout.decode().split()
    assert "steps_py.steps.frame_training" in loaded
    assert not {"torch", "numba", "numpy"} & set(loaded)
