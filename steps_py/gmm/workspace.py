"""The state of one GMM training run: its model, and each job's features and alignments."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from steps_py.core.progress import log_message, track_progress
from steps_py.core.text import read_table, write_lines
from steps_py.data.datadir import DataDir
from steps_py.data.features import count_frames
from steps_py.kaldi.alignments import (
    are_lengths_compatible,
    check_alignment_lengths,
    read_alignments,
    resize_alignment,
)
from steps_py.kaldi.archive import write_int_entry
from steps_py.kaldi.execution.jobs import Jobs
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.transitions import TransitionModel
from steps_py.lang.langdir import LangDir
from steps_py.records.step import CHECKPOINT_SECONDS


@dataclass
class Workspace:
    """The files of one training run. Each of `job_dirs` holds `feats`, `graphs` and `ali`.

    Features are cached on disk, because computing them takes as long as an iteration.
    """

    jobs: Jobs
    data: DataDir
    lang: LangDir
    job_dirs: list[Path]

    @property
    def staging_directory(self) -> Path:
        return self.jobs.step.staging_directory

    @property
    def scratch_dir(self) -> Path:
        return self.jobs.step.scratch_directory

    @property
    def model_path(self) -> Path:
        return self.staging_directory / "final.mdl"

    def get_job_files(self, name: str) -> list[Path]:
        return [job_dir / name for job_dir in self.job_dirs]

    def write_job_files(
        self, name: str, log_name: str, make_pipeline: Callable[[Path], Pipeline]
    ) -> list[Path]:
        """Write the output of `make_pipeline` to `name` in each job directory. Return the paths.

        The pipeline may read the file that it replaces.
        """
        self.jobs.run_jobs(
            log_name,
            [make_pipeline(job_dir).redirect_to(job_dir / "next") for job_dir in self.job_dirs],
        )
        return [(job_dir / "next").replace(job_dir / name) for job_dir in self.job_dirs]

    def resume_from_checkpoint(self) -> int | None:
        """Restore the last checkpoint with this job count, if any, and return its iteration."""
        prefix = f"{self.jobs.config.count}jobs_"
        checkpoint_paths = self.jobs.step.checkpoint_directory.glob(f"{prefix}*")
        completed_iterations = max(
            (int(path.name.removeprefix(prefix)) for path in checkpoint_paths), default=None
        )
        if completed_iterations is not None:
            for job_dir in self.job_dirs:
                shutil.rmtree(job_dir)
            self._copy_state(self._get_checkpoint_path(completed_iterations), restore=True)
            self.jobs.step.resumed_seconds = float(
                (self._get_checkpoint_path(completed_iterations) / "seconds").read_bytes()
            )
            log_message(
                f"{self.jobs.step.directory}: resuming after iteration {completed_iterations}"
            )
        return completed_iterations

    def iterate_with_checkpoints(
        self, completed_iterations: int, last_iteration: int
    ) -> Iterator[int]:
        """Yield the remaining iteration numbers, and save a checkpoint every CHECKPOINT_SECONDS."""
        step = self.jobs.step
        saved_at = start = time.monotonic()
        for iteration in track_progress(
            range(completed_iterations + 1, last_iteration + 1),
            str(step.directory),
            last_iteration - completed_iterations,
            "iterations",
        ):
            yield iteration
            if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
                old_checkpoints, partial = (
                    list(step.checkpoint_directory.iterdir()),
                    self.scratch_dir / "checkpoint",
                )
                self._copy_state(partial, restore=False)
                write_lines(partial / "seconds", [step.resumed_seconds + time.monotonic() - start])
                partial.rename(self._get_checkpoint_path(iteration))
                for path in old_checkpoints:
                    shutil.rmtree(path.rename(self.scratch_dir / "old"))
                saved_at = time.monotonic()

    def _get_checkpoint_path(self, completed_iterations: int) -> Path:
        return (
            self.jobs.step.checkpoint_directory
            / f"{self.jobs.config.count}jobs_{completed_iterations}"
        )

    def _copy_state(self, checkpoint_dir: Path, restore: bool) -> None:
        for working_dir in (self.staging_directory, *self.job_dirs):
            source, destination = (
                (checkpoint_dir / working_dir.name, working_dir)
                if restore
                else (working_dir, checkpoint_dir / working_dir.name)
            )
            copy = shutil.copyfile if working_dir == self.staging_directory else _link_or_copy
            shutil.copytree(source, destination, copy_function=copy, dirs_exist_ok=True)

    def import_alignments(self, ali_dir: Path) -> None:
        """Distribute the alignments of `ali_dir`, of any job count, over the job directories."""
        job_dir_of = {
            name: job_dir for job_dir in self.job_dirs for name in read_table(job_dir / "utt2spk")
        }
        frames, labels = count_frames(self.data, job_dir_of), {}
        transitions = TransitionModel.from_file(ali_dir / "final.mdl")
        for name, ids in read_alignments(ali_dir):
            # Kaldi's GMM programs require as many labels as frames.
            if are_lengths_compatible(frames.get(name, 0), len(ids)):
                ids = resize_alignment(ids, frames[name], transitions)
            if len(ids):
                labels[name] = len(ids)
            if (job_dir := job_dir_of.pop(name, None)) and 0 < len(ids) == frames[name]:
                with (job_dir / "ali").open("ab") as archive:
                    write_int_entry(archive, name, ids)
        check_alignment_lengths(frames, labels, f"{ali_dir} does not fit all of {self.data.path}")


def _link_or_copy(source: str, destination: str) -> None:
    """Hard-link `source` if possible. Job files are never modified in place."""
    try:
        os.link(source, destination)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, destination)


def get_feature_rspecifier(job_dir: Path) -> str:
    return f"ark,s,cs:{job_dir / 'feats'}"


def get_alignment_rspecifier(job_dir: Path) -> str:
    return f"ark,s,cs:{job_dir / 'ali'}"


def sum_statistics(statistics: Iterable[Path]) -> Pipeline:
    return make_command("gmm-sum-accs", "-", *statistics)
