"""One resumable step: skipped when its record matches, and published atomically."""

import dataclasses
import glob
import json
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from steps_py.core.config import ConfigSource
from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.records.fingerprint import Fingerprinter
from steps_py.records.locking import hold_lock
from steps_py.records.outputs import OUTPUT_SPECS, OutputSpec, Patterns
from steps_py.records.publishing import Publisher
from steps_py.records.record import (
    RECORD_DIR,
    RECORD_FORMAT,
    CorruptFileError,
    Record,
    replace_text,
)

CHECKPOINT_SECONDS = 120.0
COMMAND_CONFIG: ContextVar[tuple[ConfigSource, set[str]] | None] = ContextVar(
    "command_config", default=None
)
"""The config files from which the current command got its settings, and its option names."""

_Job = list[Any]
"""A step's settings, its inputs' digests and, from format 2 on, the record format."""
_FORMAT_1_JOB_LENGTH = 2


class StepStatus(Enum):
    COMPLETED = auto()
    UP_TO_DATE = auto()
    """The step's record matches its inputs, settings and outputs, so nothing ran."""
    OUT_OF_DATE = auto()
    """Only in a dry run: the step has work to do."""


@dataclass(frozen=True)
class StepSpec:
    """The name, output directory, inputs and settings that identify one run of a step."""

    name: str
    directory: Path
    inputs: Collection[Path | None] = ()
    configs: Sequence[Any] = ()
    """Dataclasses of settings. Paths among their fields count as inputs."""
    output_spec: OutputSpec | None = None
    """Replaces the step's entry in OUTPUT_SPECS."""
    config_sources: Sequence[ConfigSource] = ()
    """Config files that the step reads by itself."""


DRY_RUN = ContextVar("dry_run", default=False)


@contextmanager
def enable_dry_run() -> Iterator[None]:
    """Inside the block, steps check their records and conflicts, and write no outputs."""
    token = DRY_RUN.set(True)
    try:
        yield
    finally:
        DRY_RUN.reset(token)


@dataclass
class Step:
    directory: Path
    """The final output directory."""
    staging_directory: Path
    """The directory in which outputs are written before they are published."""
    scratch_directory: Path
    """Temporary files, empty at the start."""
    checkpoint_directory: Path
    """Kept after an interruption, for as long as inputs and settings stay the same."""
    log_directory: Path
    metadata: dict[str, Any] = field(default_factory=dict)
    obsolete_patterns: tuple[str, ...] = ()
    """Glob patterns of an earlier run's files, including Kaldi's, to remove on publication."""
    resumed_seconds: float = 0
    """The time that an interrupted run spent on the work that this run resumed."""
    publisher: Publisher | None = None
    is_first_run: bool = False
    """Whether no step has run in the output directory before."""
    external_staging: dict[Path, Path] = field(default_factory=dict)
    """Maps a directory outside the output directory to where its files are written first."""
    is_delegated: bool = False

    def delegate_outputs(self) -> None:
        """Publish nothing, because another process is to run the step."""
        self.is_delegated = True

    def stage_archives(self, archive_directory: Path, name: str, patterns: Patterns) -> Path:
        """Return where to write the files of `patterns` that end up in `archive_directory`.

        `name` distinguishes this step from others that share `archive_directory`.
        """
        assert self.publisher is not None
        self.publisher.check_archive_conflicts(archive_directory, patterns)
        if self.is_first_run and self.log_directory != self.directory / "log":
            self.publisher.back_up_logs(self.log_directory, (f"*{glob.escape(name)}.*log",))
        target, root = archive_directory.resolve(), self.directory.resolve()
        if target.is_relative_to(root):
            return self.staging_directory / target.relative_to(root)
        self.external_staging[target] = staging = target / RECORD_DIR / name
        shutil.rmtree(staging, ignore_errors=True)
        return staging

    def copy_files(self, source_dir: Path, *names: str) -> None:
        """Copy those of `names` that exist in `source_dir` to the staging directory."""
        for name in names:
            if (source_dir / name).is_file():
                (self.staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source_dir / name, self.staging_directory / name)


