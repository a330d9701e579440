"""The CRF's (LF-MMI's) denominator: forward-backward over all phone sequences under a trigram.

A state is (previous phone, phone). A frame either stays in it, with the state's loop pdf, or
enters the next state, with that one's entry pdf. Paths may start and end in any state, so any
segment of an utterance can be a sequence.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numba import njit
from torch import Tensor

from steps_py.kaldi.objects import Floats, Ints
from steps_py.kernels.simd import LANES, load_vector, splat_scalar, store_vector

_BLOCK_SIZE = 4


@dataclass(frozen=True)
class PhoneGraph:
    trigram: Floats
    """The probability of phone c after a and b, at [a, b, c]."""
    initial: Floats
    """The probability of being in the state [a, b] before the first frame."""
    units: Ints
    """The unit u of each state. Its entry pdf is 2u, and its loop pdf 2u + 1."""

    @cached_property
    def _tables(self) -> list[Floats]:
        """The trigram as [b, a, c] and as [b, c, a], padded to a multiple of _BLOCK_SIZE."""
        padding = ((0, 0), (0, 0), (0, -len(self.initial) % _BLOCK_SIZE))
        return [
            np.pad(self.trigram.transpose(axes), padding).copy() for axes in ((1, 0, 2), (1, 2, 0))
        ]

    @cached_property
    def _device_tables(self) -> dict[torch.device, list[Tensor]]:
        return {}

    def get_device_tables(self, device: torch.device) -> list[Tensor]:
        """Return `trigram`, `initial` and `units` on `device`, to which they are copied once."""
        if device not in self._device_tables:
            arrays = self.trigram, self.initial, self.units.astype(np.int64)
            self._device_tables[device] = [torch.tensor(array, device=device) for array in arrays]
        return self._device_tables[device]

    def replace_with_posteriors(self, chunks: Floats, bigram: Floats) -> tuple[float, Floats]:
        """Overwrite the likelihoods `chunks`, of shape (at most LANES, frames, pdfs).

        Return the log of the total path weight and the expected counts of phone pairs, both
        summed over the chunks.
        """
        likelihoods = _allocate_aligned_zeros(*chunks.shape[1:], LANES)
        _copy_to_lanes(chunks, likelihoods)
        scales, posteriors, entry_counts = self.run_forward_backward(likelihoods, bigram)
        _copy_from_lanes(posteriors, chunks)
        lanes = slice(len(chunks))
        return np.log(scales[:, lanes], dtype=np.float64).sum(), entry_counts[:, :, lanes].sum(2)

    def run_forward_backward(
        self, likelihoods: Floats, bigram: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Process LANES sequences at once. `likelihoods` has shape (frames, pdfs, LANES).

        It and `bigram`, of shape (phones, phones), are factors and not logs. Return, with lanes
        last: each frame's factor of the total path weight, the pdf posteriors, and each state's
        expected number of entries.
        """
        frame_count, phone_count = len(likelihoods), len(self.initial)
        scales, posteriors, entry_counts, alphas, workspace = (
            _allocate_aligned_zeros(*shape, LANES)
            for shape in (
                (frame_count,),
                likelihoods.shape[:2],
                (phone_count, phone_count),
                (frame_count + 1, phone_count, phone_count),
                (3, phone_count, phone_count + _BLOCK_SIZE),
            )
        )
        alphas[0] = self.initial[:, :, None]
        forward_table, backward_table = self._tables
        _run_forward(forward_table, self.units, bigram, likelihoods, alphas, workspace[0], scales)
        _run_backward(
            backward_table,
            self.units,
            bigram,
            likelihoods,
            alphas,
            scales,
            workspace,
            posteriors,
            entry_counts,
        )
        return scales, posteriors, entry_counts


