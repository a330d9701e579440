"""The CRF's (LF-MMI's) forward-backward in torch operations, which run on any device.

The results are those of `crf_numerator` and `crf_denominator`, which are faster on a CPU.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from steps_py.kernels.crf_denominator import PhoneGraph
from steps_py.kernels.crf_numerator import Numerator
from steps_py.kernels.cuda_graphs import replay_as_cuda_graph
from steps_py.kernels.device import copy_to_device

_STATE_COUNT_MULTIPLE = 32
"""The numerator's states are padded to a multiple of this, so that few CUDA graphs are needed."""


class Occupancies(NamedTuple):
    log_total: Tensor
    """The log of the total path weight, summed over chunks, in float64."""
    pdf_posteriors: Tensor
    """Shape (chunks, frames, pdfs)."""
    bigram_counts: Tensor
    """The expected count of each pair of phones, of shape (phones, phones)."""


def compute_denominator_occupancies(
    graph: PhoneGraph, log_likelihoods: Tensor, bigram: Tensor
) -> Occupancies:
    """Sum over all paths of `graph`, whose trigram is multiplied by the exponential of `bigram`.

    `log_likelihoods` is float32, of shape (chunks, frames, pdfs), with values in about [-25, 0].
    """
    tables = graph.get_device_tables(log_likelihoods.device)
    return Occupancies(*_run_denominator(log_likelihoods, bigram, *tables))


@replay_as_cuda_graph
def _run_denominator(
    log_likelihoods: Tensor, bigram: Tensor, trigram: Tensor, initial: Tensor, units: Tensor
) -> tuple[Tensor, ...]:
    """State tensors have shape (frames, previous phone, phone, chunks)."""
    likelihoods = log_likelihoods.permute(1, 2, 0).contiguous().exp()
    entry_factors, loop_factors = likelihoods[:, 2 * units], likelihoods[:, 2 * units + 1]
    frame_count, _, chunk_count = likelihoods.shape
    # The transitions from (a, b) to (b, c) are one matrix for each b.
    backward_matrices = (trigram * bigram.exp()).transpose(0, 1).contiguous()
    forward_matrices = backward_matrices.mT.contiguous()

    # Each frame's alphas are scaled to sum to 1, and `scales` keeps the divisors.
    alphas = likelihoods.new_empty(frame_count + 1, *units.shape, chunk_count)
    scales = likelihoods.new_empty(frame_count, 1, 1, chunk_count)
    alphas[0] = initial[:, :, None]
    for t in range(frame_count):
        unscaled = torch.bmm(forward_matrices, alphas[t].transpose(0, 1))
        unscaled.mul_(entry_factors[t]).addcmul_(alphas[t], loop_factors[t])
        torch.sum(unscaled, (0, 1), keepdim=True, out=scales[t])
        torch.div(unscaled, scales[t], out=alphas[t + 1])

    # With the same scales, alphas[t + 1] * betas[t] is the state posterior after frame t.
    entry_factors /= scales
    loop_factors /= scales
    betas = torch.ones_like(alphas[1:])
    for t in range(frame_count - 1, 0, -1):
        leaving = torch.bmm(backward_matrices, betas[t] * entry_factors[t])
        torch.addcmul(leaving.transpose(0, 1), betas[t], loop_factors[t], out=betas[t - 1])

    loop_posteriors = loop_factors.mul_(betas).mul_(alphas[:-1])
    entry_posteriors = betas.mul_(alphas[1:]).sub_(loop_posteriors)
    pdf_posteriors = torch.zeros_like(likelihoods)
    pdf_posteriors.index_add_(1, 2 * units.ravel(), entry_posteriors.flatten(1, 2))
    pdf_posteriors.index_add_(1, 2 * units.ravel() + 1, loop_posteriors.flatten(1, 2))
    return (
        scales.double().log().sum(),
        pdf_posteriors.permute(2, 0, 1).contiguous(),
        entry_posteriors.sum((0, 3)),
    )


