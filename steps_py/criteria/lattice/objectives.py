"""The lattice criteria, for one utterance: MMI, and the expected accuracy of sMBR and MPE."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steps_py.criteria.lattice.config import CriterionConfig, MmiConfig, MpeConfig
from steps_py.kaldi.lattice import Lattice
from steps_py.kaldi.objects import Doubles, Ints
from steps_py.kaldi.transitions import TransitionModel
from steps_py.kernels.device import copy_to_device
from steps_py.kernels.forward_backward import FrameLattice
from steps_py.train.task import Metrics

_MIN_REFERENCE_POSTERIOR = 1e-20
"""Below this, the aligned pdf counts as absent from the lattice."""


class LatticeLoss(NamedTuple):
    metrics: Metrics
    """Sums over the utterance's frames."""
    arc_gradients: Doubles
    """The gradient of the loss with respect to each arc's score."""


@dataclass(frozen=True)
class Criterion(ABC):
    config: CriterionConfig
    transitions: TransitionModel
    silence_phones: list[int]

    @abstractmethod
    def __call__(
        self, log_likelihoods: Tensor, alignment: Ints, lattice: Lattice, gradient: Tensor
    ) -> LatticeLoss:
        """Fill `gradient`, which must be zero. As in nnet1, it lacks the factor acwt.

        `log_likelihoods` and `gradient` are contiguous, of shape (frames, pdfs), on any device.
        """

    def _compute_arc_scores(self, lattice: Lattice, acoustic_scores: Doubles) -> Doubles:
        graph_costs = lattice.graph_costs.astype(np.float64)
        return self.config.acwt * acoustic_scores - self.config.lmwt * graph_costs

    def _is_silence(self, ids: Ints) -> np.ndarray:
        return np.isin(self.transitions.phones[ids], self.silence_phones, kind="table")


@dataclass(frozen=True)
class Mmi(Criterion):
    """As in nnet1, the loss omits the reference's graph cost."""

    config: MmiConfig

    def __call__(
        self, log_likelihoods: Tensor, alignment: Ints, lattice: Lattice, gradient: Tensor
    ) -> LatticeLoss:
        config, phones = self.config, self.transitions.phones
        paths = FrameLattice.from_lattice(lattice, self.transitions.pdfs)
        index = paths.make_matrix_index(log_likelihoods)
        scores = self._compute_arc_scores(lattice, index.gather_arc_sums(log_likelihoods))
        if config.boost:
            # As in Kaldi, silence on an arc never counts as an error.
            is_error = phones[lattice.ids] != phones[alignment][paths.frames]
            error_counts = lattice.sum_per_arc(is_error & ~self._is_silence(lattice.ids))
            scores += config.lmwt * config.boost * error_counts
        log_total, posteriors = paths.compute_arc_posteriors(scores)
        index.scatter_arc_values(posteriors, gradient)

        aligned_pdfs = self.transitions.pdfs[alignment, None].astype(np.int64)
        columns = copy_to_device(aligned_pdfs, gradient.device)
        reference_posteriors = gradient.gather(1, columns)
        gradient.scatter_(1, columns, reference_posteriors - 1)
        # Where no path has the aligned pdf, the gradient is large and never shrinks.
        is_dropped = (reference_posteriors[:, 0] < _MIN_REFERENCE_POSTERIOR) & config.drop_frames
        dropped_frames = is_dropped.nonzero()[:, 0]
        gradient.index_fill_(0, dropped_frames, 0)
        reference_score = log_likelihoods.gather(1, columns).sum(dtype=torch.float64)
        metrics: Metrics = {
            "loss": log_total - config.acwt * reference_score,
            "reference posterior": reference_posteriors.sum(),
            "dropped": len(dropped_frames),
        }
        return LatticeLoss(metrics, posteriors)


@dataclass(frozen=True)
class Mpe(Criterion):
    """The loss is the expected number of frames with a wrong pdf (sMBR) or phone (MPE)."""

    config: MpeConfig

    def __call__(
        self, log_likelihoods: Tensor, alignment: Ints, lattice: Lattice, gradient: Tensor
    ) -> LatticeLoss:
        paths = FrameLattice.from_lattice(lattice, self.transitions.pdfs)
        labels = self.transitions.pdfs if self.config.do_smbr else self.transitions.phones
        is_correct = labels[lattice.ids] == labels[alignment][paths.frames]
        if self.config.one_silence_class:
            is_correct |= self._is_silence(lattice.ids) & self._is_silence(alignment)[paths.frames]
        else:
            is_correct &= ~self._is_silence(lattice.ids)
        index = paths.make_matrix_index(log_likelihoods)
        scores = self._compute_arc_scores(lattice, index.gather_arc_sums(log_likelihoods))
        accuracy, gradients = paths.compute_expectation(scores, lattice.sum_per_arc(is_correct))
        index.scatter_arc_values(-gradients, gradient)
        return LatticeLoss({"loss": len(alignment) - accuracy}, -gradients)
