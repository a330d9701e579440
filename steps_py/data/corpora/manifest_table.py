"""Parses a CSV or TSV manifest into rows, and decides which column has which role."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import read_lines

# Header names in lower case without punctuation. Of several for one role, the earliest is used.
_HEADER_NAMES = {
    "audio": """audio path audiopath audiofilepath file filename wav audiofile audiofilename
        filepath wavfilename wavpath wavfile wavfilepath wavname""",
    "text": "text transcript transcription sentence transcripts normalizedtext normalisedtext",
    "speaker": """speaker speakerid clientid spk speakername spkid spkname spkr spkrid speakers
        speakerlabel speakercode speakerno speakernumber talker talkerid reader readerid""",
    "split": "split datasplit partition subset set",
    "start": "start starttime begin begintime offset onset segmentstart",
    "end": "end endtime stop stoptime segmentend",
    "duration": "duration dur",
}
_TIME_ROLES = ("start", "end", "duration")
_SECONDS_PER_UNIT = dict.fromkeys(("", "s", "sec", "secs", "seconds"), 1.0)
_SECONDS_PER_UNIT |= dict.fromkeys(("ms", "msec", "milliseconds"), 0.001)
_ROLE_AND_UNIT = {
    name + unit: (role, unit)
    for role, names in _HEADER_NAMES.items()
    for name in names.split()
    for unit in (_SECONDS_PER_UNIT if role in _TIME_ROLES else [""])
}
_POSITIONAL_ROLES = ("audio", "text", "speaker")
_DELIMITERS = "\t,;|"
_AUDIO_FILE = re.compile(
    r"\.(wav|flac|sph|ogg|oga|opus|mp3|aif[fc]?|au|caf|w64|rf64)\W*$", re.IGNORECASE
)
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


class Column(NamedTuple):
    position: int
    name: str
    """The header's spelling, or "column N"."""
    seconds_per_unit: float = 1


class Row(NamedTuple):
    location: str
    cells: dict[str, str]
    """The cell text by column role."""


