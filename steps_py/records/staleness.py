"""Determines whether a result is stale, by following step records upstream."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from steps_py.core.config import find_changed_config
from steps_py.core.errors import SenoneError
from steps_py.records.fingerprint import Fingerprinter
from steps_py.records.record import RECORD_DIR, CorruptFileError, Record, replace_text

_OUTDATED_DECODES = "outdated_decodes"
_MAX_OUTPUT_DEPTH = 3
"""How far above a file the record of the step that wrote it can be (MODEL/lang/phones/FILE)."""

StalenessCache = dict[Any, Any]
"""Records and results of the directories visited so far. Pass the same one to related calls."""


def find_stale_reason(directory: Path, cache: StalenessCache) -> str | None:
    """Return what changed after `directory`, or anything upstream of it, was built, or None.

    An input that was deleted, such as a corpus, does not make its results wrong.
    """
    directory = directory.resolve()
    if _is_outdated_decode(directory):
        return f"the model in {_format_path(directory.parent)} was replaced after this decode"
    for record in _load_records(directory, cache):
        if reason := _check_record(directory, record, cache):
            return reason
    return None


def check_indexed_archives(index_path: Path) -> None:
    """Raise SenoneError if a step wrote `index_path`, and its archives were replaced since."""
    directory, name = index_path.parent, index_path.name
    with suppress(CorruptFileError):
        for record in Record.load_all(directory):
            fingerprinter = record.create_fingerprinter(directory, is_read_only=True)
            is_unedited = fingerprinter.compute_checksum(index_path) == record.get_checksum(name)
            is_same = (
                is_unedited and fingerprinter.compute_digest(index_path) == record.outputs[name]
            )
            if is_unedited and not is_same and fingerprinter.changed_files:
                archive = _format_path(Path(fingerprinter.changed_files[-1]))
                raise SenoneError(
                    f"{index_path} points into {archive}, which has changed since {record.step} "
                    f"wrote the index; run {record.step} again"
                )


def mark_unrecorded_decodes_outdated(model_directory: Path) -> None:
    """Record the digests of the decodes in `model_directory` that have no step record.

    Call this before replacing the model, so that decodes by Kaldi's scripts are reported as stale.
    """
    digests = {
        path.name: Fingerprinter({}).compute_digest(path)
        for path in model_directory.glob("decode*/")
        if all(record.step == "score" for record in Record.load_all(path))
    }
    if digests:
        replace_text(model_directory / RECORD_DIR / _OUTDATED_DECODES, json.dumps(digests))


def _is_outdated_decode(directory: Path) -> bool:
    with suppress(FileNotFoundError, ValueError, KeyError):
        digests = json.loads((directory.parent / RECORD_DIR / _OUTDATED_DECODES).read_bytes())
        is_unchanged: bool = digests[directory.name] == Fingerprinter({}).compute_digest(directory)
        return is_unchanged and Record.load_step(directory, "decode") is None
    return False


def _load_records(directory: Path, cache: StalenessCache) -> list[Record]:
    if directory not in cache:
        cache[directory] = Record.load_all(directory)
    records: list[Record] = cache[directory]
    return records


def _check_record(directory: Path, record: Record, cache: StalenessCache) -> str | None:
    key = directory, record.step
    if key not in cache:
        cache[key] = None
        cache[key] = _find_change(directory, record, cache)
    reason: str | None = cache[key]
    return reason


def _find_change(directory: Path, record: Record, cache: StalenessCache) -> str | None:
    input_paths = record.get_input_paths(directory)
    # Upstream first, so that the reason names the original change.
    for path in input_paths:
        for writer_directory, writer in _find_writers(path, cache):
            if reason := _check_record(writer_directory, writer, cache):
                return reason
    if config := find_changed_config(record.configs, record.settings, directory / record.cwd):
        return f"{_format_path(config)} has changed"
    fingerprinter = record.create_fingerprinter(directory, is_read_only=True)
    for path, (_, digest) in zip(input_paths, record.inputs, strict=True):
        if (path, digest) in cache or not path.exists():
            continue
        if not fingerprinter.matches_digest(path, digest, record.is_format_1):
            changed_path = fingerprinter.changed_files[-1] if fingerprinter.changed_files else path
            return f"{_format_path(Path(changed_path))} has changed"
        cache[path, digest] = True
        fingerprinter.changed_files.clear()
    return None


def _find_writers(path: Path, cache: StalenessCache) -> list[tuple[Path, Record]]:
    """Return the records, each with its directory, of the steps that wrote `path` or its files."""
    writers = [(path, record) for record in _load_records(path, cache)] if path.is_dir() else []
    for ancestor in path.parents[:_MAX_OUTPUT_DEPTH]:
        name = str(path.relative_to(ancestor))
        for record in _load_records(ancestor, cache):
            key = ancestor, record.step, "outputs"
            if key not in cache:
                cache[key] = {*record.outputs, *map(os.path.dirname, record.outputs)}
            if name in cache[key]:
                writers.append((ancestor, record))
    return writers


def _format_path(path: Path) -> Path:
    path, cwd = path.resolve(), Path.cwd()
    return path.relative_to(cwd) if path.is_relative_to(cwd) else path
