"""Single output files, such as a score archive, under the overwrite rule of steps' outputs."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.records.backup import Backup, require_overwrite
from steps_py.records.fingerprint import Fingerprinter
from steps_py.records.locking import hold_lock
from steps_py.records.record import RECORD_DIR, replace_text

_MAX_HASHED_BYTES = 2**26
"""Hashing a score archive takes as long as computing it, so larger files are identified by time."""


def check_owned_file(path: Path, writer: str) -> None:
    """Raise SenoneError if the command `writer` may not replace `path`."""
    path = path.resolve()
    require_overwrite(path.parent, [path.name] if _is_foreign(path) else [], writer)


@contextmanager
def open_owned_file(
    path: Path, writer: str, input_files: Collection[str] = (), may_back_up: bool = False
) -> Iterator[IO[bytes]]:
    """Open a stream whose content replaces `path`, or a link's target, when the block succeeds.

    `input_files` are those that the command `writer` reads. With `may_back_up`, a file that
    senone did not write is moved to the backup without --overwrite.
    """
    path = path.resolve()
    if path.exists() and str(path) in map(os.path.realpath, input_files):
        raise SenoneError(f"{writer} would replace its own input {path}; choose another output")
    if not may_back_up:
        check_owned_file(path, writer)
    staged_path = _get_state_path(path, "partial")
    with hold_lock(_get_state_path(path, "lock"), path):
        try:
            with staged_path.open("wb") as stream:
                yield stream
            identity = _compute_identity(staged_path)
            if _is_foreign(path) and _compute_identity(path) != identity:
                if not may_back_up:
                    check_owned_file(path, writer)
                (backup := Backup(path.parent)).move_files([path.name])
                log_message(f"{path.parent}: moved {path.name} to {backup.path}")
            # Both versions are listed, because the process may be killed before the rename.
            identities = [identity, *([_compute_identity(path)] if path.exists() else [])]
            replace_text(_get_state_path(path, "json"), json.dumps(identities))
            staged_path.replace(path)
        finally:
            staged_path.unlink(missing_ok=True)


def write_owned_text(path: Path, text: str, writer: str, may_back_up: bool = False) -> None:
    """Replace `path` by `text`. A file that has this content already is never a conflict."""
    content = text.encode()
    may_back_up = may_back_up or (path.is_file() and path.read_bytes() == content)
    with open_owned_file(path, writer, may_back_up=may_back_up) as stream:
        stream.write(content)


def has_ownership_record(path: Path) -> bool:
    return _get_state_path(path.resolve(), "json").exists()


def _get_state_path(path: Path, suffix: str) -> Path:
    return path.parent / RECORD_DIR / "files" / f"{path.name}.{suffix}"


def _compute_identity(path: Path) -> str:
    status = path.stat()
    if status.st_size > _MAX_HASHED_BYTES:
        return f"{status.st_size} {status.st_mtime_ns}"
    return Fingerprinter({}).compute_checksum(path)


def _is_foreign(path: Path) -> bool:
    """Return whether `path` is a non-empty file whose content senone did not write."""
    if not path.exists() or not path.stat().st_size:
        return False
    with suppress(FileNotFoundError, ValueError):
        return _compute_identity(path) not in json.loads(_get_state_path(path, "json").read_bytes())
    return True
