"""Finds signals that are copies of each other, in time linear in their total length.

Each frame gets a 32-bit hash of the signs of its spectral changes, after Haitsma and Kalker's
audio fingerprint. Equal hashes propose a pair and a time offset; correlation then decides.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Signal = NDArray[np.float32]

SAMPLE_RATE = 4000
"""The rate in Hz of the hashed audio. Telephone copies and lossy codecs preserve this band."""
HOP_SAMPLES = 32
_WINDOW_SAMPLES = 512
_BAND_EDGES = np.linspace(26, 224, 34).astype(int)  # FFT bins, from 200 to 1750 Hz
_BLOCK_FRAMES = 4096
_HASH_BITS = 32
_MIN_HASH_COUNT, _FRAMES_PER_HASH = 96, 6
_MIN_VOTES = 2
_MIN_OVERLAP_FRACTION = 0.5
_MIN_WAVEFORM_CORRELATION = 0.9
_MIN_FEATURE_CORRELATION = 0.8
_MIN_FEATURE_FRAMES = 15


class Sketch(NamedTuple):
    """A sample of a signal's frame hashes, selected by value so that copies share it."""

    hashes: NDArray[np.uint32]
    frames: NDArray[np.int32]


class Candidate(NamedTuple):
    first: int
    second: int
    offset: int
    """Frame `t + offset` of the first signal corresponds to frame `t` of the second."""


def sketch_audio(samples: Signal) -> Sketch:
    """Return the sketch of the mono `samples`, which must be at SAMPLE_RATE."""
    if len(samples) < _WINDOW_SAMPLES:
        return _make_sketch(np.zeros((0, _HASH_BITS), bool))
    windows = sliding_window_view(samples, _WINDOW_SAMPLES)[::HOP_SAMPLES]
    taper = np.hanning(_WINDOW_SAMPLES).astype(np.float32)
    blocks = []
    for start in range(0, len(windows), _BLOCK_FRAMES):
        spectra = np.fft.rfft(windows[start : start + _BLOCK_FRAMES] * taper)[:, : _BAND_EDGES[-1]]
        blocks.append(np.add.reduceat(np.abs(spectra), _BAND_EDGES[:-1], axis=1))
    differences = np.diff(np.concatenate(blocks), axis=1)
    return _make_sketch(differences[4:] > differences[:-4])


def sketch_features(features: Signal) -> Sketch:
    """Hash 8 differences of adjacent dimensions over 4 consecutive changes of 2 frames."""
    if len(features) < _MIN_FEATURE_FRAMES or features.shape[1] < 2:
        return _make_sketch(np.zeros((0, _HASH_BITS), bool))
    differences = np.diff(features[:, :9], axis=1)
    signs = np.take(differences[2:] > differences[:-2], range(8), axis=1, mode="wrap")
    return _make_sketch(np.hstack([signs[lag : len(signs) - 6 + lag] for lag in (0, 2, 4, 6)]))


def _make_sketch(bits: NDArray[np.bool_]) -> Sketch:
    hashes = np.ascontiguousarray(np.packbits(bits, axis=1)).view(np.uint32).ravel()
    # An odd multiplier permutes the values, so that the smallest are an unbiased sample.
    values, frames = np.unique(hashes * np.uint32(0x9E3779B1), return_index=True)
    count = max(_MIN_HASH_COUNT, len(hashes) // _FRAMES_PER_HASH)
    selected_indices = np.flatnonzero(values)[:count]  # Digital silence hashes to 0.
    return Sketch(values[selected_indices], frames[selected_indices].astype(np.int32))


def find_candidates(sketches: Sequence[Sketch], groups: Sequence[int]) -> Iterator[Candidate]:
    """Yield the pairs of sketches from different `groups` that share hashes at one offset.

    A hash is paired only with its first and its previous occurrence, which bounds the work
    and still connects all copies of a signal.
    """
    hashes = np.concatenate([sketch.hashes for sketch in sketches])
    order = np.argsort(hashes, kind="stable")
    lengths = [len(sketch.hashes) for sketch in sketches]
    sketch_indices = np.repeat(np.arange(len(sketches), dtype=np.int32), lengths)[order]
    frames = np.concatenate([sketch.frames for sketch in sketches])[order]
    hashes, group_of = hashes[order], np.asarray(groups)
    repeats = np.flatnonzero(hashes[1:] == hashes[:-1]) + 1
    first_indices = np.searchsorted(hashes, hashes[repeats])
    is_distinct = first_indices != repeats - 1
    earlier = np.concatenate([repeats - 1, first_indices[is_distinct]])
    later = np.concatenate([repeats, repeats[is_distinct]])
    votes = np.column_stack(
        [sketch_indices[earlier], sketch_indices[later], frames[earlier] - frames[later]]
    )
    votes = votes[group_of[votes[:, 0]] != group_of[votes[:, 1]]]
    proposals, counts = np.unique(votes, axis=0, return_counts=True)
    # A shift by a fraction of a frame divides the votes between two adjacent offsets.
    is_adjacent = (np.diff(proposals, axis=0) == (0, 0, 1)).all(axis=1)
    counts[:-1] += counts[1:] * is_adjacent
    best: dict[tuple[int, int], int] = {}
    for index in sorted(np.flatnonzero(counts >= _MIN_VOTES), key=lambda index: counts[index]):
        first, second, offset = proposals[index].tolist()
        best[first, second] = offset
    return (Candidate(*pair, offset) for pair, offset in sorted(best.items()))


def is_same_audio(first: Signal, second: Signal, offset: int) -> bool:
    """Compare the waveforms, at any gain and polarity, within 3 frames of `offset`."""
    # Differencing removes DC and hum, which different recordings may have in common.
    first, second = _get_overlap(np.diff(first), np.diff(second), offset * HOP_SAMPLES)
    if not (norm := np.linalg.norm(first) * np.linalg.norm(second)):
        return False
    max_lag = 3 * HOP_SAMPLES
    size = 1 << (len(first) + max_lag).bit_length()
    spectrum = np.fft.rfft(first, size) * np.fft.rfft(second, size).conj()
    # Interpolating by 4 finds a peak that lies between two samples.
    correlation = 4 * np.roll(np.fft.irfft(spectrum, 4 * size), 4 * max_lag)[: 8 * max_lag]
    return bool(np.abs(correlation).max() >= _MIN_WAVEFORM_CORRELATION * norm)


def is_same_features(first: Signal, second: Signal, offset: int) -> bool:
    """Return whether the second time differences of `first` and `second` correlate at `offset`."""
    if first.shape[1] != second.shape[1]:
        return False
    changes = [np.diff(features, 2, axis=0) for features in (first, second)]
    for shift in (offset, offset + 1):
        left, right = _get_overlap(changes[0], changes[1], shift)
        norms = np.linalg.norm(left, axis=0) * np.linalg.norm(right, axis=0)
        correlations = (left * right).sum(axis=0)[norms > 0] / norms[norms > 0]
        # Dither dominates the dimensions of empty bands, so only the upper quartile is tested.
        if len(correlations) and np.quantile(correlations, 0.75) >= _MIN_FEATURE_CORRELATION:
            return True
    return False


def _get_overlap(first: Signal, second: Signal, offset: int) -> tuple[Signal, Signal]:
    """Return the aligned parts, or empty arrays if they are under half of the shorter signal."""
    min_length = _MIN_OVERLAP_FRACTION * min(len(first), len(second))
    first, second = first[max(offset, 0) :], second[max(-offset, 0) :]
    length = min(len(first), len(second))
    length *= length >= min_length
    return first[:length], second[:length]
