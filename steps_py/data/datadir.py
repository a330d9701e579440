"""Kaldi's data directory."""

import hashlib
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.scp_paths import encode_scp_path
from steps_py.core.skipped_utterances import MAX_SKIPPED_FRACTION, format_skip_limit_error
from steps_py.core.text import read_table, write_table
from steps_py.records.staleness import check_indexed_archives

AUDIO_TABLES = ("wav.scp", "segments", "utt2spk")
UTTERANCE_TABLES = ("text", "segments", "feats.scp", "utt2num_frames", "utt2dur")
MAX_LATTICE_FRAMES = 6000
"""As in nnet1, lattice training skips utterances with more frames."""
SPEAKERS_UNKNOWN = "speakers_unknown"
"""An empty file that marks a set which may share speakers with the others."""
_END_TOLERANCE_SECONDS = 0.5
# Sphinx transcripts have the utterance id in parentheses after the end marker.
_SENTENCE_MARKER = re.compile(r"</s>\s*\(\S+\)$|</?s>", re.IGNORECASE)

Segment = tuple[str, float, float]
"""The recording, and the start and end in seconds. An end of -1 is the recording's."""


class Utterance(NamedTuple):
    name: str
    speaker: str
    audio: Path
    text: str
    interval: tuple[float, float] | None = None
    """The start and end in seconds, or None for the whole of `audio`."""


class DataDir:
    def __init__(self, path: Path, *required_files: str) -> None:
        require_files(path, "a data directory", "utt2spk", *required_files)
        self.path = path
        self._tables: dict[str, dict[str, str]] = {}
        self.utt2spk = self.read_table("utt2spk")
        if not self.utt2spk:
            raise SenoneError(f"{path / 'utt2spk'} lists no utterances")
        for utterance, speaker in self.utt2spk.items():
            if len(speaker.split()) != 1:
                raise SenoneError(f"{path / 'utt2spk'}: {utterance} must have exactly one speaker")

    def use_transcripts(self, path: Path) -> None:
        self._tables["text"] = read_transcripts(path)

    def has_file(self, name: str) -> bool:
        return name in self._tables or (self.path / name).exists()

    def read_table(self, name: str) -> dict[str, str]:
        if name not in self._tables:
            read = read_transcripts if name == "text" else read_table
            self._tables[name] = read(self.path / name)
        return self._tables[name]

    @cached_property
    def utterances_with_features(self) -> list[str]:
        """The ids in both utt2spk and feats.scp. Raises SenoneError if too many lack features."""
        require_files(self.path, "a data directory with features", "feats.scp")
        check_indexed_archives(self.path / "feats.scp")
        utterances = [name for name in self.utt2spk if name in self.read_table("feats.scp")]
        if not utterances:
            raise SenoneError(f"{self.path}: feats.scp and utt2spk have no utterance in common")
        skip_reasons = dict.fromkeys(
            sorted(self.utt2spk.keys() - set(utterances)), "has no features"
        )
        if len(skip_reasons) > MAX_SKIPPED_FRACTION * len(self.utt2spk):
            summary = format_skip_limit_error(skip_reasons, len(self.utt2spk))
            raise SenoneError(f"{self.path / 'feats.scp'}: {summary}")
        return utterances

    def get_segment(self, utterance: str) -> Segment:
        if not self.has_file("segments"):
            return utterance, 0, -1
        if segment := parse_segment(self.read_table("segments").get(utterance, "")):
            return segment
        raise SenoneError(
            f"{self.path / 'segments'}: {utterance} needs `recording start end` with start <= end"
        )

    def get_channel(self, utterance: str, default: int | None = None) -> int | None:
        """Return the optional fifth field of the utterance's line in `segments`."""
        fields = (
            self.read_table("segments").get(utterance, "").split()
            if self.has_file("segments")
            else []
        )
        return int(fields[3]) if len(fields) == 4 and fields[3].isdecimal() else default

    def group_by_speaker(self, utterances: Iterable[str]) -> dict[str, list[str]]:
        return group_by_speaker(self.utt2spk, utterances)

    def write_subset(
        self, utterances: Collection[str], output_directory: Path, skip: Collection[str] = ()
    ) -> None:
        write_speakers(output_directory, {name: self.utt2spk[name] for name in utterances})
        recordings = {self.get_segment(name)[0] for name in utterances}
        keys_by_table: dict[str, Collection[str]] = dict.fromkeys(UTTERANCE_TABLES, utterances)
        keys_by_table |= dict.fromkeys(("wav.scp", "reco2file_and_channel"), recordings)
        keys_by_table |= dict.fromkeys(
            ("cmvn.scp", "spk2gender"), self.group_by_speaker(utterances).keys()
        )
        for name, keys in keys_by_table.items():
            if self.has_file(name) and name not in skip:
                table = self.read_table(name)
                write_table(
                    output_directory / name, {key: table[key] for key in keys if key in table}
                )

    @contextmanager
    def open_normalised_copy(self) -> Iterator[Path]:
        """Yield a temporary copy of the tables, sorted and normalised as Kaldi requires."""
        with tempfile.TemporaryDirectory() as directory:
            self.write_subset(self.utterances_with_features, Path(directory))
            yield Path(directory)

    def split_by_speaker(
        self, job_count: int, output_directory: Path, utterances: Collection[str] | None = None
    ) -> list[Path]:
        """Write up to `job_count` data directories of similar size under `output_directory`.

        Each speaker's `utterances` are assigned to one directory. Return the directories.
        """
        utterances = sorted(self.utterances_with_features if utterances is None else utterances)
        if message := find_order_error(self.utt2spk, utterances):
            raise SenoneError(f"{self.path / 'utt2spk'}: {message}")
        job_utterances: dict[int, list[str]] = defaultdict(list)
        assigned_count = 0
        for group in self.group_by_speaker(utterances).values():
            job_utterances[
                int((assigned_count + len(group) / 2) * job_count / len(utterances))
            ] += group
            assigned_count += len(group)
        job_dirs = [output_directory / f"job{job}" for job in range(1, len(job_utterances) + 1)]
        for job_dir, names in zip(job_dirs, job_utterances.values(), strict=True):
            self.write_subset(names, job_dir)
        return job_dirs


