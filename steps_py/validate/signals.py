"""Validates the audio files and feature archives that a data directory references."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.core.progress import track_progress
from steps_py.core.scp_paths import decode_scp_path
from steps_py.data.audio import read_audio_duration
from steps_py.data.datadir import MAX_LATTICE_FRAMES, Segment, exceeds_recording
from steps_py.kaldi.archive import is_archive_offset, read_matrix_at_offset, read_through_kaldi
from steps_py.kaldi.objects import Floats
from steps_py.validate.findings import Findings

_MIN_FRAME_COUNT = 3
"""One frame for each HMM state of a phone."""


def check_audio(
    findings: Findings, recordings: Mapping[str, str], segments: Mapping[str, Segment]
) -> None:
    """Check the header and duration of each file in `recordings`. Pipelines are not run."""
    durations, unreadable = {}, []
    for name, entry in recordings.items():
        try:
            if not entry.endswith("|"):
                durations[name] = read_audio_duration(Path(decode_scp_path(entry)))
        except SenoneError as error:
            unreadable.append(f"{name} ({entry}: {error})")
    findings.add_finding("error", "wav.scp", "recordings cannot be read", unreadable)
    findings.add_finding(
        "note",
        "wav.scp",
        "recordings are empty",
        [name for name in durations if not durations[name]],
    )
    out_of_range = [
        name
        for name, segment in segments.items()
        if segment[0] in durations and exceeds_recording(segment, durations[segment[0]])
    ]
    findings.add_finding(
        "error", "segments", "utterances extend past the end of their recording", out_of_range
    )


def check_features(
    findings: Findings, features: Mapping[str, str], statistics: Mapping[str, str]
) -> None:
    by_dimension, lengths, constant_utterances = defaultdict(list), {}, []
    varying_masks: dict[int, np.ndarray] = {}
    for name, matrix in _read_checked_matrices(findings, "feats.scp", features):
        lengths[name], dimension = matrix.shape
        if len(matrix):
            by_dimension[dimension].append(name)
            is_varying = (matrix != matrix[0]).any(0)
            varying_masks[dimension] = varying_masks.get(dimension, False) | is_varying
            constant_utterances += [name] * (
                len(matrix) >= _MIN_FRAME_COUNT and not is_varying.any()
            )
    expected_dimension = max(by_dimension, key=lambda dim: len(by_dimension[dim]), default=0)
    for dimension in by_dimension.keys() - {expected_dimension}:
        message = f"utterances have {dimension} dimensions, not {expected_dimension}"
        findings.add_finding("error", "feats.scp", message, by_dimension[dimension])
    notes = {
        "dimensions (0-based) are constant within an utterance": [
            str(column)
            for column in np.flatnonzero(~varying_masks.get(expected_dimension, np.ones(0, bool)))
        ],
        "utterances have only identical frames": constant_utterances,
        f"utterances have under {_MIN_FRAME_COUNT} frames, and cannot be aligned": [
            name for name, frame_count in lengths.items() if frame_count < _MIN_FRAME_COUNT
        ],
        f"utterances have over {MAX_LATTICE_FRAMES} frames, and lattice training skips them": [
            name for name, frame_count in lengths.items() if frame_count > MAX_LATTICE_FRAMES
        ],
    }
    for message, items in notes.items():
        findings.add_finding("note", "feats.scp", message, items)
    mismatched_speakers = [
        speaker
        for speaker, matrix in _read_checked_matrices(findings, "cmvn.scp", statistics)
        if expected_dimension and matrix.shape[1] != expected_dimension + 1
    ]
    findings.add_finding(
        "error",
        "cmvn.scp",
        f"statistics do not have {expected_dimension} dimensions",
        mismatched_speakers,
    )


def _read_checked_matrices(
    findings: Findings, file_name: str, index: Mapping[str, str]
) -> Iterator[tuple[str, Floats]]:
    unreadable, non_finite = dict.fromkeys(index, "Kaldi cannot read it"), []
    label = str(findings.directory / file_name)
    for name, matrix in track_progress(
        _read_available_matrices(index, unreadable), label, len(index), "entries"
    ):
        del unreadable[name]
        non_finite += [name] * (not np.isfinite(matrix).all())
        yield name, matrix
    findings.add_finding(
        "error",
        file_name,
        "entries cannot be read",
        [f"{name} ({reason})" for name, reason in unreadable.items()],
    )
    findings.add_finding(
        "error", file_name, "entries have values that are NaN or infinite", non_finite
    )


def _read_available_matrices(
    index: Mapping[str, str], reasons: dict[str, str]
) -> Iterator[tuple[str, Floats]]:
    for name in filter(lambda name: is_archive_offset(index[name]), index):
        try:
            yield name, read_matrix_at_offset(index[name])
        except SenoneError as error:
            reasons[name] = str(error)
    if command_entries := {
        name: target for name, target in index.items() if not is_archive_offset(target)
    }:
        with suppress(SenoneError):  # The caller reports entries that are not yielded.
            yield from read_through_kaldi(command_entries, "", "scp,p")
