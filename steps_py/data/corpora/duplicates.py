"""Finds utterances with the same audio content, and rejects them across train and test."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.core.machine import count_available_cores
from steps_py.core.progress import log_message, track_progress
from steps_py.data.corpora.signal_match import (
    SAMPLE_RATE,
    Signal,
    Sketch,
    find_candidates,
    is_same_audio,
    is_same_features,
    sketch_audio,
    sketch_features,
)
from steps_py.data.datadir import DataDir
from steps_py.data.recordings import cut_segment, read_recording
from steps_py.kaldi.archive import (
    is_archive_offset,
    read_indexed_matrices,
    read_matrix_at_offset,
    read_through_kaldi,
)

_EXAMPLE_COUNT = 5
_MAX_SHARED_FRACTION = 0.1
"""Of a test set, in dev. Dev only selects a few weights, so a few copies cause no bias."""
_MIN_DURATION_SECONDS = 0.1
_MAX_PADDING_SECONDS = 0.5
"""Adjacent segments are often padded, so they may overlap by this much, up to half of either."""

Pair = tuple[int, int]


class Item(NamedTuple):
    data: DataDir
    utterance: str
    group: int
    """Items of one group are not compared."""

    @property
    def recording(self) -> tuple[DataDir, str, int | None]:
        return (
            self.data,
            self.data.get_segment(self.utterance)[0],
            self.data.get_channel(self.utterance),
        )


class _Span(NamedTuple):
    start: float
    end: float
    item_index: int


def check_leaks(train: DataDir, held_out_sets: Sequence[DataDir]) -> str:
    """Raise SenoneError if any of `held_out_sets` has audio of `train`, or much of another's.

    Return the kind of data that was compared: "audio" or "features".
    """
    sets = [train, *held_out_sets]
    # One set may serve as both dev and test, because the table then marks the test figure.
    texts = [data.read_table("text") if data.has_file("text") else {} for data in held_out_sets]
    groups = [0, *(1 + (texts.index(text) if text else i) for i, text in enumerate(texts))]
    items = [
        Item(data, name, group)
        for data, group in zip(sets, groups, strict=True)
        for name in data.utt2spk
    ]
    pairs, compared_kind = _find_pairs(sets, items)
    leaks: dict[tuple[DataDir, DataDir], dict[str, str]] = defaultdict(dict)
    for original, copy in ((items[first], items[second]) for first, second in sorted(pairs)):
        leaks[original.data, copy.data].setdefault(copy.utterance, original.utterance)
    if summaries := [
        _describe_leaks(source, data, originals)
        for (source, data), originals in leaks.items()
        if source is train or len(originals) > _MAX_SHARED_FRACTION * len(data.utt2spk)
    ]:
        hint = "The error rate would be too low. Remove these utterances from one of the sets"
        raise SenoneError("\n".join([*summaries, hint]))
    return compared_kind


def _find_pairs(sets: Sequence[DataDir], items: Sequence[Item]) -> tuple[set[Pair], str]:
    has_features = all(data.has_file("feats.scp") for data in sets)
    if all(data.has_file("wav.scp") for data in sets):
        try:
            return find_duplicate_audio(items), "audio"
        except SenoneError as error:
            if not has_features:
                raise
            log_message(f"Comparing features instead of audio: {error}")
    if not has_features:
        paths = ", ".join(str(data.path) for data in sets)
        raise SenoneError(f"{paths} must all have wav.scp, or all have feats.scp")
    return _find_duplicate_features(items) | _find_overlapping_segments(items), "features"


def _describe_leaks(source: DataDir, data: DataDir, originals: Mapping[str, str]) -> str:
    def describe_utterance(data: DataDir, utterance: str) -> str:
        audio = data.read_table("wav.scp") if data.has_file("wav.scp") else {}
        entry = audio.get(data.get_segment(utterance)[0])
        return f"{utterance} ({entry})" if entry else utterance

    examples = [
        f"\n  {describe_utterance(data, copy)} = {describe_utterance(source, original)}"
        for copy, original in sorted(originals.items())[:_EXAMPLE_COUNT]
    ]
    return (
        f"{len(originals)} of {len(data.utt2spk)} utterances of {data.path} have the same "
        f"audio as utterances of {source.path}, such as:{''.join(examples)}"
    )


def find_duplicate_audio(items: Sequence[Item], skip_unreadable: bool = False) -> set[Pair]:
    """Return pairs of indices, lower first, of items that are copies or overlapping segments."""
    by_recording = defaultdict(list)
    for index, item in enumerate(items):
        by_recording[item.recording].append(index)
    sketches = [sketch_audio(np.empty(0, np.float32))] * len(items)
    spans: dict[bytes, list[_Span]] = defaultdict(list)

    def read_samples(data: DataDir, recording: str, channel: int | None) -> Signal:
        return read_recording(data, SAMPLE_RATE, recording, channel)

    def cut_item_segment(samples: Signal, item: Item) -> Signal:
        return cut_segment(samples, SAMPLE_RATE, item.data.get_segment(item.utterance))

    def scan_recording(indices: list[int]) -> None:
        with suppress(*[SenoneError] * skip_unreadable):
            samples = read_samples(*items[indices[0]].recording)
            digest = hashlib.sha256(samples).digest()
            for index in indices:
                item = items[index]
                segment, start = (
                    cut_item_segment(samples, item),
                    item.data.get_segment(item.utterance)[1],
                )
                seconds = len(segment) / SAMPLE_RATE
                if seconds >= _MIN_DURATION_SECONDS and segment.any():
                    sketches[index] = sketch_audio(segment)
                    spans[digest].append(_Span(start, start + seconds, index))

    pipelines: list[list[int]] = []
    files: list[list[int]] = []
    for (data, recording, _), indices in by_recording.items():
        is_pipeline = data.read_table("wav.scp").get(recording, "").endswith("|")
        (pipelines if is_pipeline else files).append(indices)
    pool = ThreadPoolExecutor(count_available_cores())
    try:
        # Pipelines run in the main thread, where an interrupt kills them.
        scans = chain(pool.map(scan_recording, files), map(scan_recording, pipelines))
        for _scan in track_progress(scans, "comparing audio", len(by_recording), "recordings"):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
    pairs = {pair for group in spans.values() for pair in _find_overlaps(group, items)}
    read_cached = lru_cache(maxsize=4)(read_samples)
    for first, second, offset in find_candidates(sketches, [item.group for item in items]):
        if (first, second) not in pairs:
            left, right = (
                cut_item_segment(read_cached(*items[i].recording), items[i])
                for i in (first, second)
            )
            if is_same_audio(left, right, offset):
                pairs.add((first, second))
    return pairs


def _find_overlaps(spans: list[_Span], items: Sequence[Item]) -> Iterator[Pair]:
    """Yield the items of different groups whose `spans`, all of one recording, overlap."""
    latest: dict[int, _Span] = {}  # For each group, the span that ends last so far.
    for span in sorted(spans):
        latest = {group: other for group, other in latest.items() if other.end > span.start}
        own_group = items[span.item_index].group
        for group, other in latest.items():
            overlap = min(span.end, other.end) - span.start
            shorter = min(span.end - span.start, other.end - other.start)
            if group != own_group and overlap > min(_MAX_PADDING_SECONDS, shorter / 2):
                first, second = sorted((span.item_index, other.item_index))
                yield first, second
        latest[own_group] = max(span, latest.get(own_group, span), key=lambda span: span.end)


def _find_overlapping_segments(items: Sequence[Item]) -> set[Pair]:
    """Return the index pairs of `items` whose segments overlap, without reading audio.

    A recording is identified by its wav.scp entry, or else by its id.
    """
    has_entries = all(data.has_file("wav.scp") for data in {item.data for item in items})
    spans = defaultdict(list)
    for index, (data, utterance, _) in enumerate(items):
        if data.has_file("segments"):
            recording, start, end = data.get_segment(utterance)
            key = data.read_table("wav.scp").get(recording, recording) if has_entries else recording
            span = _Span(start, end if end >= 0 else math.inf, index)
            spans[key, data.get_channel(utterance)].append(span)
    return {pair for group in spans.values() for pair in _find_overlaps(group, items)}


def _find_duplicate_features(items: Sequence[Item]) -> set[Pair]:
    sketches: dict[tuple[DataDir, str], Sketch] = {}
    for data in dict.fromkeys(item.data for item in items):
        matrices = read_indexed_matrices(data.path / "feats.scp")
        for name, matrix in track_progress(
            matrices, str(data.path), len(data.utt2spk), "utterances"
        ):
            sketches[data, name] = sketch_features(matrix)
    empty = sketch_features(np.empty((0, 0), np.float32))
    ordered = [sketches.get((item.data, item.utterance), empty) for item in items]
    return {
        (first, second)
        for first, second, offset in find_candidates(ordered, [item.group for item in items])
        if is_same_features(_read_features(items[first]), _read_features(items[second]), offset)
    }


def _read_features(item: Item) -> Signal:
    target = item.data.read_table("feats.scp")[item.utterance]
    if is_archive_offset(target):
        return read_matrix_at_offset(target)
    return dict(read_through_kaldi({item.utterance: target}, item.data.path))[item.utterance]
