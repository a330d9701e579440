"""Submits jobs to Slurm as one job array, without Kaldi's slurm.pl."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import submitit

from steps_py.core.errors import SenoneError
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.execution.process import (
    capture_output,
    explain_failure,
    run_on_abort,
    run_pipelines,
)

_POLL_SECONDS = 0.05
_QUERY_INTERVAL_SECONDS = 10


def run_on_slurm(
    options: Sequence[str],
    name: str,
    jobs: list[tuple[Pipeline, Path]],
    submitit_directory: Path,
    report_progress: Callable[[], None],
) -> None:
    """Run `jobs`, each a pipeline and its log path, as a job array with the sbatch `options`.

    submitit's files are written to `submitit_directory`.
    """
    if not shutil.which("sbatch"):
        raise SenoneError("--cmd slurm needs Slurm's sbatch, which is not on PATH")
    logging.getLogger("submitit").setLevel(logging.ERROR)
    executor = submitit.SlurmExecutor(submitit_directory.absolute())
    # Without submitit's limits, the partition's own apply.
    executor.update_parameters(
        job_name=f"senone-{name}",
        time=None,
        use_srun=False,
        additional_parameters=_parse_sbatch_options(options),
    )
    try:
        pending_jobs = executor.map_array(_run_remote_job, *zip(*jobs, strict=True))
    except submitit.core.utils.FailedJobError as error:
        raise SenoneError(f"Slurm refused the jobs: {error.__cause__ or error}") from None
    array_id = pending_jobs[0].job_id.partition("_")[0]
    with run_on_abort(make_command("scancel", array_id)):
        _wait_for_jobs(pending_jobs, array_id, report_progress)


def _parse_sbatch_options(options: Sequence[str]) -> dict[str, str | bool]:
    """Parse sbatch's long `options` into submitit's `additional_parameters`.

    >>> _parse_sbatch_options(["--mem", "4G", "--exclusive", "--gpus=1"])
    {'mem': '4G', 'exclusive': True, 'gpus': '1'}
    """
    parameters: dict[str, str | bool] = {}
    name = None
    for argument in options:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            parameters[name] = value if equals else True
        elif name and parameters[name] is True and not argument.startswith("-"):
            parameters[name] = argument
        else:
            raise SenoneError(f"--cmd slurm accepts only sbatch's long options, not '{argument}'")
    return parameters


def _run_remote_job(job: Pipeline, log: Path) -> str | None:
    """Run `job` on a compute node. Return its error message, or None on success."""
    try:
        run_pipelines(job, log=log)
    except SenoneError as error:
        return str(error)
    return None


def _wait_for_jobs(
    pending_jobs: list[submitit.Job[Any]], array_id: str, report_progress: Callable[[], None]
) -> None:
    """Wait for `pending_jobs` by polling their result files and squeue.

    submitit's own polling requires Slurm's accounting, which many sites do not enable.
    """
    next_query_time, is_dequeued = time.monotonic() + _QUERY_INTERVAL_SECONDS, False
    while pending_jobs:
        time.sleep(_POLL_SECONDS)
        for job in [job for job in pending_jobs if job.paths.result_pickle.exists()]:
            pending_jobs.remove(job)
            try:
                error_message = job.result()
            except submitit.core.utils.UncompletedJobError:
                error_message = _describe_stopped_job(job)
            if error_message:
                raise SenoneError(error_message)
        if pending_jobs and time.monotonic() > next_query_time:
            if is_dequeued:  # One query interval has passed, for the shared file system.
                raise SenoneError(_describe_stopped_job(pending_jobs[0]))
            with suppress(SenoneError):  # The query is retried after the interval.
                queued_ids = capture_output(
                    make_command("squeue", "--me", "--all", "--noheader", "--format=%F")
                )
                is_dequeued = array_id.encode() not in queued_ids.split()
            next_query_time = time.monotonic() + _QUERY_INTERVAL_SECONDS
        report_progress()


def _describe_stopped_job(job: submitit.Job[Any]) -> str:
    log = job.paths.stderr
    return (
        f"Slurm stopped job {job.job_id}: {explain_failure(log) if log.exists() else 'cancelled'}"
    )
