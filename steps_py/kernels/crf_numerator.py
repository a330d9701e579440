"""The CRF's (LF-MMI's) numerator: the aligned phones, with a tolerance on their boundaries."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from steps_py.kaldi.objects import Doubles, Floats, Ints, Longs
from steps_py.kernels.crf_denominator import PhoneGraph
from steps_py.kernels.forward_backward import compute_arc_posteriors


class NumeratorArcs(NamedTuple):
    """All chunks of a batch in series, as one acyclic graph for the CPU's kernel."""

    state_count: int
    source_states: Ints
    target_states: Ints
    fixed_scores: Doubles
    """Each arc's log-probability under the trigram or the initial distribution."""
    emitting_arcs: Longs
    """The indices of the arcs that consume a frame. The next three arrays are parallel to it."""
    rows: Longs
    pdfs: Longs
    bigram_indices: Longs

    def compute_posteriors(self, emission_scores: Doubles) -> tuple[float, Doubles]:
        """Return the log of the total path weight, and the posterior of each emitting arc."""
        scores = self.fixed_scores.copy()
        scores[self.emitting_arcs] += emission_scores
        log_total, posteriors = compute_arc_posteriors(
            self.state_count, self.source_states, self.target_states, scores
        )
        return log_total, posteriors[self.emitting_arcs]


@dataclass(frozen=True)
class Numerator:
    """The paths of `graph` that agree with an alignment. A state is an index into `phones`."""

    graph: PhoneGraph
    phones: Ints
    lowest: Longs
    highest: Longs
    """The range of allowed states, of shape (chunks, frames + 1). Column 0 precedes frame 0."""

    @classmethod
    def from_phones(cls, graph: PhoneGraph, phones: Ints, lowest: Longs, highest: Longs) -> Self:
        """Allow frame t of chunk n to be any of `phones[lowest[n, t] : highest[n, t] + 1]`.

        The first three `phones` are history, which no frame may have.
        """
        times = np.arange(lowest.shape[1])
        # Where phones are shorter than frames, a path must be allowed to lag the alignment.
        lowest = np.minimum(lowest, times + np.minimum.accumulate(highest - times, axis=1))
        lowest = np.hstack([lowest[:, :1] - 1, lowest])
        return cls(graph, phones, lowest, np.hstack([highest[:, :1], highest]))

    def describe_states(self, indices: Longs) -> tuple[Floats, Floats, Ints, Longs]:
        """Return four arrays of the shape of `indices`, which are states.

        They hold the log-probabilities of starting in each state and of entering it, its entry
        pdf, and its index in the flattened bigram.
        """
        graph, (a, b, c) = self.graph, (self.phones[indices - lag] for lag in (2, 1, 0))
        log_initial, log_trigram = np.log(graph.initial[b, c]), np.log(graph.trigram[a, b, c])
        bigram_indices = b.astype(np.int64) * len(graph.units) + c
        return log_initial, log_trigram, 2 * graph.units[b, c], bigram_indices

    @cached_property
    def arcs(self) -> NumeratorArcs:
        # A layer holds the graph states of one column of one chunk.
        chunk_count, frame_count = len(self.lowest), self.lowest.shape[1] - 1
        lowest, widths = self.lowest.ravel(), (self.highest - self.lowest + 1).ravel()
        layers = np.repeat(np.arange(len(widths)), widths)
        chunks, columns = np.divmod(layers, frame_count + 1)
        layer_starts = widths.cumsum() - widths
        indices = lowest[layers] + np.arange(len(layers)) - layer_starts[layers]
        log_initial, log_trigram, entry_pdfs, bigram_indices = self.describe_states(indices)
        # Each chunk has an extra start state, which is the end state of the previous chunk.
        states = np.arange(len(layers)) + chunks + 1
        start_states = np.append(layer_starts[:: frame_count + 1], len(layers))
        start_states += np.arange(chunk_count + 1)

        is_initial, is_final = columns == 0, columns == frame_count
        sources = [start_states[chunks[is_initial]], states[is_final]]
        targets = [states[is_initial], start_states[chunks[is_final] + 1]]
        scores = [log_initial[is_initial], np.zeros(is_final.sum())]
        emissions, rows = [], chunks * frame_count + columns - 1
        for is_loop in (0, 1):
            offsets = indices - 1 + is_loop - lowest[layers - 1]
            has_arc = (columns > 0) & (offsets >= 0) & (offsets < widths[layers - 1])
            sources.append((layer_starts[layers - 1] + offsets + chunks + 1)[has_arc])
            targets.append(states[has_arc])
            scores.append((1 - is_loop) * log_trigram[has_arc])
            emissions.append(np.stack([rows, entry_pdfs + is_loop, bigram_indices])[:, has_arc])
        order = np.argsort(np.concatenate(sources), kind="stable")
        return NumeratorArcs(
            int(start_states[-1]) + 1,
            np.concatenate(sources)[order].astype(np.int32),
            np.concatenate(targets)[order].astype(np.int32),
            np.concatenate(scores, dtype=np.float64)[order],
            np.argsort(order)[len(sources[0]) + len(sources[1]) :],
            *np.hstack(emissions),
        )
