"""The record that a finished step leaves in `.senone/STEP.json` of its output directory."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from steps_py.core.config import ConfigSource
from steps_py.core.errors import SenoneError
from steps_py.records.fingerprint import Fingerprinter, KnownFiles

RECORD_DIR = ".senone"
RECORD_FORMAT = 2
SUMMARY = "summary.txt"
"""A step's own findings, under a title, which the table of results appends."""

_STEPS_THAT_COPY_WAV_SCP = ("prepare-data", "import-dir")


class CorruptFileError(SenoneError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path} is damaged or was not written by senone: {cause}")


@dataclass
class Record:
    step: str
    settings: dict[str, Any]
    inputs: list[tuple[str, str]]
    """Each input's path, relative to the output directory, and its digest."""
    outputs: dict[str, str]
    """Each output's path, relative to the output directory, and its digest."""
    files: KnownFiles
    seconds: float
    facts: dict[str, Any]
    """Metadata for reports, such as a model's parameter count."""
    cwd: str = "."
    """The step's working directory, relative to the output directory."""
    directory: str = ""
    """The absolute output directory at the time. Empty in format 1."""
    checksums: dict[str, str] = field(default_factory=dict)
    """The byte checksums of the scp outputs, whose digests cover their targets instead."""
    configs: list[ConfigSource] = field(default_factory=list)

    @property
    def is_format_1(self) -> bool:
        return not self.directory

    @classmethod
    def load_step(cls, directory: Path, step: str) -> Self | None:
        path = directory / RECORD_DIR / f"{step}.json"
        return cls._read_file(path) if path.exists() else None

    @classmethod
    def load_all(cls, directory: Path) -> list[Self]:
        paths = sorted((directory / RECORD_DIR).glob("*.json"))
        return [cls._read_file(path) for path in paths]

    @classmethod
    def _read_file(cls, path: Path) -> Self:
        try:
            return cls(**read_versioned_json(path, RECORD_FORMAT))
        except TypeError as error:
            raise CorruptFileError(path, error) from None

    def save_to(self, directory: Path) -> None:
        content = {"format": RECORD_FORMAT, **vars(self)}
        replace_text(directory / RECORD_DIR / f"{self.step}.json", json.dumps(content, indent=1))

    def get_input_paths(self, directory: Path) -> list[Path]:
        """Return the absolute paths of the inputs, including those outside a moved directory."""
        bases = directory.resolve(), self.find_original_directory(directory)
        pairs = ([Path(os.path.normpath(base / name)) for base in bases] for name, _ in self.inputs)
        return [old if old.exists() and not new.exists() else new for new, old in pairs]

    def find_original_directory(self, directory: Path) -> Path:
        """Return where `directory` was when the record was written."""
        if not self.is_format_1:
            return Path(self.directory)
        # Format 1 shows it only in the absolute paths of the outputs in `files`.
        directory = directory.resolve()
        names = [name for name in self.outputs if not name.endswith(".scp")]
        suffix = f"/{names[0]}" if names else "\0"
        parents = [path.removesuffix(suffix) for path in self.files if path.endswith(suffix)]
        candidates = [
            Path(parent).resolve()
            for parent in parents
            if all(f"{parent}/{name}" in self.files for name in names)
        ]
        # An input directory can have files of all the same names; outputs are listed last.
        return directory if directory in candidates or not candidates else candidates[-1]

    def get_checksum(self, name: str) -> str | None:
        """Return the checksum of the output `name` as the step wrote it, if it is known."""
        return (self.checksums if name.endswith(".scp") else self.outputs).get(name)

    def set_outputs(
        self, directory: Path, checksums: Mapping[str, str], fingerprinter: Fingerprinter
    ) -> None:
        """Record the outputs that are now in `directory`, with the `checksums` that they got."""
        for name, checksum in sorted(checksums.items()):
            digest = fingerprinter.compute_digest(directory / name)
            if name.endswith(".scp"):
                self.checksums[name] = checksum
            self.outputs[name] = digest if name.endswith(".scp") else checksum
        self.files = fingerprinter.seen_files

    def add_missing_checksums(self, directory: Path, fingerprinter: Fingerprinter) -> None:
        """Add the checksums of the unchanged scp outputs in `directory`, which format 1 lacks."""
        for name, digest in self.outputs.items():
            path = directory / name
            if self.get_checksum(name) is None and fingerprinter.compute_digest(path) == digest:
                self.checksums[name] = fingerprinter.compute_checksum(path)

    def create_fingerprinter(self, directory: Path, is_read_only: bool = False) -> Fingerprinter:
        """Return a fingerprinter that knows this record's files, even if they have been moved.

        With `is_read_only`, scp files are read as the step read them: from its working directory,
        following the move, and with deleted targets taken as unchanged.
        """
        old_parts = list(self.find_original_directory(directory).parts)
        new_parts = list(directory.resolve().parts)
        while min(len(old_parts), len(new_parts)) > 1 and old_parts[-1] == new_parts[-1]:
            del old_parts[-1], new_parts[-1]
        old_root, new_root = (os.path.join(*parts, "") for parts in (old_parts, new_parts))

        def map_path(path: str) -> str:
            new_path = new_root + path.removeprefix(old_root)
            return new_path if path.startswith(old_root) and os.path.exists(new_path) else path

        moved = {} if old_root == new_root else {map_path(k): v for k, v in self.files.items()}
        return Fingerprinter(
            self.files | moved,
            directory / self.cwd if is_read_only else Path(),
            includes_audio_index=self.step in _STEPS_THAT_COPY_WAV_SCP,
            tolerates_missing=is_read_only,
            map_path=map_path if is_read_only and moved else str,
        )


def read_versioned_json(path: Path, max_format: int) -> dict[str, Any]:
    """Return the JSON object in `path` without its `format`, a version up to `max_format`."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptFileError(path, error) from None
    if version not in range(1, max_format + 1):
        raise SenoneError(f"{path} has format {version}, from a newer senone; please upgrade")
    return content


def replace_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically."""
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)
