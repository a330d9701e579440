"""Writes a decode's errors by utterance, by speaker and by word."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import kaldialign

from steps_py.core.text import write_lines
from steps_py.scoring.wer import ErrorCounts

_GAP = "***"


def write_details(
    output_directory: Path,
    references: Mapping[str, Sequence[str]],
    hypotheses: Mapping[str, Sequence[str]],
    errors: Mapping[str, ErrorCounts],
    speaker_of: Mapping[str, str],
) -> None:
    """Write per_utt, per_spk and ops. All four mappings are keyed by utterance id."""
    lines, by_speaker = [], defaultdict(list)
    edit_counts: Counter[tuple[str, str]] = Counter()
    for utterance, reference in references.items():
        pairs = kaldialign.align(reference, hypotheses.get(utterance, ()), _GAP)
        edit_counts.update(pair for pair in pairs if pair[0] != pair[1])
        columns = [(*pair, _classify_edit(*pair)) for pair in pairs]
        for row_index, label in enumerate(("ref", "hyp", "op ")):
            cells = (column[row_index].ljust(max(map(len, column))) for column in columns)
            lines.append(f"{utterance} {label} {' '.join(cells)}".rstrip())
        word_count, insertions, deletions, substitutions = errors[utterance]
        correct_count = word_count - deletions - substitutions
        lines.append(f"{utterance} #csid {correct_count} {substitutions} {insertions} {deletions}")
        by_speaker[speaker_of.get(utterance, utterance)].append(errors[utterance])
    write_lines(output_directory / "per_utt", lines)
    totals = {
        speaker: ErrorCounts.sum_counts(by_speaker[speaker]) for speaker in sorted(by_speaker)
    }
    write_lines(
        output_directory / "per_spk",
        (f"{speaker} {total}" for speaker, total in totals.items() if total.word_count),
    )
    write_lines(
        output_directory / "ops",
        (
            f"{_classify_edit(*pair)} {' '.join(pair)} {count}"
            for pair, count in edit_counts.most_common()
        ),
    )


def _classify_edit(reference_word: str, hypothesis_word: str) -> str:
    """Return C (correct), I (insertion), D (deletion) or S (substitution)."""
    if reference_word == hypothesis_word:
        return "C"
    return "I" if reference_word == _GAP else "D" if hypothesis_word == _GAP else "S"
