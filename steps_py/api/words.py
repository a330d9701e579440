"""Extracts words, with their times and confidences, from lattices."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steps_py.api.results import Transcription, Word
from steps_py.kaldi.archive import read_archive, read_entries
from steps_py.kaldi.best_path import compute_arc_costs, find_best_arcs, find_best_words
from steps_py.kaldi.lattice import Lattice, read_lattice
from steps_py.kernels.forward_backward import compute_arc_posteriors
from steps_py.scoring.ctm import ALIGNMENT_LEXICON, WORD_BOUNDARIES, make_word_alignment_command
from steps_py.scoring.hypotheses import Detokeniser
from steps_py.scoring.layout import ScoringWeights


class _Span(NamedTuple):
    """A word or a subword piece on the best path."""

    start_frame: int
    end_frame: int
    confidence: float


class WordExtractor:
    def __init__(
        self, graph_directory: Path, model: Path, weights: ScoringWeights, frame_shift: float
    ) -> None:
        """`frame_shift` is the duration of one frame of the lattices, in seconds."""
        self._detokeniser = Detokeniser(graph_directory)
        self._graph_directory, self._model = graph_directory, model
        self._weights, self._frame_shift = weights, frame_shift
        self._can_align = any(
            (graph_directory / name).exists() for name in (WORD_BOUNDARIES, ALIGNMENT_LEXICON)
        )

    def extract_transcriptions(self, archive: Path) -> dict[str, Transcription]:
        """Return the best path of each lattice in `archive`, by utterance id."""
        transcriptions, best_word_ids = {}, {}
        with archive.open("rb") as stream:
            for utterance, lattice in read_entries(stream, "the lattices", read_lattice):
                best_word_ids[utterance] = find_best_words(lattice, *self._weights)
                self._detokeniser.convert_ids(utterance, best_word_ids[utterance])
                transcriptions[utterance] = self._make_transcription(lattice, is_aligned=False)
        # Alignment can drop the last words of a path that ends in no final state. The approximate
        # times of the unaligned lattice then remain.
        if self._can_align and any(best_word_ids.values()):
            align = make_word_alignment_command(
                self._graph_directory, self._model, f"ark:{archive}"
            )
            for utterance, lattice in read_archive(align, "the aligned lattices", read_lattice):
                if find_best_words(lattice, *self._weights) == best_word_ids[utterance]:
                    transcriptions[utterance] = self._make_transcription(lattice, is_aligned=True)
        return transcriptions

    def _make_transcription(self, lattice: Lattice, is_aligned: bool) -> Transcription:
        pieces = _iterate_best_spans(lattice, self._weights, is_aligned)
        words = (
            Word(
                text,
                round(spans[0].start_frame * self._frame_shift, 6),
                round(spans[-1].end_frame * self._frame_shift, 6),
                min(span.confidence for span in spans),
            )
            for text, spans in self._detokeniser.group_pieces(pieces)
        )
        return Transcription(tuple(words))


def _iterate_best_spans(
    lattice: Lattice, weights: ScoringWeights, is_aligned: bool
) -> Iterator[tuple[int, _Span]]:
    """Yield each word id of the best path with its span.

    The confidence is the summed posterior of the word's arcs that cover the span's middle frame.
    Unless `is_aligned`, a span extends to the start of the next one.
    """
    if not len(lattice.words):
        return
    best_arcs = [arc for arc in find_best_arcs(lattice, *weights) if lattice.words[arc]]
    _, posteriors = compute_arc_posteriors(
        lattice.num_states, lattice.sources, lattice.targets, -compute_arc_costs(lattice, *weights)
    )
    starts = lattice.times
    ends = starts + np.maximum(np.diff(lattice.id_starts), 1)
    arcs_by_word = defaultdict(list)
    for arc, word_id in enumerate(lattice.words.tolist()):
        arcs_by_word[word_id].append(arc)
    next_starts = [*starts[best_arcs[1:]], lattice.num_frames]
    for arc, next_start in zip(best_arcs, next_starts, strict=False):
        word_id, middle = int(lattice.words[arc]), (starts[arc] + ends[arc]) // 2
        arcs = np.array(arcs_by_word[word_id])
        confidence = posteriors[arcs[(starts[arcs] <= middle) & (middle < ends[arcs])]].sum()
        end = ends[arc] if is_aligned else next_start
        yield word_id, _Span(int(starts[arc]), int(end), min(float(confidence), 1.0))
