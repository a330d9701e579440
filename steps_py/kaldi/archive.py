"""Archives of keyed objects, their indexes, and Kaldi's write specifiers."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_table, write_table
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.execution.process import open_pipeline_input, open_pipeline_output
from steps_py.kaldi.objects import Floats, Ints, read_floats, write_floats, write_ints
from steps_py.kaldi.stream import FormatError, add_error_context, read_token
from steps_py.records.owned_file import check_owned_file, open_owned_file

MatrixWriter = Callable[[str, Floats], None]

_ARCHIVE_OFFSET = re.compile(r".+:[0-9]{1,18}")
_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_WRITE_OPTIONS = {"ark", "scp", "t", "b", "f", "nf", "p"}


def read_entries[Object](
    stream: BufferedReader, location: object, read_object: Callable[[BufferedReader], Object]
) -> Iterator[tuple[str, Object]]:
    """Yield each key of the archive `stream` and its value, as parsed by `read_object`.

    `location` is the prefix of error messages.
    """
    while True:
        with add_error_context(location):
            key = read_token(stream)
        if not key:
            return
        with add_error_context(
            f"{location}, entry {key[:80]!r}" if not key.isprintable() else f"{location}, {key}"
        ):
            entry = read_object(stream)
        yield key, entry


def read_archive[Object](
    source: Pipeline,
    location: object,
    read_object: Callable[[BufferedReader], Object],
    log: Path | None = None,
) -> Iterator[tuple[str, Object]]:
    try:
        with open_pipeline_output(source, log) as stream:
            yield from read_entries(stream, location, read_object)
    except SenoneError as error:
        if str(error).startswith(str(location)):
            raise
        raise SenoneError(f"{location} cannot be read: {error}") from None


def read_indexed_matrices(index: Path) -> Iterator[tuple[str, Floats]]:
    entries = read_table(index)
    if not all(map(is_archive_offset, entries.values())):
        yield from read_through_kaldi(entries, index)
        return
    for key, target in entries.items():
        try:
            matrix = read_matrix_at_offset(target)
        except SenoneError as error:
            raise SenoneError(f"{index}, {key} in {error}") from None
        yield key, matrix


def read_through_kaldi(
    entries: Mapping[str, str], location: object, specifier_type: str = "scp"
) -> Iterator[tuple[str, Floats]]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_table(index_path := Path(temporary_directory, "index.scp"), entries)
        yield from read_archive(
            make_command("copy-feats", f"{specifier_type}:{index_path}", "ark:-"),
            location,
            read_floats,
        )


def is_archive_offset(target: str) -> bool:
    """Return whether the scp value `target` is `archive:offset`, and not a command or a range."""
    return bool(_ARCHIVE_OFFSET.fullmatch(target))


def read_matrix_at_offset(target: str) -> Floats:
    archive, _, offset = target.rpartition(":")
    if not os.path.isfile(archive):
        raise SenoneError(f"{archive}, which does not exist")
    with open(archive, "rb") as stream, add_error_context(target):
        stream.seek(int(offset))
        matrix = read_floats(stream)
        if matrix.size and matrix.ndim != 2:
            raise FormatError("the entry is a vector, not a matrix")
    return matrix if matrix.ndim == 2 else matrix.reshape(0, 0)


def write_int_entry(stream: IO[bytes], key: str, values: Ints) -> None:
    stream.write(f"{key} ".encode())
    write_ints(stream, values)


def publish_index(
    indexes: list[Path], staging_dir: Path, final_dir: Path, output_path: Path
) -> set[str]:
    """Merge the scp files `indexes` into `output_path`, and return their keys.

    Archive paths under `staging_dir` are rewritten to the same paths under `final_dir`.
    """
    entries = {
        key: final_dir.absolute() / Path(target).relative_to(staging_dir)
        for index in indexes
        for key, target in read_table(index).items()
    }
    write_table(output_path, entries)
    return set(entries)


def make_ark_scp_wspecifier(archive: Path, index: Path) -> str:
    if "," in str(archive):
        raise SenoneError(f"Kaldi cannot write to {archive.parent}: the path contains a comma")
    return f"ark,scp:{archive},{index}"


@contextmanager
def open_matrix_writer(
    wspecifier: str, input_files: Collection[str] = ()
) -> Iterator[MatrixWriter]:
    """Yield a function that writes a key and a matrix to any Kaldi `wspecifier`.

    A file is replaced only if senone wrote it, and never if it is one of `input_files`.
    """
    prefix, colon, target = wspecifier.partition(":")
    options = prefix.split(",")
    specifier_types = [option for option in options if option in ("ark", "scp")]
    has_valid_types = specifier_types in (["ark"], ["scp"]) or (
        specifier_types == ["ark", "scp"] and "," in target
    )
    if not (colon and target and has_valid_types and set(options) <= _WRITE_OPTIONS):
        raise SenoneError(
            f"'{wspecifier}' is not a Kaldi wspecifier, such as ark:-, ark,t:scores.txt, "
            "ark,scp:scores.ark,scores.scp or 'ark:| gzip -c > scores.gz'"
        )
    binary = "t" not in options
    if specifier_types == ["scp"]:
        targets = read_table(Path(target))
        for name in targets.values():
            if Path(name).is_file():
                check_owned_file(Path(name), "senone")
        yield _make_scp_writer(targets, target, binary, "p" in options, input_files)
        return
    archive_name, index_name = target.split(",", 1) if "scp" in specifier_types else (target, None)
    if index_name and (archive_name == "-" or archive_name.startswith("|")):
        raise SenoneError(f"'{wspecifier}': an scp index requires the archive to be a file")
    with ExitStack() as outputs:
        index = outputs.enter_context(_open_output(index_name, input_files)) if index_name else None
        archive = outputs.enter_context(_open_output(archive_name, input_files))

        def write_matrix(key: str, matrix: Floats) -> None:
            archive.write(f"{key} ".encode())
            if index:
                index.write(f"{key} {archive_name}:{archive.tell()}\n".encode())
            write_floats(archive, matrix, binary)
            archive.flush()

        yield write_matrix


def _make_scp_writer(
    targets: Mapping[str, str],
    index: str,
    binary: bool,
    permissive: bool,
    input_files: Collection[str],
) -> MatrixWriter:
    def write_matrix(key: str, matrix: Floats) -> None:
        if key in targets:
            with _open_output(targets[key], input_files) as stream:
                write_floats(stream, matrix, binary)
        elif not permissive:
            raise SenoneError(f"{index} has no output path for the key {key}")

    return write_matrix


@contextmanager
def open_binary_stdout() -> Iterator[IO[bytes]]:
    """Yield a buffered binary stream on standard output.

    With PYTHONUNBUFFERED, `sys.stdout.buffer` makes a partial write when interrupted by SIGTSTP.
    """
    sys.stdout.flush()
    with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
        yield stream


@contextmanager
def _open_output(name: str, input_files: Collection[str]) -> Iterator[IO[bytes]]:
    path = Path(name)
    if name == "-":
        with open_binary_stdout() as output:
            yield output
    elif name.startswith("|"):
        with open_pipeline_input(make_shell_command(name[1:])) as stream:
            yield stream
    elif name.startswith(_DESCRIPTOR_PATHS) or (path.exists() and not path.is_file()):
        with path.open("wb") as stream:  # A device or a named pipe must not be replaced.
            yield stream
    elif not path.parent.is_dir():
        raise SenoneError(f"cannot write {path}: the directory {path.parent} does not exist")
    else:
        with open_owned_file(path, "senone", input_files) as stream:
            yield stream


def make_shell_command(text: str) -> Pipeline:
    """Return a pipeline that runs `text`, a command from a specifier or wav.scp, in bash."""
    return make_command("bash", "-o", "pipefail", "-c", text)
