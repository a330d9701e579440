"""Parses the rows of a CSV or TSV manifest into validated entries and utterances."""

import math
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.data.corpora.manifest_table import ManifestTable, Row
from steps_py.data.datadir import Utterance, exceeds_recording, strip_sentence_markers

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("dev", "devel", "development", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation"), "test"),
}
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?((?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?)")
_START_NAME = re.compile("start|begin|onset|offset|^from|^t0$|^tmin$|^xmin$", re.IGNORECASE)
_SIZE_OR_DURATION = re.compile(r"[1-9]\d{3,}|\d+\.\d+")

Interval = tuple[float, float]


class Entry(NamedTuple):
    audio: Path
    interval: Interval | None
    text: str
    speaker: str | None
    split: str | None


def read_manifest(path: Path) -> list[Entry]:
    """Return the distinct rows, sorted by audio path, and log the role of each column."""
    table = ManifestTable(path)
    _assign_unknown_columns(table)
    rows = list(table.iterate_rows())
    _check_roles(table, rows)
    entries: dict[tuple[Path, Interval], Entry] = {}
    for row in rows:
        entry = _parse_row(table, row)
        if entries.setdefault((entry.audio, entry.interval or (0, -1)), entry) != entry:
            raise SenoneError(
                f"{row.location}: {entry.audio} appears twice, with different text, speaker or "
                "split; parts of one recording need the columns start and end"
            )
    if not any(entry.text for entry in entries.values()):
        raise SenoneError(f"{path} has no rows with text")
    table.log_columns()
    if repeated_count := len(rows) - len(entries):
        log_message(f"{path}: {repeated_count} repeated rows are skipped")
    if empty_rows := [row for row in rows if not row.cells["text"].strip()]:
        log_message(f"{empty_rows[0].location}: the text is empty ({len(empty_rows)} such rows)")
    return [entries[key] for key in sorted(entries)]


def _assign_unknown_columns(table: ManifestTable) -> None:
    """Use a column of set names as the split. Raise SenoneError for unlabelled start times."""
    for column, values in table.read_unused_columns().items():
        splits = set(map(_parse_split, values))
        if "split" not in table.columns and "train" in splits and None not in splits:
            table.columns["split"] = column
        are_times = all(map(_TIME.fullmatch, values)) and any(value.strip("0.") for value in values)
        if "start" not in table.columns and _START_NAME.search(column.name) and are_times:
            raise SenoneError(
                f"{table.path}: the column {column.name} may contain start times of an unknown "
                "unit; name the columns start and end (seconds) or start_ms and end_ms"
            )


def _check_roles(table: ManifestTable, rows: list[Row]) -> None:
    """Validate the column roles of `table` against `rows`. Correct them or raise SenoneError."""
    columns, path = table.columns, table.path
    values = {role: {row.cells[role].strip() for row in rows} for role in columns}
    if "start" in columns and not {"end", "duration"} & columns.keys():
        raise SenoneError(f"{path} has the column {columns['start'].name}, but no end or duration")
    is_ambiguous = "split" in columns and "split" not in columns["split"].name.lower()
    if is_ambiguous and not any(map(_parse_split, values["split"])):
        del columns["split"]  # A "set" or "subset" of another kind.
    if table.header or not rows:
        return
    if all(map(_SIZE_OR_DURATION.fullmatch, values["text"])):
        raise SenoneError(
            f"{path} has no header, and column 2 contains only numbers, such as "
            f"{min(values['text'])}; add a header that names the columns audio and text"
        )
    if "speaker" not in columns:
        return
    if values["speaker"] <= _SPLIT_NAMES.keys():
        columns["split"] = columns.pop("speaker")
        for row in rows:
            row.cells["split"] = row.cells.pop("speaker")
    elif table.delimiter != "\t" and len(values["speaker"]) == len(values["audio"]):
        raise SenoneError(
            f"{path}: the third field differs on every line. If it is the speaker, add the header "
            "audio,text,speaker; if it is more text, put the text in quotes"
        )


def _parse_row(table: ManifestTable, row: Row) -> Entry:
    fields = {
        role: unicodedata.normalize("NFC", " ".join(row.cells[role].split()))
        for role in table.columns
    }
    audio = _find_audio(table.path.parent, row)
    if fields.get("speaker") == "":
        raise SenoneError(f"{row.location} has no speaker")
    split = _parse_split(fields.get("split", ""))
    if "split" in fields and not split:
        raise SenoneError(
            f"{row.location}: {table.columns['split'].name} must be train, dev or test, "
            f"not '{fields['split']}'"
        )
    interval = _parse_interval(table, row)
    if interval:
        _check_interval(audio, interval, row.location)
    text = strip_sentence_markers(fields["text"])
    return Entry(audio, interval, text, fields.get("speaker"), split)


def _find_audio(directory: Path, row: Row) -> Path:
    """Resolve the audio path of `row` against `directory`.

    The exact cell value is tried first, because a file name may end in spaces.
    """
    cell = row.cells["audio"]
    if not cell.strip():
        raise SenoneError(f"{row.location}: the audio field is empty")
    portable = cell.strip().replace("\\", "/")
    names = (cell, cell.strip(), *(unicodedata.normalize(f, portable) for f in ("NFC", "NFD")))
    # Common Voice lists bare names, and stores the files in clips/.
    for path in (base / name for base in (directory, directory / "clips") for name in names):
        if os.path.isfile(path):
            return path
    raise SenoneError(f"{row.location}: there is no audio file {directory / cell.strip()}")


def _parse_split(value: str) -> str | None:
    """Map a value such as "Validation" or "train-clean-100" to train, dev or test."""
    return _SPLIT_NAMES.get(re.split(r"[^a-z]", unicodedata.normalize("NFKC", value).lower())[0])


def _parse_interval(table: ManifestTable, row: Row) -> Interval | None:
    roles = [role for role in ("start", "end", "duration") if role in table.columns]
    if not any(row.cells[role].strip() for role in roles):
        return None
    times = {}
    for role in roles:
        column, value = table.columns[role], row.cells[role].strip()
        if not (match := _TIME.fullmatch(unicodedata.normalize("NFKC", value))):
            raise SenoneError(
                f"{row.location}: {column.name} must be seconds or [H:]M:S, not '{value}'"
            )
        hours, minutes, seconds = (float(field.replace(",", ".")) for field in match.groups("0"))
        times[role] = (3600 * hours + 60 * minutes + seconds) * column.seconds_per_unit
    start = times.get("start", 0.0)
    end = times["end"] if "end" in times else start + times["duration"]
    if not start < end < math.inf:
        raise SenoneError(f"{row.location}: the end, {end:g} s, must follow the start, {start:g} s")
    return round(start, 6), round(end, 6)


def _check_interval(audio: Path, interval: Interval, location: str) -> None:
    if exceeds_recording(
        ("", *interval), seconds := _get_duration(audio, audio.stat().st_mtime_ns)
    ):
        raise SenoneError(
            f"{location}: the end, {interval[1]:g} s, exceeds the {seconds:.2f} s of {audio}; "
            "times must be in seconds, or in columns named start_ms and end_ms"
        )


@cache
def _get_duration(audio: Path, _modification_time: int) -> float:
    """Return the duration of `audio` in seconds, or 0 if it is unreadable."""
    from steps_py.data.audio import read_audio_duration

    with suppress(SenoneError):
        return read_audio_duration(audio)
    return 0


def make_utterances(entries: Sequence[Entry], known_ids: Collection[str] = ()) -> list[Utterance]:
    """Assign utterance and speaker ids to `entries`, which must cover all sets.

    Speaker ids start with a number, so that they sort like the utterance ids. A speaker in
    `known_ids`, the ids of the corpus's Kaldi directories, keeps that id. An entry without a
    speaker gets its utterance id as its speaker id.
    """
    spellings: dict[str, str] = {}
    for entry in entries:
        if entry.speaker:
            spellings.setdefault(_normalise_speaker(entry.speaker), entry.speaker)
    keys = sorted(spellings, key=spellings.__getitem__)
    speaker_ids = {key: f"{i:06}-{_sanitise_id(spellings[key])}" for i, key in enumerate(keys)}
    speaker_ids |= {_normalise_speaker(speaker): speaker for speaker in known_ids}
    utterances = []
    for index, entry in enumerate(entries):
        name = f"{index:07}-{_sanitise_id(entry.audio.stem)}"
        speaker = speaker_ids[_normalise_speaker(entry.speaker)] if entry.speaker else None
        name = f"{speaker}-{name}" if speaker else name
        utterances.append(Utterance(name, speaker or name, entry.audio, entry.text, entry.interval))
    return utterances


def _normalise_speaker(name: str) -> str:
    """Return a key for `name` that ignores case, Unicode form, trailing dots and a `.0` suffix."""
    return re.sub(r"(?<=\d)\.0$|\.+$", "", unicodedata.normalize("NFKC", name).casefold())


def _sanitise_id(name: str) -> str:
    return re.sub(r"\W+", "_", name)[:24]
