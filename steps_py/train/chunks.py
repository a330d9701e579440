"""Batches of sequences of consecutive frames, for networks that have temporal context."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from steps_py.kaldi.objects import Doubles, Longs
from steps_py.kernels.device import copy_to_device
from steps_py.models.frames import Frames
from steps_py.train.config import BatchConfig


@dataclasses.dataclass(frozen=True)
class SequenceSampler:
    """Cuts a buffer into batches. With `rng`, shuffles them and perturbs each sequence's tempo."""

    config: BatchConfig
    stride: int
    """Feature frames per output frame."""
    tempo_perturbation: float
    rng: np.random.Generator | None
    keeps_whole_utterances: bool

    def iterate_batches(self, buffer: Frames) -> Iterator[tuple[Longs, Frames]]:
        """Yield each batch's row indices in `buffer`, and its frames.

        A sequence ends wherever a chunk or an utterance does.
        """
        lengths = buffer.get_sequence_lengths().numpy()
        ends = lengths.cumsum()
        if self.keeps_whole_utterances:
            batches = self._group_utterances(lengths)
        else:
            batches = self._cut_chunks(len(buffer))
        for indices in batches:
            chunk_length = None if self.keeps_whole_utterances else indices.shape[1]
            rows = indices.ravel()
            is_first = np.diff(np.searchsorted(ends, rows, "right"), prepend=-1) != 0
            is_first[:: chunk_length or len(rows)] = True
            sequence_lengths = np.diff(np.flatnonzero(is_first), append=len(rows))
            frames = dataclasses.replace(
                buffer.select_frames(copy_to_device(rows, buffer.spans.device)),
                sequence_lengths=torch.from_numpy(sequence_lengths),
                chunk_length=chunk_length,
                stride=self.stride,
            )
            yield rows, frames

    def _sample_strides(self, count: int) -> Doubles:
        """Return the feature frames per output frame of each of `count` sequences."""
        limit = self.tempo_perturbation
        tempos = 1 + self.rng.uniform(-limit, limit, count) if self.rng else np.ones(count)
        return self.stride * tempos

    def _cut_chunks(self, frame_count: int) -> Iterator[Longs]:
        """Yield row indices of shape (chunks, chunk length). A chunk may span utterances."""
        rng, stride = self.rng, self.stride
        length = max(min(self.config.chunk_frames, frame_count // stride), 1)
        strides = self._sample_strides(
            2 + int(frame_count / (length * stride * (1 - self.tempo_perturbation)))
        )
        # A random phase varies the chunk boundaries, and which frames subsampling selects.
        starts = length * (strides.cumsum() - strides) - (rng.uniform(0, stride) if rng else 0)
        indices = (starts[:, None] + strides[:, None] * np.arange(length)).round().astype(np.int64)
        chunk_count = max(int(np.count_nonzero(indices[:, -1] < frame_count)), 1)
        indices = indices[:chunk_count].clip(0, frame_count - 1)
        batch_size = max(self.config.minibatch_size // length, 1)
        if rng:
            # A last batch of a few chunks would have a noisy gradient.
            indices = rng.permutation(indices)[: max(chunk_count // batch_size, 1) * batch_size]
        return (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))

    def _group_utterances(self, lengths: Longs) -> Iterator[Longs]:
        """Yield the row indices of adjacent utterances: one, or up to `minibatch_size` frames."""
        strides = self._sample_strides(len(lengths))
        phases = self.rng.uniform(0, self.stride, len(lengths)) if self.rng else 0 * strides
        counts = np.ceil(lengths / strides).astype(np.int64)
        groups: list[list[Longs]] = []
        row_count = 0
        for index, start in enumerate(lengths.cumsum() - lengths):
            if not groups or row_count + counts[index] > self.config.minibatch_size:
                groups.append([])
                row_count = 0
            times = (phases[index] + strides[index] * np.arange(counts[index])).astype(np.int64)
            groups[-1].append(start + times.clip(max=lengths[index] - 1))
            row_count += counts[index]
        order = self.rng.permutation(len(groups)) if self.rng else range(len(groups))
        return (np.concatenate(groups[index]) for index in order)
