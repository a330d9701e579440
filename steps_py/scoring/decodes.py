"""Reads the result of a decode directory that senone or Kaldi's scripts scored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from steps_py.core.text import read_table
from steps_py.scoring.layout import REFERENCE, ScoringWeights
from steps_py.scoring.weights import (
    Tuning,
    WeightChoice,
    choose_weights,
    read_best_weights,
    read_wer_reports,
)
from steps_py.scoring.wer import ErrorCounts


@dataclass(frozen=True)
class DecodeResult:
    directory: Path
    weights: ScoringWeights
    choice: WeightChoice
    total: ErrorCounts
    by_utterance: dict[str, ErrorCounts] | None
    is_partial: bool = False
    """Whether `total` omits the utterances that were not decoded."""


def read_decode(directory: Path) -> DecodeResult:
    """Return the error counts at the weights of `choose_weights`.

    If `directory` was not scored at those weights, use its own best and report Tuning.SAME_SET.
    """
    reports, choice = read_wer_reports(directory), choose_weights(directory)
    weights = choice.get_weights(directory)
    if weights not in reports:
        choice, weights = WeightChoice(Tuning.SAME_SET), read_best_weights(directory)
    if weights not in reports:
        weights = min(reports, key=lambda candidate: reports[candidate].counts.total)
    counts, is_partial = reports[weights]
    # A recount that disagrees with the wer_* file has missed a filter of the user's own scoring.
    for by_utterance in _recount_errors(directory, weights):
        total = ErrorCounts.sum_counts(by_utterance.values())
        if is_partial or total.total == counts.total:
            return DecodeResult(directory, weights, choice, total, by_utterance)
    return DecodeResult(directory, weights, choice, counts, None, is_partial)


def _recount_errors(directory: Path, weights: ScoringWeights) -> Iterator[dict[str, ErrorCounts]]:
    """Yield the error counts by utterance, once for each candidate set of hypotheses."""
    if (directory / REFERENCE).exists():
        references = read_table(directory / REFERENCE).items()
        for hypotheses in _iterate_candidate_hypotheses(directory, weights):
            yield {
                utterance: ErrorCounts.count_edits(text.split(), hypotheses.get(utterance, ()))
                for utterance, text in references
            }


def _iterate_candidate_hypotheses(
    directory: Path, weights: ScoringWeights
) -> Iterator[Mapping[str, Sequence[str]]]:
    saved_path = directory / weights.hypothesis_file
    word_tables = sorted(directory.parent.glob("graph*/words.txt"))
    if saved_path.exists():
        yield {utterance: text.split() for utterance, text in read_table(saved_path).items()}
    elif len(word_tables) == 1 and (directory / "lat.1.gz").exists():
        from steps_py.scoring.hypotheses import extract_best_hypotheses

        # Some of Kaldi's recipes drop the unknown word, and some count it.
        for kept_words in ((), read_table(word_tables[0])):
            yield extract_best_hypotheses(directory, word_tables[0].parent, [weights], kept_words)[
                weights
            ]
