"""The CRF (LF-MMI) over a network, and its training task on batches of chunks."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steps_py.criteria.crf.config import CrfConfig
from steps_py.criteria.crf.loss import compute_crf_loss
from steps_py.criteria.crf.units import Units
from steps_py.criteria.frame_loss import compute_cross_entropy
from steps_py.kaldi.objects import Ints, Longs
from steps_py.kernels.crf_numerator import Numerator
from steps_py.kernels.linear import apply_affine, backpropagate_gradients
from steps_py.models.frames import Frames
from steps_py.models.network import Layer, Network
from steps_py.train.augmentation import Augmentation
from steps_py.train.chunk_augmentation import make_augmentation
from steps_py.train.chunks import SequenceSampler
from steps_py.train.config import BatchConfig
from steps_py.train.convergence import BASELINE_LOSS
from steps_py.train.dataset import Dataset, get_shard_rows
from steps_py.train.task import CRITERION_SECONDS, Metrics

ALIGNED_PDF, STARTED_PHONE, CRF_PDF = range(3)
"""The columns of a frame's labels. STARTED_PHONE is -1 but on the first frame of a phone."""


class Crf(nn.Module):
    shared_indices: Tensor

    def __init__(self, network: Network, units: Units, aligned_pdfs: int) -> None:
        super().__init__()
        self.network, phones = network, len(units.graph.units)
        hidden = network.layers[-1].in_features
        # A phone's units share part of their weights, which rare units could not learn alone.
        self.shared = nn.Parameter(torch.zeros(2 * phones, hidden))
        shared_indices = 2 * torch.from_numpy(units.class_of_unit).long()[:, None] + torch.arange(2)
        self.register_buffer("shared_indices", shared_indices.ravel(), persistent=False)
        counts = torch.from_numpy(units.compute_pdf_counts()).float().view(-1, 2)
        self.transitions = nn.Parameter(counts.log())
        self.bigram = nn.Parameter(torch.zeros(phones, phones))
        self.side_output = Layer(hidden, aligned_pdfs, None)

    def compute_output_weight(self) -> Tensor:
        return self.network.layers[-1].weight + self.shared[self.shared_indices]

    def compute_transition_log_probs(self) -> Tensor:
        """Return shape (units, 2): the log-probabilities of exit, applied on entry, and loop."""
        return self.transitions.log_softmax(1)

    def compute_scores(self, hidden: Tensor) -> Tensor:
        bias = self.network.layers[-1].bias + self.compute_transition_log_probs().ravel()
        return apply_affine(hidden, self.compute_output_weight(), bias)


class ChunkBatch(NamedTuple):
    frames: Frames
    aligned_pdfs: Tensor
    allowed_phones: tuple[Ints, Longs, Longs]
    """The phone sequence, and each frame's first and last allowed index in it."""

    @property
    def size(self) -> int:
        return len(self.frames)

    def get_rank_shard(self) -> "ChunkBatch":
        rows, (phones, lowest, highest) = get_shard_rows(self.frames), self.allowed_phones
        allowed = phones, lowest[rows], highest[rows]
        return ChunkBatch(self.frames.select_sequences(rows), self.aligned_pdfs[rows], allowed)

    def get_chunk_shape(self, max_length: int) -> tuple[int, int]:
        """Return the count and length of the chunks over which the loss is computed.

        Whole utterances are cut into equal chunks of at most `max_length` after the backbone.
        The remainder, of fewer frames than there are chunks, is left out.
        """
        chunk_count = -(-self.size // (self.frames.chunk_length or max_length))
        return chunk_count, self.size // chunk_count


@dataclass
class CrfTask:
    crf: Crf
    units: Units
    config: CrfConfig
    batching: BatchConfig
    augmentation: Augmentation
    training: Dataset
    validation: Dataset | None
    threads: Executor

    @property
    def frames(self) -> int:
        return max(self.training.frames // self.config.frame_subsampling, 1)

    def iterate_batches(self, epoch: int) -> Iterator[ChunkBatch]:
        return self._iterate_chunks(
            self.training, np.random.default_rng([self.batching.seed, epoch])
        )

    def iterate_validation_batches(self) -> Iterator[ChunkBatch] | None:
        return self._iterate_chunks(self.validation, None) if self.validation else None

    def _iterate_chunks(
        self, data: Dataset, rng: np.random.Generator | None
    ) -> Iterator[ChunkBatch]:
        config, classes, device = self.config, self.units.classes, self.crf.bigram.device
        stride, stretch = config.frame_subsampling, self.augmentation.config.stretch
        is_unbounded = self.crf.network.context is None
        sampler = SequenceSampler(self.batching, stride, stretch, rng, is_unbounded)
        for buffer, labels in data.iterate_buffers(self.batching, rng, device, is_unbounded):
            started_phones = labels[:, STARTED_PHONE].cpu().numpy()
            starts = np.flatnonzero(started_phones >= 0)
            phones = np.concatenate([np.full(3, classes.start_class), started_phones[starts]])
            for rows, frames in sampler.iterate_batches(buffer):
                lowest, highest = (
                    2 + np.searchsorted(starts, np.maximum(rows + shift, 0), "right")
                    for shift in (-config.tolerance, config.tolerance)
                )
                aligned_pdfs = labels[frames.spans[:, 0], ALIGNED_PDF]
                yield ChunkBatch(frames, aligned_pdfs, (phones, lowest, highest))

    def compute_loss(self, batch: ChunkBatch, is_training: bool) -> Metrics:
        crf, config = self.crf, self.config
        augmentation = (
            make_augmentation(crf.network, self.augmentation, batch.frames) if is_training else None
        )
        hidden = crf.network.compute_hidden(batch.frames, augmentation)
        chunk_shape = batch.get_chunk_shape(self.batching.chunk_frames)
        row_count, (phones, *limits) = math.prod(chunk_shape), batch.allowed_phones
        scores = crf.compute_scores(hidden[:row_count])
        start = time.perf_counter()
        lowest, highest = (indices[:row_count].reshape(chunk_shape) for indices in limits)
        numerator = Numerator.from_phones(self.units.graph, phones, lowest, highest)
        chunk_scores = scores.unflatten(0, chunk_shape)
        result = compute_crf_loss(
            self.units.graph, numerator, chunk_scores, crf.bigram, self.threads
        )
        metrics: Metrics = {"frames": batch.size, "loss": result.loss}
        if scores.is_cpu:  # A GPU's kernels are still running.
            metrics[CRITERION_SECONDS] = time.perf_counter() - start
        # Frozen hidden layers may still be random, and the next phase trains them.
        if not is_training and all(
            parameter.requires_grad for parameter in crf.network.parameters()
        ):
            constant = scores.mean(0).expand_as(chunk_scores).contiguous()
            baseline = compute_crf_loss(
                self.units.graph, numerator, constant, crf.bigram, self.threads
            )
            metrics[BASELINE_LOSS] = baseline.loss
        gradient = result.score_gradients.view_as(scores)
        pairs = [
            (scores, gradient.add_(scores.detach(), alpha=config.output_penalty)),
            (crf.bigram, result.bigram_gradients),
        ]
        if config.ce_weight:
            logits = crf.side_output(hidden)
            metrics["cross-entropy"], gradient = compute_cross_entropy(logits, batch.aligned_pdfs)
            pairs.append((logits, gradient.to(logits.dtype).mul_(config.ce_weight)))
        if is_training:
            backpropagate_gradients(*pairs)
        return metrics
