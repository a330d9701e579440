"""Runs numbered jobs in parallel, locally or through Slurm or a Kaldi launcher."""

import dataclasses
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.core.machine import count_available_cores
from steps_py.core.progress import Progress
from steps_py.core.text import read_number, split_options
from steps_py.kaldi.execution.pipeline import Pipeline, make_command, make_senone_command
from steps_py.kaldi.execution.process import PipelineProcess, explain_failure, run_pipelines
from steps_py.records.step import Step

CALLER_VARIABLE = "SENONE_CALLER"
MAX_JOB_COUNT = 100_000
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class JobConfig:
    """Job count and launcher. Changing them does not rerun a finished step."""

    nj: int | None = define_option(None, "number of jobs (default: one per core)", least=1)
    cmd: str | None = define_option(None, "'slurm --mem 4G', or a Kaldi launcher such as queue.pl")

    @property
    def launcher(self) -> list[str]:
        return split_options(self.cmd or "", "--cmd")

    @property
    def count(self) -> int:
        return self.nj or count_available_cores()


@dataclass(frozen=True)
class LogProgressMarker:
    """The `pattern` that a job logs once for each of `utterance_count` completed utterances."""

    pattern: bytes
    utterance_count: int

    @classmethod
    def create_for_decoding(cls, utterance_count: int) -> "LogProgressMarker":
        return cls(b"Log-like per frame for utterance", utterance_count)


class Jobs:
    def __init__(self, step: Step, config: JobConfig) -> None:
        self.step, self.config = step, config

    def run_locally(self, name: str, *pipelines: Pipeline) -> None:
        """Run `pipelines` sequentially on this machine, logging to `name`.log."""
        run_pipelines(*pipelines, log=self.step.log_directory / f"{name}.log")

    def run_jobs(
        self, name: str, jobs: Sequence[Pipeline], marker: LogProgressMarker | None = None
    ) -> None:
        logs = [self.step.log_directory / f"{name}.{job}.log" for job in range(1, len(jobs) + 1)]
        for log in logs:
            log.unlink(missing_ok=True)
        if marker is None:
            self._dispatch_jobs(name, jobs, logs, lambda: None)
            return
        with Progress(
            f"{self.step.directory} {name}", marker.utterance_count, "utterances"
        ) as progress:
            next_poll_time = time.monotonic() + 1

            def report_progress() -> None:
                nonlocal next_poll_time
                if time.monotonic() > next_poll_time:
                    completed_count = sum(
                        log.read_bytes().count(marker.pattern) for log in logs if log.exists()
                    )
                    progress.add_completed(completed_count - progress.completed_count)
                    next_poll_time = time.monotonic() + 1

            self._dispatch_jobs(name, jobs, logs, report_progress)

    def _dispatch_jobs(
        self,
        name: str,
        jobs: Sequence[Pipeline],
        logs: list[Path],
        report_progress: Callable[[], None],
    ) -> None:
        if not self.config.launcher:
            _run_local_jobs(list(zip(jobs, logs, strict=True)), report_progress)
            return
        launcher, *options = self.config.launcher
        if launcher == "slurm":
            from steps_py.kaldi.execution.slurm import run_on_slurm

            directory = self.step.scratch_directory / "slurm"
            run_on_slurm(
                options, name, list(zip(jobs, logs, strict=True)), directory, report_progress
            )
            return
        launcher_log = self.step.log_directory / f"{name}.launcher.log"
        launcher_log.unlink(missing_ok=True)
        try:
            _run_local_jobs(
                [(self._make_launcher_command(name, jobs), launcher_log)], report_progress
            )
        except SenoneError:
            for log in logs:
                if log.exists() and b"senone job:" in log.read_bytes():
                    raise SenoneError(explain_failure(log)) from None
            raise

    def _make_launcher_command(self, name: str, jobs: Sequence[Pipeline]) -> Pipeline:
        """Return the launcher command for `jobs`, which are serialised to a plan file.

        Kaldi's launchers pass their arguments to a shell, and substitute every occurrence of JOB.
        """
        plan = (self.step.scratch_directory / f"{name}.json").absolute()
        content = {"directory": os.getcwd(), "jobs": [dataclasses.asdict(job) for job in jobs]}
        plan.write_text(json.dumps(content), encoding="utf-8")
        # The user's path.sh and conf/slurm.conf are in the recipe caller's working directory.
        caller_directory = os.environ.get(CALLER_VARIABLE, os.getcwd())
        log = os.path.relpath(self.step.log_directory / f"{name}.JOB.log", caller_directory)
        if log.count("JOB") > 1 or not re.fullmatch(r"[\w./+,=@-]+", log):
            raise SenoneError(
                f"Kaldi's launchers would corrupt the path {log}; it must not contain JOB, "
                "or characters other than letters, digits and _./+,=@-"
            )
        self.step.log_directory.mkdir(parents=True, exist_ok=True)
        worker = make_senone_command("job", os.fsencode(plan).hex(), "JOB").commands[0]
        launcher = [
            *self.config.launcher,
            f"JOB=1:{len(jobs)}",
            log,
            *map(str, worker),
        ]
        return make_command(*launcher).with_working_directory(caller_directory)


def run_planned_job(hex_plan: str, job: int) -> None:
    """Run the 1-based `job` of the plan file at the hex-encoded path `hex_plan`.

    The log is copied to standard error, which the launcher captures.
    """
    plan = json.loads(Path(os.fsdecode(bytes.fromhex(hex_plan))).read_bytes())
    os.chdir(plan["directory"])
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log.tmp")
        try:
            run_pipelines(Pipeline.from_dict(plan["jobs"][job - 1]), log=log)
        finally:
            sys.stderr.buffer.write(log.read_bytes())


def _run_local_jobs(
    pending_jobs: list[tuple[Pipeline, Path]], report_progress: Callable[[], None]
) -> None:
    running_jobs: list[PipelineProcess] = []
    with ExitStack() as stack:
        while pending_jobs or running_jobs:
            while pending_jobs and len(running_jobs) < count_available_cores():
                running_jobs.append(stack.enter_context(PipelineProcess(*pending_jobs.pop(0))))
            time.sleep(_POLL_SECONDS)
            for job in [job for job in running_jobs if job.is_finished()]:
                job.check_exit_status()
                running_jobs.remove(job)
            report_progress()


def list_job_files(directory: Path, pattern: str) -> list[Path]:
    """Return one path in `directory` for each job in num_jobs, by a `pattern` like `ali.{}.gz`."""
    count_file = directory / "num_jobs"
    count = read_number(count_file) if count_file.exists() else 0
    if not 0 < count <= MAX_JOB_COUNT:
        raise SenoneError(
            f"{directory} has no num_jobs with the count of its {pattern.format('*')} files"
        )
    paths = [directory / pattern.format(job) for job in range(1, count + 1)]
    for path in paths:
        if not path.exists():
            raise SenoneError(f"{path} is missing, but {count_file} specifies {count} jobs")
    return paths