class ManifestTable:
    """A manifest whose column roles come from its header, or else are audio, text and speaker."""

    def __init__(self, path: Path) -> None:
        self.path, self._lines = path, list(read_lines(path))
        self.header: list[str] = []
        self.columns: dict[str, Column] = {}
        self._first_row_index, self.delimiter, self._column_count = self._find_first_row()

    def log_columns(self) -> None:
        roles = ", ".join(f"{role} = {column.name}" for role, column in self.columns.items())
        used = {column.position for column in self.columns.values()}
        ignored = [name for index, name in enumerate(self.header) if name and index not in used]
        log_message(f"{self.path}: {roles}" + f"; ignored: {', '.join(ignored)}" * bool(ignored))

    def read_unused_columns(self) -> dict[Column, set[str]]:
        """Return the distinct non-empty values of each named column that has no role."""
        used = {column.position for column in self.columns.values()}
        values = {
            Column(i, name): set[str]() for i, name in enumerate(self.header) if i not in used
        }
        for _, cells in self._iterate_records() if values else ():
            for column, column_values in values.items():
                column_values.update(map(str.strip, cells[column.position : column.position + 1]))
        return {column: texts - {"", column.name} for column, texts in values.items()}

    def iterate_rows(self) -> Iterator[Row]:
        required_count = max(column.position for column in self.columns.values()) + 1
        for location, cells in self._iterate_records():
            stripped = [cell.strip() for cell in cells]
            # Files that were concatenated repeat the header.
            if not any(stripped) or stripped == self.header:
                continue
            if len(cells) < required_count or any(stripped[self._column_count :]):
                header_hint = " Without a header, the columns are audio, text and speaker."
                raise SenoneError(
                    f"{location} has {len(cells)} fields, not {self._column_count}; "
                    f"is a {self.delimiter!r} missing, or is there one in text that is not quoted?"
                    + ("" if self.header else header_hint)
                )
            yield Row(
                location, {role: cells[column.position] for role, column in self.columns.items()}
            )

    def _iterate_records(self) -> Iterator[tuple[str, list[str]]]:
        # The extra line is consumed with the last record only if that has an unclosed quote.
        lines = [*self._lines[self._first_row_index :], "\n"]
        reader, start = _read_cells(lines, self.delimiter), 0
        while start < len(lines):
            location = f"{self.path}, line {self._first_row_index + start + 1}"
            try:
                cells, end = next(reader)
            except csv.Error as error:
                raise SenoneError(f"{location}: {error}; is a quote not closed?") from None
            continuation = lines[start + 1 : end]
            if continuation and (end == len(lines) or any(map(self._is_row, continuation))):
                raise SenoneError(
                    f"{location} opens a quote that it does not close; "
                    'close it, or write a literal quote as "" inside a quoted field'
                )
            yield location, cells
            start = end

    def _is_row(self, line: str) -> bool:
        return any(_AUDIO_FILE.search(cell) for cell in line.split(self.delimiter))

    def _find_first_row(self) -> tuple[int, str, int]:
        """Set `header` and `columns`. Return the row's index, the delimiter and the cell count."""
        header_error = None
        for index, line in enumerate(self._lines):
            for delimiter in _DELIMITERS:
                cells = _split_line(line, delimiter)
                location = f"{self.path}, line {index + 1}"
                if len(cells) > 1 and _AUDIO_FILE.search(cells[0]) and not header_error:
                    self._assign_positional_columns(index, delimiter, cells)
                    return index, delimiter, len(self.header or self.columns)
                columns = _match_header(cells, location)
                if {"audio", "text"} <= columns.keys():
                    self.header, self.columns = cells, columns
                    return index + 1, delimiter, len(cells)
                if "audio" in columns and any(cells[1:]):
                    header_error = header_error or _make_header_error(location, cells)
        raise header_error or SenoneError(
            f"{self.path} needs a header with the columns audio, text and optionally speaker, "
            "or rows that start with an audio file"
        )

    def _assign_positional_columns(self, index: int, delimiter: str, cells: list[str]) -> None:
        while len(cells) > 2 and not cells[-1]:
            cells.pop()
        self.columns = {
            role: Column(position, f"column {position + 1}")
            for position, role in enumerate(_POSITIONAL_ROLES[: len(cells)])
        }
        # The line above is a title, or a header with an unknown name for the audio column.
        above = next((i for i in reversed(range(index)) if self._lines[i].strip()), None)
        header = [] if above is None else _split_line(self._lines[above], delimiter)
        if above is not None and len(cells) > 2 and sum(map(bool, header)) >= len(cells):
            location = f"{self.path}, line {above + 1}"
            self.header = header
            self.columns = {"audio": Column(0, header[0])} | _match_header(header, location)
            if "text" not in self.columns:
                raise _make_header_error(location, header)


def _make_header_error(location: str, cells: list[str]) -> SenoneError:
    return SenoneError(f"{location}: the header has no column named text: {', '.join(cells)}")


def _match_header(cells: list[str], location: str) -> dict[str, Column]:
    names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
    columns: dict[str, Column] = {}
    for name in sorted(_ROLE_AND_UNIT.keys() & names, key=list(_ROLE_AND_UNIT).index):
        (role, unit), position = _ROLE_AND_UNIT[name], names.index(name)
        if role not in columns and names.count(name) > 1:
            raise SenoneError(f"{location}: the header has two columns named {cells[position]}")
        columns.setdefault(role, Column(position, cells[position], _SECONDS_PER_UNIT[unit]))
    if "start" not in columns or "end" in columns:
        columns.pop("duration", None)
    return columns


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(_read_cells([line], delimiter))[0]]
    except csv.Error:
        return []


def _read_cells(lines: list[str], delimiter: str) -> Iterator[tuple[list[str], int]]:
    """Yield each record's cells, and the number of `lines` consumed so far."""
    if delimiter in ",;":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        yield from ((cells, reader.line_num) for cells in reader)
        return
    # In these files a sentence may open with a quote, so only a wholly quoted cell is unquoted.
    for line_count, line in enumerate(lines, 1):
        cells = line.removesuffix("\n").split(delimiter)
        matches = zip(map(_QUOTED_CELL.fullmatch, cells), cells, strict=True)
        yield (
            [match[1].replace('""', '"') if match else cell for match, cell in matches],
            line_count,
        )
