"""Scores a decode directory's lattices over a grid of weights."""

import filecmp
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import read_table, write_lines, write_table
from steps_py.data.datadir import DataDir
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.records.step import Step
from steps_py.scoring.config import ScoreConfig
from steps_py.scoring.decode_names import read_step_inputs
from steps_py.scoring.details import write_details
from steps_py.scoring.hypotheses import extract_best_hypotheses
from steps_py.scoring.layout import BEST_WER, DETAILS, REFERENCE, ScoringWeights
from steps_py.scoring.references import References
from steps_py.scoring.weights import TUNING_FACT, Tuning, WeightChoice
from steps_py.scoring.wer import ErrorCounts


def score_decode(
    step: Step, config: ScoreConfig, data_dir: Path, graph_dir: Path, choice: WeightChoice
) -> None:
    """Write the WER at each weight, and hyp.txt, best_wer and details at `choice`'s weights."""
    _check_word_table(step.directory, graph_dir)
    references, grid = References(data_dir, graph_dir, config.word_map), config.build_grid()
    grid += [choice.source_weights] if choice.source_weights else []
    unmapped = extract_best_hypotheses(step.directory, graph_dir, grid, references.vocabulary)
    if undecoded_count := len(references.words) - len(unmapped[grid[0]]):
        _check_job_count(step.directory)
        log_message(
            f"{step.directory}: {undecoded_count} utterances have no lattice, and count as deleted"
        )
    # An utterance without a lattice has an empty hypothesis, so all its words count as deleted.
    errors = {
        weights: {
            utterance: references.count_errors(utterance, by_utterance.get(utterance, ()))
            for utterance in references.words | by_utterance
        }
        for weights, by_utterance in unmapped.items()
    }
    hypotheses = {
        weights: {
            utterance: references.map_words(by_utterance.get(utterance, ()))
            for utterance in references.words
        }
        for weights, by_utterance in unmapped.items()
    }
    totals = {weights: ErrorCounts.sum_counts(errors[weights].values()) for weights in errors}
    for weights in errors:
        _write_wer_report(
            step.staging_directory / weights.file_name, errors[weights], undecoded_count
        )
        _write_transcripts(step.staging_directory / weights.hypothesis_file, hypotheses[weights])
    _write_transcripts(step.staging_directory / REFERENCE, references.words)
    step.obsolete_patterns = ("wer_*", "scoring_kaldi/penalty_*/*.txt")

    chosen = choice.source_weights or _find_best_weights(totals)
    shutil.copyfile(
        step.staging_directory / chosen.hypothesis_file, step.staging_directory / "hyp.txt"
    )
    speaker_of = DataDir(data_dir).utt2spk
    write_details(
        step.staging_directory / DETAILS,
        references.words,
        hypotheses[chosen],
        errors[chosen],
        speaker_of,
    )
    summary = f"{totals[chosen]} {step.directory / chosen.file_name}"
    write_lines(step.staging_directory / BEST_WER, [summary])
    step.metadata[TUNING_FACT] = choice.tuning.name.lower()
    log_message(summary)
    if choice.tuning is Tuning.SAME_SET and not choice.source_dir:
        log_message(
            f"{step.directory}: the model has no dev decode, so the weights are tuned on this set"
        )


def _check_job_count(decode_dir: Path) -> None:
    """Raise SenoneError if num_jobs excludes a lattice archive in `decode_dir`."""
    if not (decode_dir / "lat.1.gz").exists():
        return
    if unread_paths := {*decode_dir.glob("lat.*.gz")} - {*list_job_files(decode_dir, "lat.{}.gz")}:
        raise SenoneError(
            f"the job count in {decode_dir / 'num_jobs'} excludes {min(unread_paths).name}"
        )


def _check_word_table(decode_dir: Path, graph_dir: Path) -> None:
    """Raise SenoneError if `graph_dir` would map the lattices' word ids to other words."""
    given_path = graph_dir / "words.txt"
    for decoding_graph_dir in read_step_inputs(decode_dir, "decode")[:1]:
        path = decoding_graph_dir / "words.txt"
        is_identical = not path.exists() or filecmp.cmp(path, given_path, shallow=False)
        if not is_identical and read_table(path) != read_table(given_path):
            raise SenoneError(
                f"{decode_dir} was decoded with {path}, which differs from {given_path}"
            )


def _find_best_weights(totals: Mapping[ScoringWeights, ErrorCounts]) -> ScoringWeights:
    """Return the weights with the fewest errors.

    Ties are common on small sets. The lowest mean error count at nearby LM weights breaks them.
    """

    def compute_nearby_mean(centre: ScoringWeights) -> float:
        return fmean(
            counts.total
            for weights, counts in totals.items()
            if abs(weights.lm_weight - centre.lm_weight) <= 2
        )

    return min(totals, key=lambda weights: (totals[weights].total, compute_nearby_mean(weights)))


def _write_transcripts(path: Path, transcripts: Mapping[str, Sequence[str]]) -> None:
    write_table(path, {utterance: " ".join(words) for utterance, words in transcripts.items()})


def _write_wer_report(path: Path, errors: Mapping[str, ErrorCounts], undecoded_count: int) -> None:
    """Write the three lines of Kaldi's compute-wer."""
    wrong_count, sentence_count = sum(counts.total > 0 for counts in errors.values()), len(errors)
    lines = [
        ErrorCounts.sum_counts(errors.values()),
        f"%SER {100 * wrong_count / sentence_count:.2f} [ {wrong_count} / {sentence_count} ]",
        f"Scored {sentence_count} sentences, {undecoded_count} not present in hyp.",
    ]
    write_lines(path, lines)
