"""Runs a training step in this process, under a launcher, or as several ranks."""

import dataclasses
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from steps_py.core.config import format_flags, format_value
from steps_py.core.errors import SenoneError
from steps_py.core.machine import count_available_cores
from steps_py.kaldi.execution.jobs import JobConfig, Jobs
from steps_py.kaldi.execution.pipeline import make_senone_command
from steps_py.records.backup import OVERWRITE
from steps_py.records.record import RECORD_DIR
from steps_py.records.step import Step, StepSpec, StepStatus, check_step, run_step
from steps_py.steps.settings import LaunchConfig, TrainingSettings

if TYPE_CHECKING:
    from steps_py.kernels.device import DeviceContext
    from steps_py.models.inputs import IvectorTable


TrainFunction = Callable[[Step, "DeviceContext", "IvectorTable"], None]


def run_training_step(
    spec: StepSpec,
    train: TrainFunction,
    input_arguments: Sequence[Path],
    settings: TrainingSettings,
) -> StepStatus:
    """Run `train` as the step `spec`, in the processes that `settings.launch` specifies.

    Other processes get the command `spec.name`, with `input_arguments` and `spec.directory` as
    its positional arguments, and `settings` serialised as its flags.
    """
    ivectors, compute, launch = settings.ivectors, settings.compute, settings.launch

    def write_outputs(step: Step) -> None:
        from steps_py.kernels.device import configure_process
        from steps_py.models.inputs import IvectorTable

        train(step, configure_process(compute), IvectorTable(ivectors.ivector))

    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from steps_py.train.distributed import open_shared_step

        return run_step(spec, write_outputs, open_shared_step)
    if not launch.cmd and launch.ranks == 1:
        return run_step(spec, write_outputs)

    status = run_step(spec, Step.delegate_outputs)
    if status is StepStatus.COMPLETED:
        arguments = [
            *format_flags(dataclasses.replace(settings, launch=LaunchConfig())),
            f"--overwrite={format_value(OVERWRITE.get())}",
            *map(str, ["--", *input_arguments, spec.directory]),
        ]
        if launch.cmd:
            _run_under_launcher(spec, launch.cmd, [f"--ranks={launch.ranks}", *arguments])
        else:
            _run_under_torchrun(spec, launch.ranks, arguments)
        check_step(spec)  # Adds the config files, which the other processes did not read.
    return status


def _run_under_launcher(spec: StepSpec, cmd: str, arguments: Sequence[str]) -> None:
    """Submit the step as one job, which may use all the threads that the launcher gives it."""
    with tempfile.TemporaryDirectory(dir=spec.directory / RECORD_DIR) as temporary_directory:
        scratch = Path(temporary_directory)
        step = Step(spec.directory, scratch, scratch, scratch, spec.directory / "log")
        job = make_senone_command(spec.name, *arguments).with_all_threads()
        Jobs(step, JobConfig(cmd=cmd)).run_jobs(spec.name, [job])


def _run_under_torchrun(spec: StepSpec, rank_count: int, arguments: Sequence[str]) -> None:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException, errors

    thread_count = max(count_available_cores() // rank_count, 1)
    (worker,) = make_senone_command(spec.name, f"--threads={thread_count}", *arguments).commands
    options = ["--standalone", f"--nproc-per-node={rank_count}", "--no-python", *worker]
    logging.disable()  # A rank that fails prints the cause, which torchrun's report would obscure.
    try:
        run.run(run.parse_args(options))
    except errors.ChildFailedError as error:
        rank, failure = error.get_first_failure()
        raise SenoneError(f"rank {rank} exited with status {failure.exitcode}") from None
    except SignalException:
        raise KeyboardInterrupt from None
    finally:
        logging.disable(logging.NOTSET)
