"""Reads and writes UTF-8 text files, optionally compressed, with any line ending."""

import gzip
import lzma
import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from steps_py.core.errors import SenoneError

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}


def read_lines(path: Path) -> Iterator[str]:
    opener: Callable[..., IO[str]] = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8") as lines:
            for line_number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise SenoneError(
                        f"{path}, line {line_number} has a NUL byte; save it as UTF-8 text"
                    )
                # Concatenated files can have a byte-order mark on any line.
                yield line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise SenoneError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise SenoneError(f"{path} cannot be decompressed: {error}") from None


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the 1-based line number and the stripped text of each non-blank line of `path`."""
    for line_number, line in enumerate(read_lines(path), 1):
        if stripped := line.strip():
            yield line_number, stripped


def read_text(path: Path) -> str:
    return "".join(read_lines(path)).strip()


def read_number(path: Path) -> int:
    if not (text := read_text(path)).isdecimal():
        raise SenoneError(f"{path} must contain one non-negative integer, not '{text[:40]}'")
    return int(text)


def split_options(text: str, location: object) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise SenoneError(
            f"{location}: cannot split {text} into shell arguments: {error}"
        ) from None


def read_options(path: Path) -> list[str]:
    """Return the shell-split options in `path`, such as cmvn_opts, or [] if it does not exist."""
    return split_options(read_text(path), path) if path.exists() else []


def write_lines(path: Path, lines: Iterable[object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def read_keyed_lines(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, the first field and the remainder of each non-blank line of `path`."""
    for line_number, line in read_numbered_lines(path):
        key, *remainder = line.split(maxsplit=1)
        yield line_number, key, "".join(remainder)


def read_table(path: Path) -> dict[str, str]:
    """Read the `key value` lines of `path` into a dict that is sorted in Kaldi's key order."""
    table: dict[str, str] = {}
    for line_number, key, value in read_keyed_lines(path):
        if table.setdefault(key, value) != value:
            raise SenoneError(
                f"{path}, line {line_number}: {key} appears twice, with different values"
            )
    return dict(sorted(table.items()))


def write_table(path: Path, table: Mapping[str, object]) -> None:
    # Code point order is the byte order of UTF-8, which is what Kaldi expects.
    write_lines(path, (f"{key} {table[key]}".rstrip() for key in sorted(table)))
