import os
import sys
import tempfile
from pathlib import Path

import pytest

from steps_py.core.errors import SenoneError
from steps_py.kaldi.execution.jobs import JobConfig, Jobs
from steps_py.kaldi.execution.pipeline import ProcessSubstitution, make_command
from steps_py.kaldi.execution.process import capture_output, run_pipelines
from tests.support import run_program

FAILING_COMMAND = make_command("copy-feats", "ark:no-such-file", "ark:-")


@pytest.mark.parametrize(
    "pipeline",
    [
        FAILING_COMMAND | make_command("cat"),
        make_command("cat", ProcessSubstitution("", FAILING_COMMAND)),
    ],
)
def test_failing_process_raises_error_with_kaldi_message(tmp_path, pipeline):
    with pytest.raises(SenoneError, match=r"(?s)copy-feats failed: ERROR.*no-such-file.*a\.log"):
        run_pipelines(pipeline, log=tmp_path / "a.log")


def test_sigpipe_in_upstream_process_is_ignored():
    assert capture_output(make_command("yes") | make_command("head", "-n1")) == b"y\n"


def test_arguments_are_not_shell_expanded_and_logged_command_is_rerunnable(tmp_path):
    text = "a b'; $(exit 1) | *"
    pipeline = make_command("cat", ProcessSubstitution("", make_command("echo", text))).redirect_to(
        tmp_path / "o u t"
    )
    run_pipelines(pipeline, log=tmp_path / "a.log")
    assert (tmp_path / "o u t").read_text() == text + "\n"
    (tmp_path / "o u t").unlink()
    run_program("bash", "-c", (tmp_path / "a.log").read_text().removeprefix("# "))
    assert (tmp_path / "o u t").read_text() == text + "\n"


@pytest.fixture(params=["local", "launcher"])
def jobs(request, step, launcher, monkeypatch):
    monkeypatch.chdir(step.directory)
    return Jobs(
        step, JobConfig(cmd=f"{launcher} --mem 1G" if request.param == "launcher" else None)
    )


def test_run_jobs_executes_all_jobs(jobs, tmp_path):
    jobs.run_jobs(
        "echo", [make_command("echo", f"JOB; {n}").redirect_to(tmp_path / str(n)) for n in range(3)]
    )
    assert [(tmp_path / str(n)).read_text() for n in range(3)] == [f"JOB; {n}\n" for n in range(3)]


def test_failed_job_error_names_its_log(jobs):
    with pytest.raises(SenoneError, match=r"(?s)no-such-file.*mixed\.2\.log"):
        jobs.run_jobs("mixed", [make_command("true"), FAILING_COMMAND | make_command("cat")])


@pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="TEST_SLURM=1 allows real Slurm jobs")
def test_slurm_runs_jobs_and_propagates_errors(step):
    jobs = Jobs(step, JobConfig(cmd="slurm --time 5"))
    jobs.run_jobs(
        "ids",
        [
            make_command("printenv", "SLURM_ARRAY_TASK_ID").redirect_to(step.staging_directory / n)
            for n in "ab"
        ],
    )
    assert [(step.staging_directory / name).read_text() for name in "ab"] == ["0\n", "1\n"]
    with pytest.raises(SenoneError, match="copy-feats failed"):
        jobs.run_jobs("fails", [make_command("copy-feats", "ark:nowhere", "ark:-")])
    with pytest.raises(SenoneError, match="Slurm stopped job"):
        jobs.run_jobs("cancelled", [make_command("bash", "-c", "kill -9 $PPID")])
    with pytest.raises(SenoneError, match="Slurm refused"):
        Jobs(step, JobConfig(cmd="slurm --partition none")).run_jobs(
            "refused", [make_command("true")]
        )


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (make_command(sys.executable, "-c", "int('x')"), "ValueError: invalid literal"),
        (make_command("cat", "no-such-file"), "cat: no-such-file: No such file"),
        (make_command("bash", "-c", "kill -9 $$"), "was killed"),
        (make_command("true"), "its input may have been empty"),
    ],
)
def test_error_reports_root_cause_instead_of_downstream_output(source, cause):
    with pytest.raises(SenoneError, match=cause) as raised:
        run_pipelines(source | make_command("copy-feats", "ark:-", "ark:/dev/null"))
    assert "Copied 0" not in str(raised.value)


def test_failure_does_not_name_a_deleted_log():
    with pytest.raises(SenoneError) as raised, tempfile.TemporaryDirectory() as directory:
        run_pipelines(FAILING_COMMAND, log=Path(directory, "a.log"))
    assert "no-such-file" in str(raised.value)
    assert "a.log" not in str(raised.value)
