"""The CRF (LF-MMI) loss: the negative log conditional probability of the aligned phones."""

from concurrent.futures import Executor
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steps_py.kernels.crf_denominator import PhoneGraph
from steps_py.kernels.crf_numerator import Numerator
from steps_py.kernels.crf_torch import (
    compute_denominator_occupancies,
    compute_numerator_occupancies,
)
from steps_py.kernels.simd import LANES

SCORE_RANGE = 25.0
"""Scores are clamped at this distance below their frame's maximum, so that fp32 cannot overflow."""


class CrfLoss(NamedTuple):
    """The CRF loss and its gradients, all on the device of the scores."""

    loss: Tensor
    """A float64 scalar, summed over all frames."""
    score_gradients: Tensor
    bigram_gradients: Tensor


def compute_crf_loss(
    graph: PhoneGraph, numerator: Numerator, scores: Tensor, bigram: Tensor, threads: Executor
) -> CrfLoss:
    """Return the loss and its gradients, with the fastest kernels for the device of `scores`.

    `scores` has shape (chunks, frames, pdfs). `bigram` has shape (phones, phones), and is added
    to the log-probabilities of the trigram. Only the CPU's kernels use `threads`.
    """
    if scores.is_cpu:
        return _compute_loss_with_numba(graph, numerator, scores, bigram, threads)
    return compute_crf_loss_with_torch(graph, numerator, scores, bigram)


def compute_crf_loss_with_torch(
    graph: PhoneGraph, numerator: Numerator, scores: Tensor, bigram: Tensor
) -> CrfLoss:
    """Compute `compute_crf_loss` on any device, without synchronising with it."""
    inputs = _normalise_scores(scores), bigram.detach().float()
    competing = compute_denominator_occupancies(graph, *inputs)
    reference = compute_numerator_occupancies(numerator, *inputs)
    return CrfLoss(
        competing.log_total - reference.log_total,
        competing.pdf_posteriors.sub_(reference.pdf_posteriors).to(scores),
        competing.bigram_counts.sub_(reference.bigram_counts).to(bigram),
    )


def _normalise_scores(scores: Tensor) -> Tensor:
    """Return a float32 copy of `scores`, shifted for each frame to lie in [-SCORE_RANGE, 0]."""
    normalised = scores.detach().to(torch.float32, copy=True)
    return normalised.sub_(normalised.amax(2, keepdim=True)).clamp_(min=-SCORE_RANGE)


def _compute_loss_with_numba(
    graph: PhoneGraph, numerator: Numerator, scores: Tensor, bigram: Tensor, threads: Executor
) -> CrfLoss:
    # One array holds the likelihoods, and then the gradient.
    buffer, log_bigram = _normalise_scores(scores).exp_().numpy(), bigram.detach().numpy()
    rows, arcs = buffer.reshape(-1, buffer.shape[2]), numerator.arcs
    is_entry = arcs.pdfs % 2 == 0
    reference_log_total, arc_posteriors = arcs.compute_posteriors(
        np.log(rows[arcs.rows, arcs.pdfs], dtype=np.float64)
        + is_entry * log_bigram.ravel()[arcs.bigram_indices]
    )
    groups = (buffer[start : start + LANES] for start in range(0, len(buffer), LANES))
    results = threads.map(graph.replace_with_posteriors, groups, repeat(np.exp(log_bigram)))
    log_totals, bigram_counts = zip(*results, strict=True)
    np.subtract.at(rows, (arcs.rows, arcs.pdfs), arc_posteriors.astype(np.float32))
    reference_counts = np.bincount(arcs.bigram_indices, arc_posteriors * is_entry, log_bigram.size)
    bigram_gradients = np.sum(bigram_counts, 0) - reference_counts.reshape(log_bigram.shape)
    return CrfLoss(
        torch.tensor(sum(log_totals) - reference_log_total, dtype=torch.float64),
        torch.from_numpy(buffer).to(scores),
        torch.from_numpy(bigram_gradients).to(bigram),
    )
