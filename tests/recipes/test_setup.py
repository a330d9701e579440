"""run.sh's set-up, in a checkout whose packages come from a local index."""

import shutil
import sys
import zipfile

import pytest

from tests.support import ROOT, run_program, serve_directory


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "check out"
    (directory / "local").mkdir(parents=True)
    for name in ("run.sh", "local/setup.sh", "setup.cfg", "pyproject.toml"):
        shutil.copy(ROOT / name, directory / name)
    (directory / "constraints.txt").write_text("torch==9.0\n")
    (directory / ".python-version").write_text("{}.{}\n".format(*sys.version_info))
    return directory


def run_setup_functions(checkout, script, **variables):
    prelude = 'set -euo pipefail; root=$0 venv=$0/.venv; source "$root/local/setup.sh"; '
    variables |= {"PYTHON": sys.executable, "PIP_CONFIG_FILE": "/dev/null", "PIP_FIND_LINKS": ""}
    return run_program("bash", "-c", prelude + script, checkout, check=False, **variables)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a separate CPU build")
def test_cpu_torch_is_installed_only_without_a_driver_and_if_its_index_has_it(checkout, tmp_path):
    package_directory = tmp_path / "index/torch"
    package_directory.mkdir(parents=True)
    run_program(sys.executable, "-m", "venv", checkout / ".venv")
    with serve_directory(tmp_path / "index") as url:

        def choose_build(has_driver, **variables):
            script = f"has_nvidia_driver() {{ {has_driver}; }}; install_cpu_torch"
            done = run_setup_functions(checkout, script, SENONE_TORCH_INDEX=url, **variables)
            return done.stderr if done.returncode else (checkout / ".venv/.torch-build").read_text()

        assert choose_build("false") == "cuda\n"
        assert b"torch==9.0+cpu is not available" in choose_build("true", SENONE_TORCH="cpu")
        with zipfile.ZipFile(package_directory / "torch-9.0+cpu-py3-none-any.whl", "w") as wheel:
            metadata = "Metadata-Version: 2.1\nName: torch\nVersion: 9.0+cpu\n"
            wheel.writestr("torch-9.0+cpu.dist-info/METADATA", metadata)
            wheel.writestr("torch-9.0+cpu.dist-info/WHEEL", "Wheel-Version: 1.0\n")
            wheel.writestr("torch-9.0+cpu.dist-info/RECORD", "")
        assert choose_build("true") == "cuda\n"
        assert choose_build("false") == "cpu\n"
    assert list(checkout.glob(".venv/lib/*/site-packages/torch-9.0+cpu.dist-info"))


def test_failed_installation_names_the_supported_platforms_and_is_not_marked_ready(checkout):
    done = run_setup_functions(
        checkout, "create_environment", SENONE_TORCH="cuda", PIP_NO_INDEX="true"
    )
    assert done.returncode == 1
    assert b"Wheels exist for Linux with glibc 2.28" in done.stderr
    assert run_setup_functions(checkout, "is_environment_current").returncode == 1


def test_environment_of_another_python_version_is_not_current(checkout):
    run_program(sys.executable, "-m", "venv", "--without-pip", checkout / ".venv")
    script = 'print_environment_key >"$venv/.ready"; is_environment_current'
    assert run_setup_functions(checkout, script).returncode == 0
    (checkout / ".venv/pyvenv.cfg").write_text("version = 3.11.2\n")
    assert run_setup_functions(checkout, script).returncode == 1