def _allocate_aligned_zeros(*shape: int) -> Floats:
    """Return zeros aligned to a cache line: a vector that spans two loads half as fast."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + LANES, np.float32)
    return buffer[-buffer.ctypes.data // 4 % LANES :][:size].reshape(shape)


@njit(cache=True, nogil=True)
def _multiply_tables(table: Floats, values: Floats, result: Floats) -> None:
    """Set result[b, j] to the sum over i of values[i, b] * table[b, i, j]."""
    phone_count, width = len(table), result.shape[1]
    for b in range(phone_count):
        for j in range(0, table.shape[2], _BLOCK_SIZE):
            w = x = y = z = splat_scalar(0)
            for i in range(phone_count):
                value = load_vector(values, i * values.shape[1] + b)
                w = w + value * splat_scalar(table[b, i, j])
                x = x + value * splat_scalar(table[b, i, j + 1])
                y = y + value * splat_scalar(table[b, i, j + 2])
                z = z + value * splat_scalar(table[b, i, j + 3])
            store_vector(result, b * width + j, w)
            store_vector(result, b * width + j + 1, x)
            store_vector(result, b * width + j + 2, y)
            store_vector(result, b * width + j + 3, z)


@njit(cache=True, nogil=True)
def _run_forward(
    forward_table: Floats,
    units: Ints,
    bigram: Floats,
    likelihoods: Floats,
    alphas: Floats,
    arriving: Floats,
    scales: Floats,
) -> None:
    """Fill `alphas`, scaled to sum to 1 in each frame, and store the divisors in `scales`."""
    phone_count, width = len(units), arriving.shape[1]
    for t in range(len(likelihoods)):
        before, after, frame = alphas[t], alphas[t + 1], likelihoods[t]
        _multiply_tables(forward_table, before, arriving)
        total = splat_scalar(0)
        for b in range(phone_count):
            for c in range(phone_count):
                state, pdf = b * phone_count + c, 2 * units[b, c]
                entering = load_vector(arriving, b * width + c) * splat_scalar(bigram[b, c])
                staying = load_vector(before, state) * load_vector(frame, pdf + 1)
                alpha = entering * load_vector(frame, pdf) + staying
                store_vector(after, state, alpha)
                total = total + alpha
        store_vector(scales, t, total)
        scale = splat_scalar(1) / total
        for state in range(phone_count * phone_count):
            store_vector(after, state, load_vector(after, state) * scale)


@njit(cache=True, nogil=True)
def _run_backward(
    backward_table: Floats,
    units: Ints,
    bigram: Floats,
    likelihoods: Floats,
    alphas: Floats,
    scales: Floats,
    workspace: Floats,
    posteriors: Floats,
    entry_counts: Floats,
) -> None:
    """Add to `posteriors` and `entry_counts`. The betas have the alphas' `scales`."""
    beta, onward, leaving = workspace[0], workspace[1], workspace[2]
    beta[:] = 1
    phone_count, width = len(units), beta.shape[1]
    for t in range(len(likelihoods) - 1, -1, -1):
        before, after, frame, posterior = alphas[t], alphas[t + 1], likelihoods[t], posteriors[t]
        scale = splat_scalar(1) / load_vector(scales, t)
        for b in range(phone_count):
            for c in range(phone_count):
                state, pdf = b * phone_count + c, 2 * units[b, c]
                next_beta = load_vector(beta, b * width + c) + load_vector(leaving, c * width + b)
                staying = next_beta * scale * load_vector(frame, pdf + 1)
                looped = load_vector(before, state) * staying
                entered = load_vector(after, state) * next_beta + looped * splat_scalar(-1)
                store_vector(posterior, pdf, load_vector(posterior, pdf) + entered)
                store_vector(posterior, pdf + 1, load_vector(posterior, pdf + 1) + looped)
                store_vector(entry_counts, state, load_vector(entry_counts, state) + entered)
                entering = next_beta * scale * load_vector(frame, pdf) * splat_scalar(bigram[b, c])
                store_vector(onward, c * width + b, entering)
                store_vector(beta, b * width + c, staying)
        _multiply_tables(backward_table, onward, leaving)


@njit(cache=True, nogil=True)
def _copy_to_lanes(chunks: Floats, lanes: Floats) -> None:
    """Transpose frame by frame, which is much faster than NumPy. Spare lanes repeat a chunk."""
    for t in range(chunks.shape[1]):
        for lane in range(LANES):
            row = chunks[min(lane, len(chunks) - 1), t]
            for pdf in range(len(row)):
                lanes[t, pdf, lane] = row[pdf]


@njit(cache=True, nogil=True)
def _copy_from_lanes(lanes: Floats, chunks: Floats) -> None:
    for t in range(chunks.shape[1]):
        for lane in range(len(chunks)):
            for pdf in range(chunks.shape[2]):
                chunks[lane, t, pdf] = lanes[t, pdf, lane]
