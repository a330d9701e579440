"""Extracts hypotheses from the lattices of a decode directory."""

from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.text import read_numbered_lines
from steps_py.kaldi.best_path import find_best_words
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import Pipeline, make_cat_command, make_command
from steps_py.kaldi.lattice import Lattice, read_lattices
from steps_py.lang.langdir import read_symbols
from steps_py.lang.subwords import CONTINUED, PIECES_MODEL
from steps_py.scoring.layout import ScoringWeights

Words = tuple[str, ...]


class Detokeniser:
    """Converts the word ids of `graph_dir` to words, and joins subword pieces.

    The unknown word marks noise or an out-of-vocabulary word. It is dropped unless it is in
    `reference_vocabulary`.
    """

    def __init__(self, graph_dir: Path, reference_vocabulary: Container[str] = ()) -> None:
        require_files(graph_dir, "a graph or lang directory", "words.txt")
        self._words_path, oov_path = graph_dir / "words.txt", graph_dir / "oov.txt"
        unknown_words = (
            {line for _, line in read_numbered_lines(oov_path)} if oov_path.exists() else {"<UNK>"}
        )
        has_subwords = (graph_dir / PIECES_MODEL).exists()
        self.texts: dict[int, str] = {}
        """The text of each word id. It ends in a space, except for a non-final subword piece."""
        for word, word_id in read_symbols(self._words_path).items():
            if has_subwords and word.endswith(CONTINUED):
                self.texts[word_id] = word.removesuffix(CONTINUED)
            elif word in unknown_words and word not in reference_vocabulary:
                self.texts[word_id] = " "
            else:
                self.texts[word_id] = word + " "

    def convert_ids(self, utterance: str, word_ids: Iterable[int]) -> Words:
        try:
            return tuple("".join(self.texts[word_id] for word_id in word_ids).split())
        except KeyError as error:
            raise SenoneError(
                f"the lattice of {utterance} has word id {error}, "
                f"which is not in {self._words_path}"
            ) from None

    def group_pieces[Piece](
        self, pieces: Iterable[tuple[int, Piece]]
    ) -> Iterator[tuple[str, list[Piece]]]:
        """Yield each word with the values of its `pieces`, which are (word id, value) pairs."""
        pending = deque(pieces)
        while pending:
            group = [pending.popleft()]
            while pending and not self.texts[group[-1][0]].endswith(" "):
                group.append(pending.popleft())
            if word := "".join(self.texts[word_id] for word_id, _ in group).strip():
                yield word, [value for _, value in group]

    def find_best_words(self, utterance: str, lattice: Lattice, weights: ScoringWeights) -> Words:
        return self.convert_ids(utterance, find_best_words(lattice, *weights))


def extract_best_hypotheses(
    decode_dir: Path,
    graph_dir: Path,
    grid: Sequence[ScoringWeights],
    reference_vocabulary: Container[str] = (),
) -> dict[ScoringWeights, dict[str, Words]]:
    """Return the best path's words for each of the weights in `grid`, by utterance id."""
    detokeniser = Detokeniser(graph_dir, reference_vocabulary)
    hypotheses: dict[ScoringWeights, dict[str, Words]] = {weights: {} for weights in grid}
    for utterance, lattice in read_lattices(decode_dir):
        for weights, by_utterance in hypotheses.items():
            by_utterance[utterance] = detokeniser.find_best_words(utterance, lattice, weights)
    return hypotheses


def make_scaled_lattice_pipeline(
    decode_dir: Path, weights: ScoringWeights, beam: float
) -> Pipeline:
    return (
        make_cat_command(*list_job_files(decode_dir, "lat.{}.gz"))
        | make_command("lattice-scale", "ark:-", "ark:-", inv_acoustic_scale=weights.lm_weight)
        | make_command(
            "lattice-add-penalty", "ark:-", "ark:-", word_ins_penalty=weights.insertion_penalty
        )
        | make_command("lattice-prune", "ark:-", "ark:-", beam=beam)
    )
