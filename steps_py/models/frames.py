"""Batches of frames. Windows are spliced when a batch is used, and never stored."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from steps_py.kaldi.objects import Floats
from steps_py.kernels.device import copy_to_device

ROW_MULTIPLE = 64
"""Batches are padded to a multiple of this, because oneDNN compiles a kernel for each shape."""


@dataclass(frozen=True)
class Frames:
    """A selection of the frames of a buffer of concatenated utterances."""

    features: Tensor
    spans: Tensor
    """For each selected frame: its row in `features`, and its utterance's first and last row."""
    sequence_lengths: Tensor | None = None
    """On the CPU: the lengths of the runs of frames that may be each other's context.

    Any frames after the last run are padding.
    """
    chunk_length: int | None = None
    """Set if the frames were cut as chunks of equal length, each of one or more sequences."""
    stride: int = 1
    """The nominal number of feature frames between consecutive frames of a sequence."""

    @classmethod
    def from_utterances(cls, utterances: Sequence[Floats], device: torch.device) -> Self:
        features = copy_to_device(np.concatenate(utterances), device)
        sequence_lengths = torch.tensor([len(utterance) for utterance in utterances])
        lengths = copy_to_device(sequence_lengths, device)
        ends = lengths.cumsum(0)
        limits = torch.stack([ends - lengths, ends - 1], 1)
        limits = limits.repeat_interleave(lengths, 0, output_size=len(features))
        spans = torch.cat([torch.arange(len(features), device=device)[:, None], limits], 1)
        return cls(features, spans, sequence_lengths)

    def __len__(self) -> int:
        return len(self.spans)

    def select_frames(self, indices: Tensor | slice) -> Self:
        """Return the frames at `indices`, without the boundaries of sequences and chunks."""
        return type(self)(self.features, self.spans[indices], stride=self.stride)

    def select_sequences(self, rows: slice) -> Self:
        """Return the frames of `rows`, which starts and stops at boundaries of groups."""
        if (lengths := self.sequence_lengths) is None:
            return self.select_frames(rows)
        ends = lengths.cumsum(0)
        lengths = lengths[(ends > rows.start) & (ends <= rows.stop)]
        return dataclasses.replace(self, spans=self.spans[rows], sequence_lengths=lengths)

    def get_sequence_lengths(self) -> Tensor:
        """Return `sequence_lengths`, or else the lengths of the runs from one utterance."""
        if self.sequence_lengths is not None:
            return self.sequence_lengths
        lengths: Tensor = self.spans[:, 1].unique_consecutive(return_counts=True)[1]
        return lengths.cpu()

    def get_group_lengths(self) -> Tensor:
        """Return the lengths of the groups: the chunks, or else the sequences."""
        if self.chunk_length:
            return torch.full((len(self) // self.chunk_length,), self.chunk_length)
        return self.get_sequence_lengths()

    def split_frames(self, size: int) -> Iterator[Self]:
        """Yield consecutive selections of at most `size` frames."""
        starts = range(0, len(self), size)
        return (self.select_frames(slice(start, start + size)) for start in starts)

    def subsample_frames(self, stride: int) -> Self:
        """Return every `stride`th frame of one utterance."""
        return type(self)(self.features, self.spans[::stride], stride=stride)

    def upsample_frames(self, factor: int) -> Self:
        """Return `factor` frames for each frame, `stride / factor` feature frames apart."""
        stride, spans = self.stride // factor, self.spans[:, None].repeat(1, factor, 1)
        spans[:, :, 0] += stride * torch.arange(factor, device=spans.device)
        lengths = factor * self.get_sequence_lengths()
        return type(self)(self.features, spans.flatten(0, 1), lengths, stride=stride)

    def pad_frames(self) -> Self:
        """Repeat the last frame until the frame count is a multiple of ROW_MULTIPLE."""
        padding = self.spans[-1:].expand(-len(self) % ROW_MULTIPLE, -1)
        return dataclasses.replace(self, spans=torch.cat([self.spans, padding]))

    def add_context(self, frame_count: int) -> Self:
        """Extend consecutive frames of one utterance by `frame_count` frames on each side."""
        spans = self.spans[:1].repeat(len(self) + 2 * frame_count, 1)
        offsets = torch.arange(-frame_count, len(self) + frame_count, device=spans.device)
        spans[:, 0] += self.stride * offsets
        return type(self)(self.features, spans, stride=self.stride)

    def get_centre_frames(self) -> Tensor:
        """Return the unspliced features, with shape (frames, dimensions)."""
        centres, first_rows, last_rows = self.spans.unbind(1)
        return self.features[centres.clamp(first_rows, last_rows)]

    def splice_windows(self, offsets: Tensor, column_count: int | None = None) -> Tensor:
        """Return shape (frames, offsets, column_count). As in Kaldi, edge frames are repeated."""
        centres, first_rows, last_rows = self.spans.split(1, dim=1)
        rows = (centres + offsets).clamp_(first_rows, last_rows)
        return self.features[:, :column_count].index_select(0, rows.view(-1)).view(*rows.shape, -1)
