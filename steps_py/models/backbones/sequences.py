"""Conversions between padded batches and packed (concatenated) sequences."""

import torch
from torch import Tensor

from steps_py.kernels.device import copy_to_device


def pad_sequences(packed: Tensor, lengths: Tensor) -> Tensor:
    """Convert (sum of `lengths`, ...) to (batch, longest length, ...), padded with zeros."""
    batch_size, max_length = len(lengths), int(lengths.max())
    if len(packed) < batch_size * max_length:
        indices = copy_to_device(_get_valid_indices(lengths, max_length), packed.device)
        padded = packed.new_zeros(batch_size * max_length, *packed.shape[1:])
        packed = padded.index_copy_(0, indices, packed)
    return packed.reshape(batch_size, max_length, *packed.shape[1:])


def pack_sequences(padded: Tensor, lengths: Tensor) -> Tensor:
    """Convert (batch, time, ...) to (sum of `lengths`, ...)."""
    indices, rows = _get_valid_indices(lengths, padded.shape[1]), padded.flatten(0, 1)
    if len(indices) == len(rows):
        return rows
    return rows.index_select(0, copy_to_device(indices, rows.device))


def get_frame_positions(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sequence index and time index of each packed frame. `lengths` is on the CPU."""
    sequence_indices = torch.repeat_interleave(lengths)
    starts = lengths.cumsum(0) - lengths
    return sequence_indices, torch.arange(len(sequence_indices)) - starts[sequence_indices]


def _get_valid_indices(lengths: Tensor, max_length: int) -> Tensor:
    sequence_indices, times = get_frame_positions(lengths.cpu())
    return sequence_indices * max_length + times
