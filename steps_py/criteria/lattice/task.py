"""The training task of the lattice criteria: batches of utterances, and their loss."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steps_py.criteria.frame_loss import compute_cross_entropy
from steps_py.criteria.lattice.config import SequenceConfig
from steps_py.criteria.lattice.data import LatticeData
from steps_py.criteria.lattice.objectives import Criterion
from steps_py.kaldi.lattice import Lattice
from steps_py.kaldi.objects import Ints, Longs
from steps_py.kernels.device import copy_to_device
from steps_py.kernels.forward_backward import FrameLattice
from steps_py.kernels.linear import apply_affine, backpropagate_gradients
from steps_py.train import distributed
from steps_py.train.augmentation import Augmentation
from steps_py.train.chunk_augmentation import make_augmentation
from steps_py.train.dataset import Dataset
from steps_py.train.task import CRITERION_SECONDS, Metrics

_PDF_MULTIPLE = 128
"""Selected pdfs are padded to a multiple of this, since oneDNN compiles a kernel per shape."""


class Batch(NamedTuple):
    data: Dataset
    utterances: list[str]

    @property
    def size(self) -> int:
        return sum(self.data.lengths[utterance] for utterance in self.utterances)

    def get_rank_shard(self) -> "Batch":
        return Batch(self.data, self.utterances[distributed.get_shard_slice(len(self.utterances))])


@dataclass
class LatticeTask:
    data: LatticeData
    criterion: Criterion
    config: SequenceConfig
    augmentation: Augmentation
    log_priors: Tensor

    @property
    def frames(self) -> int:
        return self.data.training.frames

    def iterate_batches(self, epoch: int) -> Iterator[Batch]:
        data, rng = self.data.training, np.random.default_rng([self.config.seed, epoch])
        return (
            Batch(data, utterances)
            for utterances in data.iterate_groups(self.config.update_frames, rng)
        )

    def iterate_validation_batches(self) -> Iterator[Batch] | None:
        if (data := self.data.validation) is None:
            return None
        return (
            Batch(data, utterances)
            for utterances in data.iterate_groups(self.config.update_frames, None)
        )

    def compute_loss(self, batch: Batch, is_training: bool) -> Metrics:
        network, device = self.data.model.network, self.log_priors.device
        frames, ids = batch.data.load_utterances(batch.utterances, device)
        alignments = ids.int().cpu().numpy()
        lattices = list(map(self.data.get_lattice, batch.utterances))
        ce_weight = self.criterion.config.ce_weight if is_training else 0
        output_layer = network.layers[-1]
        pdf_tensors = [output_layer.weight, output_layer.bias, self.log_priors]
        rows, criterion = None, self.criterion
        if not ce_weight:
            is_contested, pdfs, criterion = self._find_contested_scores(alignments, lattices)
            columns = copy_to_device(pdfs, device)
            pdf_tensors = [tensor.index_select(0, columns) for tensor in pdf_tensors]
            if network.is_framewise:
                rows = copy_to_device(np.flatnonzero(is_contested), device)
        augmentation = (
            make_augmentation(network, self.augmentation, frames) if is_training else None
        )
        selected = frames if rows is None else frames.select_frames(rows)
        hidden = network.compute_hidden(selected.pad_frames(), augmentation)
        weight, bias, log_priors = pdf_tensors
        logits, row_count = apply_affine(hidden, weight, bias), len(selected)
        # The softmax's normaliser is the same for all paths, so it is omitted.
        log_likelihoods = logits.detach()[:row_count] - log_priors
        if rows is not None:
            all_rows = log_likelihoods.new_zeros(len(frames), logits.shape[1])
            log_likelihoods = all_rows.index_copy_(0, rows, log_likelihoods)

        gradient = torch.zeros_like(log_likelihoods)
        metrics: Metrics = defaultdict(float, frames=len(frames))
        start, start_time = 0, time.perf_counter()
        for utterance, lattice in zip(batch.utterances, lattices, strict=True):
            span = slice(start, start + lattice.num_frames)
            start = span.stop
            arguments = log_likelihoods[span], alignments[span], lattice, gradient[span]
            loss_metrics = self.compute_utterance_loss(utterance, criterion, *arguments)
            for name, value in (loss_metrics | {"depth": len(lattice.ids)}).items():
                metrics[name] = metrics[name] + value
        metrics[CRITERION_SECONDS] = time.perf_counter() - start_time

        if is_training and logits.requires_grad:
            if ce_weight:
                labels = copy_to_device(self.data.transitions.pdfs[alignments], device).long()
                gradient.add_(compute_cross_entropy(logits[:row_count], labels)[1], alpha=ce_weight)
            logit_gradient = torch.zeros_like(logits)
            logit_gradient[:row_count] = (
                gradient if rows is None else gradient.index_select(0, rows)
            )
            backpropagate_gradients((logits, logit_gradient))
        return metrics

    def _find_contested_scores(
        self, alignments: Ints, lattices: list[Lattice]
    ) -> tuple[np.ndarray, Longs, Criterion]:
        """Return a mask of the frames with competing pdfs, the used pdfs, and their criterion.

        Where all paths and the alignment have one pdf, its score cancels and its gradient is 0.
        """
        transitions = self.data.transitions
        aligned_pdfs, start = transitions.pdfs[alignments], 0
        is_contested = np.zeros(len(aligned_pdfs), bool)
        is_used = np.zeros(transitions.num_pdfs, bool)
        is_contested[0] = is_used[aligned_pdfs] = True
        for lattice in lattices:
            paths = FrameLattice.from_lattice(lattice, transitions.pdfs)
            frames = paths.frames + start
            is_contested[frames[paths.pdfs != aligned_pdfs[frames]]] = is_used[paths.pdfs] = True
            start += lattice.num_frames
        column_of_pdf = is_used.cumsum(dtype=np.int32) - 1
        renumbered = dataclasses.replace(transitions, pdfs=column_of_pdf[transitions.pdfs])
        pdfs = np.flatnonzero(is_used)
        pdfs = np.pad(pdfs, (0, -len(pdfs) % _PDF_MULTIPLE))
        return is_contested, pdfs, dataclasses.replace(self.criterion, transitions=renumbered)

    def compute_utterance_loss(
        self,
        utterance: str,
        criterion: Criterion,
        log_likelihoods: Tensor,
        alignment: Ints,
        lattice: Lattice,
        gradient: Tensor,
    ) -> Metrics:
        """Apply `criterion` to `utterance`. The other arguments are those of `Criterion`."""
        return criterion(log_likelihoods, alignment, lattice, gradient).metrics
