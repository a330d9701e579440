"""Forward-backward over a lattice whose acoustic scores come from the network.

The score and gradient matrices stay on their device. The recursions over arcs are sequential, so
they run on the CPU, and only one value per arc moves in each direction.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numba import njit
from torch import Tensor

from steps_py.kaldi.lattice import Lattice
from steps_py.kaldi.objects import Doubles, Ints
from steps_py.kernels.device import copy_to_device


class MatrixIndex(NamedTuple):
    """Maps a lattice's arcs to the elements of a contiguous (frames, pdfs) matrix."""

    arc_count: int
    arcs: Tensor
    offsets: Tensor
    """For each transition-id: its arc, and its element's offset. Both are on the device."""

    def gather_arc_sums(self, matrix: Tensor) -> Doubles:
        """Return the sum of each arc's elements of `matrix`."""
        elements = matrix.view(-1).index_select(0, self.offsets).double()
        return elements.new_zeros(self.arc_count).index_add_(0, self.arcs, elements).cpu().numpy()

    def scatter_arc_values(self, arc_values: Doubles, matrix: Tensor) -> None:
        """Add each of `arc_values` to its arc's elements of `matrix`."""
        values = copy_to_device(arc_values, matrix.device).to(matrix.dtype)
        matrix.view(-1).index_add_(0, self.offsets, values.index_select(0, self.arcs))


@dataclass(frozen=True)
class FrameLattice:
    """A lattice with the arc, the frame and the pdf of each of its transition-ids."""

    lattice: Lattice
    arcs: Ints
    frames: Ints
    pdfs: Ints

    @classmethod
    def from_lattice(cls, lattice: Lattice, pdf_of_id: Ints) -> Self:
        arcs, frames = _locate_transition_ids(lattice.times, lattice.id_starts)
        return cls(lattice, arcs, frames, pdf_of_id[lattice.ids])

    def make_matrix_index(self, matrix: Tensor) -> MatrixIndex:
        """Return the index for matrices with the shape and the device of `matrix`."""
        offsets = self.frames * np.int64(matrix.shape[1]) + self.pdfs
        tensors = (copy_to_device(indices, matrix.device) for indices in (self.arcs, offsets))
        return MatrixIndex(len(self.lattice.sources), *tensors)

    def compute_arc_posteriors(self, arc_scores: Doubles) -> tuple[float, Doubles]:
        """Return the log of the total path weight, and the posterior of each arc."""
        lattice = self.lattice
        log_total, posteriors = compute_arc_posteriors(
            lattice.num_states, lattice.sources, lattice.targets, arc_scores
        )
        return log_total, posteriors

    def compute_expectation(
        self, arc_scores: Doubles, arc_values: Doubles
    ) -> tuple[float, Doubles]:
        """Return the expected sum of `arc_values` on a path, and its gradient by `arc_scores`."""
        lattice, (_, posteriors) = self.lattice, self.compute_arc_posteriors(arc_scores)
        expectation, gradients = _compute_expectation(
            lattice.num_states, lattice.sources, lattice.targets, posteriors, arc_values
        )
        return expectation, gradients


@njit(cache=True)
def _locate_transition_ids(times: Ints, id_starts: Ints) -> tuple[Ints, Ints]:
    """Return the arc and the frame of each transition-id."""
    arcs, frames = np.empty(id_starts[-1], np.int32), np.empty(id_starts[-1], np.int32)
    for arc in range(len(times)):
        for index in range(id_starts[arc], id_starts[arc + 1]):
            arcs[index], frames[index] = arc, times[arc] + index - id_starts[arc]
    return arcs, frames


@njit(cache=True)
def compute_arc_posteriors(
    state_count: int, sources: Ints, targets: Ints, scores: Doubles
) -> tuple[float, Doubles]:
    """Return the log total weight of the paths from state 0 to the last, and arc posteriors.

    The states must be in topological order, and the arcs sorted by `sources`.
    """
    alphas, betas = np.full(state_count, -math.inf), np.full(state_count, -math.inf)
    alphas[0] = betas[-1] = 0
    for arc in range(len(scores)):
        arc_alpha = alphas[sources[arc]] + scores[arc]
        alphas[targets[arc]] = np.logaddexp(alphas[targets[arc]], arc_alpha)
    posteriors = np.empty(len(scores))
    for arc in range(len(scores) - 1, -1, -1):
        arc_beta = scores[arc] + betas[targets[arc]]
        betas[sources[arc]] = np.logaddexp(betas[sources[arc]], arc_beta)
        posteriors[arc] = math.exp(alphas[sources[arc]] + arc_beta - alphas[-1])
    return alphas[-1], posteriors


@njit(cache=True)
def _compute_expectation(
    state_count: int, sources: Ints, targets: Ints, posteriors: Doubles, values: Doubles
) -> tuple[float, Doubles]:
    """`prefixes` and `suffixes` hold the expected sum of `values` before and after each state."""
    prefixes, suffixes = np.zeros(state_count), np.zeros(state_count)
    incoming, outgoing = np.full(state_count, 1e-300), np.full(state_count, 1e-300)
    for arc in range(len(values)):
        incoming[targets[arc]] += posteriors[arc]
        outgoing[sources[arc]] += posteriors[arc]
    for arc in range(len(values)):
        probability = posteriors[arc] / incoming[targets[arc]]
        prefixes[targets[arc]] += probability * (prefixes[sources[arc]] + values[arc])
    for arc in range(len(values) - 1, -1, -1):
        probability = posteriors[arc] / outgoing[sources[arc]]
        suffixes[sources[arc]] += probability * (values[arc] + suffixes[targets[arc]])
    return suffixes[0], posteriors * (prefixes[sources] + values + suffixes[targets] - suffixes[0])