def run_step(
    spec: StepSpec,
    write_outputs: Callable[[Step], None],
    opener: Callable[[StepSpec], AbstractContextManager[Step | StepStatus]] | None = None,
) -> StepStatus:
    """Call `write_outputs` and publish its files, unless the step is up to date.

    `opener` replaces `open_step`.
    """
    with (opener or open_step)(spec) as step:
        if isinstance(step, StepStatus):
            return step
        write_outputs(step)
    return StepStatus.COMPLETED


def check_step(spec: StepSpec) -> StepStatus:
    """Return the status of a dry run of `spec`, or raise SenoneError at a conflict."""
    with enable_dry_run():
        return run_step(spec, Step.delegate_outputs)


def combine_statuses(statuses: Collection[StepStatus]) -> StepStatus:
    """Return the status of a command that consists of several steps."""
    return next((s for s in statuses if s is not StepStatus.UP_TO_DATE), StepStatus.UP_TO_DATE)


@contextmanager
def open_step(spec: StepSpec) -> Iterator[Step | StepStatus]:
    """Yield the step to run and then publish its outputs, or yield why it is not to run."""
    name, directory = spec.name, spec.directory
    settings, paths = _split_settings_and_paths(spec.configs)
    paths = [path for path in spec.inputs if path is not None] + paths
    record = _create_record(name, directory, settings, paths, spec.config_sources)
    output_spec = spec.output_spec or OUTPUT_SPECS.get(name, OutputSpec())
    workspace, defaults = directory / RECORD_DIR / name, _get_default_settings(spec.configs)
    with ExitStack() as cleanup:
        # A command that is rejected creates no file in a directory without records.
        if has_history := (directory / RECORD_DIR).exists():
            cleanup.enter_context(hold_lock(directory / RECORD_DIR / "lock", directory))
        previous = _load_previous_record(directory, name)
        fingerprinter = (previous or record).create_fingerprinter(directory)
        if previous or not DRY_RUN.get():
            digests = map(fingerprinter.compute_digest, paths)
            names = (os.path.relpath(path.resolve(), record.directory) for path in paths)
            record.inputs = list(zip(names, digests, strict=True))
        publisher = Publisher(
            name, directory, output_spec, previous, fingerprinter, _is_record_lost(workspace)
        )

        def is_same_job(job: _Job) -> bool:
            """Compare `job` with this run. A setting that `job` lacks has its default."""
            old_settings, old_digests, *record_format = job
            return (
                defaults | old_settings == settings
                and len(old_digests) == len(paths)
                and all(
                    old == new or fingerprinter.matches_digest(path, old, not record_format)
                    for path, old, (_, new) in zip(paths, old_digests, record.inputs, strict=True)
                )
            )

        if previous and is_same_job(_describe_job(previous)) and publisher.are_outputs_intact():
            _refresh_record(previous, record, fingerprinter, directory)
            if not DRY_RUN.get():
                log_message(f"{directory}: {name} is up to date")
            yield StepStatus.UP_TO_DATE
            return
        publisher.check_conflicts()
        if DRY_RUN.get():
            yield StepStatus.OUT_OF_DATE
            return
        if not has_history:
            cleanup.enter_context(hold_lock(directory / RECORD_DIR / "lock", directory))

        step = _open_workspace(directory, workspace, _describe_job(record), is_same_job)
        step.publisher, step.is_first_run = publisher, not has_history
        cleanup.callback(_remove_external_staging, step)
        if step.is_first_run and not output_spec.in_place:
            publisher.back_up_logs(step.log_directory, ("*.log",))
        start = time.monotonic()
        yield step
        if step.is_delegated:
            return
        elapsed = time.monotonic() - start
        record.seconds, record.facts = elapsed + step.resumed_seconds, step.metadata
        publisher.publish_outputs(_list_staged_files(step), step.obsolete_patterns, record)
        shutil.rmtree(workspace)
        _get_lost_record_marker(workspace).unlink(missing_ok=True)
        log_message(f"{directory}: {name} took {elapsed:.1f} s")


