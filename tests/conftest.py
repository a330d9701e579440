import fcntl
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import pytest
from hypothesis import settings

from steps_py.core.text import write_lines
from steps_py.records.step import StepSpec, open_step
from tests.support import ALL_SYSTEMS, run_senone

os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# The workers inherit this before they import torch. They already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Kaldi's launchers in brief: replace JOB everywhere, and give the joined words to a shell. Like
# slurm.pl, it drops the environment; two variables are kept for the tests' own set-up.
LAUNCHER = """#!/usr/bin/env bash
[[ $1 == --mem ]] && shift 2
last=${1##*:} log=$2; shift 2; words=$*; status=0
for job in $(seq "$last"); do
  env -i PATH="$PATH" PYTHONPATH="$PYTHONPATH" TEST_FORK_SERVER="$TEST_FORK_SERVER" \\
    bash -c "${words//JOB/$job}" >"${log//JOB/$job}" 2>&1 || status=1
done
exit $status
"""

SMALL_GMM = "leaves: 200\ngaussians: 600\niterations: 8\ngrowing_iterations: 6\nrealign_at: [4]\n"
SMALL_DEMO = {
    "corpus": "train_speakers: 16\nheld_out_speakers: 4\nutterances: 12\n",
    "tri1": SMALL_GMM,
    "tri2": SMALL_GMM,
    "tri3": SMALL_GMM,
    "dbn": "nn_depth: 2\nhid_dim: 128\n",
    "dnn": "max_iters: 8\noptimiser: muon\nstep_size: 0.005\nminibatch_size: 256\n",
    "mmi": "num_iters: 1\n",
    "joint_lats": "acwt: 0.1\nlattice_beam: 4\n",
    "decode_mono": "max_active: 1500\n",
    "decode_gmm": "max_active: 1500\n",
    "decode_dnn": "beam: 11\nlattice_beam: 5\n",
    "cnn": "cnn_filters: 16\nhid_layers: 1\nhid_dim: 128\nmax_iters: 3\n",
    "sparse": "max_iters: 1\n",
    "tandem": "hid_dim: 128\n",
    "attributes": "hid_layers: 2\nhid_dim: 128\nstep_size: 0.004\n",
    "tri3_bmmi": "num_iters: 2\n",
    "smbr": "num_iters: 1\n",
    "dnn_crf": "num_iters: 5\nminibatch_size: 512\nchunk_frames: 32\nleaves: 200\n",
    "tdnn_crf_long": "num_iters: 12\ntdnn_dilations: [1, 1, 2]\n",
    "tdnn_crf": "num_iters: 6\nminibatch_size: 512\nchunk_frames: 32\nleaves: 200\n"
    "tdnn_channels: [8, 8]\ntdnn_dilations: [1, 2]\ntdnn_dim: 128\ntdnn_bottleneck: 64\n",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Schedule the tests so that no worker is idle while the first one builds the shared demo.

    A file's tests stay on one worker, in two groups: with and without the demo.
    """
    groups = {}
    for item in items:
        uses_demo = "work_directory" in getattr(item, "fixturenames", ())
        item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}{'+demo' * uses_demo}"))
        groups.setdefault((uses_demo, item.path), []).append(item)
    independent = [group for (uses_demo, _), group in groups.items() if not uses_demo]
    dependent = [group for (uses_demo, _), group in groups.items() if uses_demo]
    # The recipes' tests take longest, so they must not be left to the end.
    dependent.sort(key=lambda group: group[0].path.parent.name != "recipes")
    items[:] = chain(*dependent[:1], *independent, *dependent[1:])


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Run senone's commands in forks of fork_server/server.py. TEST_FORK_SERVER= disables it."""
    if "TEST_FORK_SERVER" in os.environ:
        yield
        return
    hook_directory = Path(__file__).with_name("fork_server")
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        socket_path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(socket_path)
            listener.listen()
            server = subprocess.Popen(
                [sys.executable, "-P", hook_directory / "server.py", str(listener.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        stack.enter_context(server)
        patch.setenv("PYTHONPATH", str(hook_directory), prepend=os.pathsep)
        patch.setenv("TEST_FORK_SERVER", socket_path)
        yield


@pytest.fixture(scope="session")
def work_directory(tmp_path_factory):
    """A finished small demo with every system, at a path that needs shell quoting.

    All workers share it, so tests must not write to it. With TEST_WORK_ROOT set, it is kept in that
    directory, and later test runs resume it.
    """
    session_root = tmp_path_factory.getbasetemp()
    session_root = session_root.parent if "PYTEST_XDIST_WORKER" in os.environ else session_root
    directory = Path(os.environ.get("TEST_WORK_ROOT", session_root)).absolute() / "it's $a JOB dir"
    with (session_root / "demo_status").open("a+") as status_file:
        fcntl.flock(status_file, fcntl.LOCK_EX)
        if not Path(status_file.name).read_text():
            for name, text in SMALL_DEMO.items():
                write_lines(directory / "conf" / f"{name}.yaml", text.splitlines())
            run_senone("run", "demo", "--work-dir", directory, "--systems", ALL_SYSTEMS, "--nj", 2)
            status_file.write("finished")
    return directory


@pytest.fixture(autouse=True)
def restore_denormals():
    """A command that runs in this process flushes denormal numbers to zero from then on."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture
def step(tmp_path):
    with open_step(StepSpec("test", tmp_path / "step", [])) as opened:
        yield opened


@pytest.fixture
def launcher(tmp_path):
    path = tmp_path / "launcher"
    path.write_text(LAUNCHER)
    path.chmod(0o755)
    return path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape captured binary output, which xdist cannot send as text."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report
