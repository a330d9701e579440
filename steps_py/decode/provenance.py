"""Queries step records for the input files of a graph, a model or lattices."""

from contextlib import suppress
from pathlib import Path

from steps_py.models.checksums import compute_file_digest
from steps_py.records.record import CorruptFileError, Record


def load_record(directory: Path, *steps: str) -> Record | None:
    """Return the first readable record in `directory` of one of `steps`."""
    for step in steps:
        with suppress(CorruptFileError):
            if record := Record.load_step(directory, step):
                return record
    return None


def get_recorded_digests(record: Record, file_name: str) -> set[str]:
    """Return the digests that the step's input and output files named `file_name` had."""
    return {entry[2] for name, entry in record.files.items() if Path(name).name == file_name}


def has_recorded_file(record: Record, path: Path) -> bool:
    """Return whether the step read or wrote a file with the name and content of `path`."""
    return compute_file_digest(path) in get_recorded_digests(record, path.name)


def find_input_directory(record: Record, directory: Path, file_name: str) -> Path | None:
    """Return the first input of the step in `directory` that contains `file_name`."""
    paths = record.get_input_paths(directory)
    return next((path for path in paths if (path / file_name).exists()), None)