def _create_record(
    name: str,
    directory: Path,
    settings: dict[str, Any],
    input_paths: list[Path],
    config_sources: Sequence[ConfigSource],
) -> Record:
    """Return the record of a step that is about to run, without its digests."""
    root = directory.resolve()
    for path in input_paths:
        if not path.exists():
            raise SenoneError(f"{path} does not exist")
        if path.resolve() == root:
            raise SenoneError(f"{directory} is both an input and the output; name a new directory")
    record = Record(name, settings, [], {}, {}, 0, {}, os.path.relpath(Path.cwd(), root), str(root))
    if command_config := COMMAND_CONFIG.get():
        source, option_names = command_config
        # Options that are not settings of this step, such as --nj, do not affect its result.
        ignored = sorted({*source["ignored"], *(option_names - settings.keys())})
        record.configs.append(ConfigSource(layers=source["layers"], ignored=ignored))
    record.configs += config_sources
    return record


def _get_lost_record_marker(workspace: Path) -> Path:
    return workspace.with_name(f"{workspace.name}.lost")


def _load_previous_record(directory: Path, name: str) -> Record | None:
    try:
        return Record.load_step(directory, name)
    except CorruptFileError:  # As after a power cut.
        workspace = directory / RECORD_DIR / name
        (directory / RECORD_DIR / f"{name}.json").replace(_get_lost_record_marker(workspace))
        return None


def _is_record_lost(workspace: Path) -> bool:
    """Return whether the record was corrupt, or a release without a journal was interrupted."""
    job = _read_job(workspace)
    if job is not None and len(job) == _FORMAT_1_JOB_LENGTH:
        _get_lost_record_marker(workspace).touch()
    return _get_lost_record_marker(workspace).exists()


def _split_settings_and_paths(configs: Sequence[Any]) -> tuple[dict[str, Any], list[Path]]:
    values = {key: value for config in configs for key, value in dataclasses.asdict(config).items()}
    paths = [value for value in values.values() if isinstance(value, Path)]
    # A path counts by its content, which the inputs hold, and not by its name.
    return json.loads(json.dumps(values, default=lambda _: "(input)")), paths


def _get_default_settings(configs: Sequence[Any]) -> dict[str, Any]:
    fields = [field for config in configs for field in dataclasses.fields(config)]
    defaults: dict[str, Any] = json.loads(
        json.dumps({entry.name: entry.default for entry in fields}, default=str)
    )
    return defaults


def _describe_job(record: Record) -> _Job:
    job = [record.settings, [digest for _, digest in record.inputs]]
    return job if record.is_format_1 else [*job, RECORD_FORMAT]


def _read_job(workspace: Path) -> _Job | None:
    with suppress(FileNotFoundError, ValueError):
        return list(json.loads((workspace / "job").read_bytes()))
    return None


def _refresh_record(
    previous: Record, current: Record, fingerprinter: Fingerprinter, directory: Path
) -> None:
    """Store new times, paths and config values, so that touched or moved files are read once."""
    refreshed = dataclasses.replace(
        current,
        settings=previous.settings,
        outputs=previous.outputs,
        checksums=dict(previous.checksums),
        seconds=previous.seconds,
        facts=previous.facts,
    )
    refreshed.add_missing_checksums(directory, fingerprinter)
    refreshed.files = fingerprinter.seen_files
    if json.loads(json.dumps(vars(refreshed))) != vars(previous):
        refreshed.save_to(directory)


def _open_workspace(
    directory: Path, workspace: Path, job: _Job, is_same_job: Callable[[_Job], bool]
) -> Step:
    """Create the step's working directories. Checkpoints of the same job are kept."""
    staging, scratch, checkpoints = (workspace / name for name in ("out", "scratch", "checkpoints"))
    earlier_job = _read_job(workspace)
    for path in [staging, scratch] if earlier_job and is_same_job(earlier_job) else [workspace]:
        shutil.rmtree(path, ignore_errors=True)
    for path in (staging, scratch, checkpoints):
        path.mkdir(parents=True, exist_ok=True)
    replace_text(workspace / "job", json.dumps(job))
    return Step(directory, staging, scratch, checkpoints, directory / "log")


def _list_staged_files(step: Step) -> dict[str, Path]:
    """Return the files that the step wrote, by their path relative to its output directory."""
    root = step.directory.resolve()
    return {
        os.path.relpath(target / path.relative_to(staging), root): path
        for target, staging in {root: step.staging_directory, **step.external_staging}.items()
        for path in staging.rglob("*")
        if path.is_file()
    }


def _remove_external_staging(step: Step) -> None:
    for staging in step.external_staging.values():
        shutil.rmtree(staging, ignore_errors=True)
