"""Updates a work directory that was moved or copied, so that no step has to run again."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from steps_py.records.fingerprint import SCP_LINE, Fingerprinter
from steps_py.records.record import RECORD_DIR, CorruptFileError, Record, replace_bytes

_LOCATION_FILE = "location"


def relocate_work_directory(work_directory: Path) -> None:
    """Point the unedited scp files under `work_directory` at its present location."""
    new_root = work_directory.resolve()
    marker = new_root / RECORD_DIR / _LOCATION_FILE
    if marker.exists() and marker.read_bytes() == bytes(new_root):
        return
    records = list(_find_records(new_root))
    old_root = (
        os.fsdecode(marker.read_bytes()) if marker.exists() else _infer_root(new_root, records)
    )
    if old_root != str(new_root):
        # The marker keeps the old root until the end, so an interrupted relocation resumes.
        replace_bytes(marker, os.fsencode(old_root))
        # Format 1 digests depend on the text of the scp files, so all are converted first.
        for directory, record in records:
            _convert_record(directory, record, Path(old_root) / directory.relative_to(new_root))
        for directory, record in records:
            _rewrite_indexes(directory, record, old_root, str(new_root))
    replace_bytes(marker, bytes(new_root))


def _find_records(root: Path) -> Iterator[tuple[Path, Record]]:
    for directory, subdirectories, _ in root.walk():
        if RECORD_DIR in subdirectories:
            try:
                yield from ((directory, record) for record in Record.load_all(directory))
            except CorruptFileError:
                continue  # Its step will run again.
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]


def _infer_root(new_root: Path, records: list[tuple[Path, Record]]) -> str:
    """Return the root under which most of `records` were written."""
    roots = Counter(
        str(record.find_original_directory(directory)).removesuffix(
            str(directory).removeprefix(str(new_root))
        )
        for directory, record in records
    )
    return roots.most_common(1)[0][0] if roots else str(new_root)


def _convert_record(directory: Path, record: Record, original_directory: Path) -> None:
    if not record.is_format_1:
        return
    record.directory = str(original_directory)
    fingerprinter = record.create_fingerprinter(directory, is_read_only=True)
    for index, path in enumerate(record.get_input_paths(directory)):
        name, digest = record.inputs[index]
        if path.exists() and fingerprinter.matches_digest(path, digest, is_format_1=True):
            record.inputs[index] = name, fingerprinter.compute_digest(path)
    record.add_missing_checksums(directory, fingerprinter)
    record.save_to(directory)


def _rewrite_indexes(directory: Path, record: Record, old_root: str, new_root: str) -> None:
    def map_path(path: str) -> str:
        is_inside = path.startswith(f"{old_root}/")
        new_path = new_root + path.removeprefix(old_root)
        return new_path if is_inside and os.path.exists(new_path) else path

    def map_line(line: bytes, name: str) -> bytes:
        if (match := SCP_LINE.fullmatch(line)) is None:
            return line
        target = os.fsdecode(match[2])
        if name == "lat.scp":  # Its entries are pipelines that senone wrote.
            words = map(map_path, shlex.split(target))
            target = " ".join(word if word == "|" else shlex.quote(word) for word in words)
        return line[: match.start(2)] + os.fsencode(map_path(target)) + line[match.end(2) :]

    known_files = {map_path(path): entry for path, entry in record.files.items()}
    fingerprinter = Fingerprinter(known_files, directory / record.cwd)
    input_paths = record.get_input_paths(directory)
    for name, checksum in list(record.checksums.items()):
        if fingerprinter.compute_checksum(path := directory / name) != checksum:
            continue
        lines = path.read_bytes().splitlines(keepends=True)
        # Without a checksum, a kill before the record is saved again causes no conflict.
        del record.checksums[name]
        record.save_to(directory)
        replace_bytes(path, b"".join(map_line(line, name) for line in lines))
        record.checksums[name] = Fingerprinter({}).compute_checksum(path)
        if name == "lat.scp":
            record.outputs[name] = fingerprinter.compute_digest(path)
        record.save_to(directory)
    record.inputs = [
        (os.path.relpath(path, directory), digest)
        for path, (_, digest) in zip(input_paths, record.inputs, strict=True)
    ]
    record.directory, record.files = str(directory), known_files
    record.save_to(directory)