def compute_numerator_occupancies(
    numerator: Numerator, log_likelihoods: Tensor, bigram: Tensor
) -> Occupancies:
    """Sum over the paths of `numerator`. The tensors are as for the denominator."""
    first_states = numerator.lowest.min(1, keepdims=True)
    limits = np.stack([numerator.lowest, numerator.highest]) - first_states
    state_count = math.ceil((limits.max() + 1) / _STATE_COUNT_MULTIPLE) * _STATE_COUNT_MULTIPLE
    states = np.minimum(first_states + np.arange(state_count), len(numerator.phones) - 1)
    log_initial, log_trigram, entry_pdfs, bigram_indices = numerator.describe_states(states)
    tables = limits, np.stack([log_initial, log_trigram]), np.stack([entry_pdfs, bigram_indices])
    tensors = (copy_to_device(table, log_likelihoods.device) for table in tables)
    return Occupancies(*_run_numerator(log_likelihoods, bigram, *tensors))


@replay_as_cuda_graph
def _run_numerator(
    log_likelihoods: Tensor, bigram: Tensor, limits: Tensor, log_probs: Tensor, indices: Tensor
) -> tuple[Tensor, ...]:
    """State tensors have shape (chunks, frames, states), and hold logs in float64.

    `limits` stacks each frame's lowest and highest state. `log_probs` and `indices` stack the
    results of `Numerator.describe_states`.
    """
    (log_initial, log_trigram), (entry_pdfs, bigram_indices) = log_probs.double(), indices
    states = torch.arange(entry_pdfs.shape[1], device=limits.device)
    is_excluded = (states < limits[0, :, :, None]) | (states > limits[1, :, :, None])
    pdfs = entry_pdfs[:, None].expand(-1, log_likelihoods.shape[1], -1)
    entry_scores, loop_scores = (
        log_likelihoods.gather(2, columns).double().masked_fill(is_excluded[:, 1:], -math.inf)
        for columns in (pdfs, pdfs + 1)
    )
    entry_scores += (log_trigram + bigram.ravel()[bigram_indices])[:, None]
    initial_scores = log_initial.masked_fill(is_excluded[:, 0], -math.inf)

    # The backward pass is a forward pass over reversed frames and states, in the same batch.
    exit_scores = pad(entry_scores, (-1, 1), value=-math.inf)
    alphas, reversed_betas = _run_left_to_right(
        torch.cat([initial_scores, torch.zeros_like(initial_scores)]),
        torch.cat([entry_scores, exit_scores.flip(1, 2)]),
        torch.cat([loop_scores, loop_scores.flip(1, 2)]),
    ).chunk(2)
    log_totals = alphas[:, -1].logsumexp(1)
    betas = reversed_betas.flip(1, 2)[:, 1:] - log_totals[:, None, None]
    previous_alphas = pad(alphas[:, :-1], (1, -1), value=-math.inf)
    entry_posteriors = (previous_alphas + entry_scores + betas).exp().float()
    loop_posteriors = (alphas[:, :-1] + loop_scores + betas).exp().float()

    pdf_posteriors = torch.zeros_like(log_likelihoods)
    pdf_posteriors.scatter_add_(2, pdfs, entry_posteriors)
    pdf_posteriors.scatter_add_(2, pdfs + 1, loop_posteriors)
    bigram_counts = torch.zeros_like(bigram.ravel())
    bigram_counts.index_add_(0, bigram_indices.ravel(), entry_posteriors.sum(1).ravel())
    return log_totals.sum(), pdf_posteriors, bigram_counts.view_as(bigram)


def _run_left_to_right(initial_scores: Tensor, entry_scores: Tensor, loop_scores: Tensor) -> Tensor:
    """Return the log forward scores of left-to-right HMMs, of shape (batch, frames + 1, states).

    `entry_scores` and `loop_scores` have shape (batch, frames, states). Only the previous state
    has an arc into a state.
    """
    arc_scores = torch.stack([entry_scores, loop_scores], 3)
    # Column 0 is padding, so that each state has a previous one.
    alphas = pad(initial_scores[:, None], (1, 0, 0, arc_scores.shape[1]), value=-math.inf)
    source_pairs = alphas.unfold(2, 2, 1)
    for t in range(arc_scores.shape[1]):
        entering, looping = (source_pairs[:, t] + arc_scores[:, t]).unbind(2)
        torch.logaddexp(entering, looping, out=alphas[:, t + 1, 1:])
    return alphas[:, :, 1:]