def strip_sentence_markers(text: str) -> str:
    """Remove <s> and </s>, which are a language model's symbols and are never spoken.

    >>> strip_sentence_markers("<s> GO ON</s> (an1-b)")
    'GO ON'
    """
    stripped, marker_count = _SENTENCE_MARKER.subn(" ", text)
    return " ".join(stripped.split()) if marker_count else text


def read_transcripts(path: Path) -> dict[str, str]:
    return {name: strip_sentence_markers(text) for name, text in read_table(path).items()}


def parse_segment(line: str) -> Segment | None:
    """Parse `recording start end [channel]`. Return None if `line` is malformed."""
    fields = line.split()
    try:
        recording, first, last = fields[:3] if fields[3:] and fields[3].isdecimal() else fields
        start, end = max(float(first), 0), float(last)
    except ValueError:
        return None
    return (recording, start, end) if start < math.inf > end and not 0 <= end < start else None


def exceeds_recording(segment: Segment, seconds: float) -> bool:
    """Return whether `segment` exceeds a non-empty recording of `seconds` by more than 0.5 s."""
    return 0 < seconds < max(segment[1:]) - _END_TOLERANCE_SECONDS


def find_order_error(speaker_of: Mapping[str, str], utterances: Iterable[str]) -> str | None:
    for first, second in pairwise(sorted(utterances)):
        if speaker_of[first] > speaker_of[second]:
            return (
                f"{first} sorts before {second}, but its speaker sorts after; "
                "Kaldi requires the same sort order, so prefix utterance ids with the speaker id"
            )
    return None


def group_by_speaker(
    speaker_of: Mapping[str, str], utterances: Iterable[str]
) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in sorted(utterances):
        groups[speaker_of[name]].append(name)
    return dict(groups)


def write_speakers(output_directory: Path, speaker_of: Mapping[str, str]) -> None:
    write_table(output_directory / "utt2spk", speaker_of)
    groups = group_by_speaker(speaker_of, speaker_of)
    write_table(
        output_directory / "spk2utt",
        {speaker: " ".join(names) for speaker, names in groups.items()},
    )


def write_data_dir(output_directory: Path, utterances: Collection[Utterance]) -> None:
    write_speakers(
        output_directory, {utterance.name: utterance.speaker for utterance in utterances}
    )
    write_table(
        output_directory / "text", {utterance.name: utterance.text for utterance in utterances}
    )
    paths = {utterance.name: encode_scp_path(utterance.audio) for utterance in utterances}
    if not any(utterance.interval for utterance in utterances):
        write_table(output_directory / "wav.scp", paths)
        return
    # A recording's id is derived from its path, so that it is the same in every set.
    recording_ids = {
        path: f"recording-{hashlib.sha256(path.encode()).hexdigest()[:16]}"
        for path in paths.values()
    }
    write_table(
        output_directory / "wav.scp", {recording: path for path, recording in recording_ids.items()}
    )
    segments = {
        utterance.name: f"{recording_ids[paths[utterance.name]]} {start} {end}"
        for utterance in utterances
        for start, end in [utterance.interval or (0, -1)]
    }
    write_table(output_directory / "segments", segments)
