"""Renames a step's staged outputs. It replaces only files that the step itself wrote."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.records.backup import Backup, format_names, require_overwrite
from steps_py.records.fingerprint import Fingerprinter
from steps_py.records.outputs import OutputSpec, Patterns, matches_any
from steps_py.records.record import RECORD_DIR, Record, replace_text
from steps_py.records.staleness import mark_unrecorded_decodes_outdated

_MODEL_FILES = {"final.mdl", "final.nnet", "model.safetensors"}


class Publisher:
    """Guards the output directory of one run of a step.

    File names are relative to `directory`, and start with `..` if they lie outside it.
    """

    def __init__(
        self,
        step_name: str,
        directory: Path,
        spec: OutputSpec,
        previous: Record | None,
        fingerprinter: Fingerprinter,
        is_record_lost: bool,
    ) -> None:
        """`fingerprinter` has seen exactly the step's inputs.

        With `is_record_lost`, the step has run here but ownership cannot be established, so
        existing files are backed up without --overwrite.
        """
        self._step_name, self._directory, self._spec = step_name, directory, spec
        self._previous, self._fingerprinter = previous, fingerprinter
        self._is_record_lost = is_record_lost
        self._input_files = list(fingerprinter.seen_files)
        self._recorded_names = previous.outputs.keys() if previous else set[str]()
        self._conflicts: set[str] = set()
        self._backup = Backup(directory)
        # The journal lists the checksums of a publication that was interrupted.
        self._journal_path = directory / RECORD_DIR / f"{step_name}.journal"
        self._journal: dict[str, list[str]] = {}
        with suppress(FileNotFoundError, ValueError):
            self._journal = json.loads(self._journal_path.read_bytes())

    def are_outputs_intact(self) -> bool:
        """Return whether each recorded output is as the step left it, or is a permitted edit."""
        if self._previous is None or self._journal:
            return False
        return all(
            self._fingerprinter.compute_digest(self._directory / name) == digest
            or self._is_permitted_edit(name)
            for name, digest in self._previous.outputs.items()
        )

    def check_conflicts(self) -> None:
        """Raise SenoneError if running the step would replace files that it may not."""
        recorded = [
            name
            for name in self._recorded_names
            if self._is_in_scope(name) and not self._is_permitted_edit(name)
        ]
        self._check_names(
            [*recorded, *self._find_unrecorded_files(self._directory, self._spec.patterns)]
        )

    def check_archive_conflicts(self, archive_directory: Path, patterns: Patterns) -> None:
        """Raise SenoneError if unrecorded files in `archive_directory` match `patterns`."""
        self._check_names(self._find_unrecorded_files(archive_directory, patterns))

    def back_up_logs(self, log_directory: Path, patterns: Patterns) -> None:
        """Copy existing logs to a backup. Call it before a step's first run in a directory."""
        is_inside = log_directory == self._directory / "log"
        backup = self._backup if is_inside else Backup(log_directory)
        for path in _list_matching_files(log_directory, patterns):
            if path.is_file():
                backup.copy_file(f"log/{path.name}" if is_inside else path.name)

    def publish_outputs(
        self, staged_files: Mapping[str, Path], obsolete_patterns: Patterns, record: Record
    ) -> None:
        """Rename `staged_files` to their final paths, remove obsolete files, and save `record`."""
        directory = self._directory
        staging = Fingerprinter({})
        checksums = {name: staging.compute_checksum(path) for name, path in staged_files.items()}
        kept_edits = {
            name
            for name, checksum in checksums.items()
            if self._is_permitted_edit(name) and checksum == self._get_recorded_checksum(name)
        }
        new_names = checksums.keys() - kept_edits
        stale_outputs = self._find_stale_outputs(checksums.keys())
        self._check_names(
            name
            for name in new_names | stale_outputs
            if not self._has_checksum(name, checksums.get(name))
        )
        obsolete = set(self._find_names(directory, obsolete_patterns)) - checksums.keys()
        self._conflicts |= obsolete - self._find_written_by_any_step(obsolete)

        for name in new_names:
            self._journal.setdefault(name, []).append(checksums[name])
        replace_text(self._journal_path, json.dumps(self._journal))
        if any(
            (directory / name).exists() and not self._has_checksum(name, checksums[name])
            for name in new_names & _MODEL_FILES
        ):
            mark_unrecorded_decodes_outdated(directory)
        self._back_up_conflicts(
            name
            for name in self._conflicts - kept_edits
            if not self._has_checksum(name, checksums.get(name))
        )
        for name in stale_outputs | obsolete:
            (directory / name).unlink(missing_ok=True)
        self._remove_superseded_records(new_names)
        for name in sorted(new_names):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            staged_files[name].replace(directory / name)
            self._fingerprinter.register_checksum(directory / name, checksums[name])
        record.set_outputs(directory, checksums, self._fingerprinter)
        record.save_to(directory)
        self._journal_path.unlink()

    def _check_names(self, names: Iterable[str]) -> None:
        existing = {name for name in names if os.path.lexists(self._directory / name)}
        self._reject_input_files(
            name for name in existing if not matches_any(name, self._spec.in_place)
        )
        conflicts = {name for name in existing if not self._is_owned(name)}
        self._conflicts |= conflicts
        rejected_names = [name for name in conflicts if not self._can_back_up(name)]
        require_overwrite(self._directory, rejected_names, self._step_name)

    def _reject_input_files(self, names: Iterable[str]) -> None:
        paths = {name: self._directory / name for name in names}
        input_files = set(map(os.path.realpath, self._input_files if paths else ()))
        if read_names := [
            name
            for name, path in paths.items()
            if os.path.join(os.path.realpath(path.parent), path.name) in input_files
        ]:
            raise SenoneError(
                f"{self._step_name} would replace its own input in {self._directory}: "
                f"{format_names(read_names)}. Choose another output directory"
            )

    def _get_recorded_checksum(self, name: str) -> str | None:
        return self._previous.get_checksum(name) if self._previous else None

    def _has_checksum(self, name: str, checksum: str | None) -> bool:
        path = self._directory / name
        if checksum is None or path.is_symlink() or not path.is_file():
            return False
        return self._fingerprinter.compute_checksum(path) == checksum

    def _is_owned(self, name: str) -> bool:
        checksums = [self._get_recorded_checksum(name), *self._journal.get(name, ())]
        if self._previous and name in self._recorded_names and checksums[0] is None:
            digest = self._fingerprinter.compute_digest(self._directory / name)
            if digest == self._previous.outputs[name]:
                return True
        return any(self._has_checksum(name, checksum) for checksum in checksums)

    def _is_permitted_edit(self, name: str) -> bool:
        return (
            self._get_recorded_checksum(name) is not None
            and matches_any(name, self._spec.editable)
            and (self._directory / name).is_file()
            and not self._is_owned(name)
        )

    def _can_back_up(self, name: str) -> bool:
        """Return whether `name` may be moved to the backup without --overwrite."""
        # Format 1 has no checksum of an scp file, which may have been edited or not.
        is_unverifiable = name in self._recorded_names and not self._get_recorded_checksum(name)
        return is_unverifiable or self._is_record_lost or matches_any(name, self._spec.in_place)

    def _find_names(self, directory: Path, patterns: Patterns) -> list[str]:
        prefix = Path(os.path.relpath(directory.resolve(), self._directory.resolve()))
        return [
            str(prefix / path.relative_to(directory))
            for path in _list_matching_files(directory, patterns)
        ]

    def _find_unrecorded_files(self, directory: Path, patterns: Patterns) -> list[str]:
        """Return the files of `directory` that match `patterns`, or [] if the step has a record.

        A file that the user added beside recorded outputs conflicts only if the step writes it.
        """
        return [] if self._previous else self._find_names(directory, patterns)

    def _find_stale_outputs(self, new_names: Collection[str]) -> set[str]:
        """Return the previous run's outputs that are not in `new_names`, such as job files."""
        return {
            name
            for name in {*self._recorded_names, *self._journal} - {*new_names}
            # A copy of this directory may still point to archives outside it.
            if not name.startswith("../") and self._is_in_scope(name)
        }

    def _is_in_scope(self, name: str) -> bool:
        """Return whether this run manages `name`. An in-place run manages only its patterns."""
        return not self._spec.in_place or matches_any(name, self._spec.patterns)

    def _find_written_by_any_step(self, names: Collection[str]) -> set[str]:
        records = Record.load_all(self._directory) if names else []
        return {
            name
            for name in names
            if self._is_owned(name)
            or any(self._has_checksum(name, record.get_checksum(name)) for record in records)
        }

    def _back_up_conflicts(self, conflicts: Iterable[str]) -> None:
        names = sorted(name for name in conflicts if os.path.lexists(self._directory / name))
        if inside := [name for name in names if not name.startswith("../")]:
            self._backup.move_files(inside)
            log_message(f"{self._directory}: moved {format_names(inside)} to {self._backup.path}")
        outside = [self._directory / name for name in names if name.startswith("../")]
        for parent in {path.parent for path in outside}:
            backup = Backup(parent.resolve())
            backup.move_files([path.name for path in outside if path.parent == parent])
            log_message(f"{parent.resolve()}: moved the earlier archives to {backup.path}")

    def _remove_superseded_records(self, new_names: set[str]) -> None:
        """Delete other steps' records whose outputs include any of `new_names`."""
        for other in Record.load_all(self._directory) if not self._spec.in_place else ():
            if other.step != self._step_name and other.outputs.keys() & new_names:
                (self._directory / RECORD_DIR / f"{other.step}.json").unlink()


def _list_matching_files(directory: Path, patterns: Patterns) -> list[Path]:
    paths = {path for pattern in patterns for path in directory.glob(pattern)}
    return sorted(path for path in paths if not path.name.startswith("."))
