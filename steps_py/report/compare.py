"""Tests whether two systems differ, by a paired bootstrap."""

from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.report.caveats import format_footnotes, format_marks
from steps_py.report.results import ResultReader, list_set_names, select_pooled_sets


def compare_systems(first_path: Path, second_path: Path) -> list[str]:
    """Return the lines to print. Each path is a decode directory or a model directory."""
    reader = ResultReader()
    first, second = reader.open_system(first_path), reader.open_system(second_path)
    all_sets = list_set_names([first, second])
    pooled_sets = select_pooled_sets(first.sets.keys() & second.sets.keys())
    if pooled_sets:
        first, second = first.select_sets(pooled_sets), second.select_sets(pooled_sets)
    for result in (*first.sets.values(), *second.sets.values()):
        if result.by_utterance is None:
            raise SenoneError(
                f"{result.directory} has no hypotheses from which to count errors by utterance; "
                "run `senone score` on its lattices"
            )
    if first.get_utterance_errors().keys() != second.get_utterance_errors().keys():
        raise SenoneError(f"{first_path} and {second_path} were not scored on the same transcripts")
    lines = [
        f"{system.pooled.format_wer_line(format_marks(system.list_caveats()))} {system.name}"
        for system in (first, second)
    ]
    if change := second.compute_change_from(first):
        conclusion = "better" if change.high < 0 else "worse" if change.low > 0 else "not different"
        lines.append(f"Relative change {change}: the second is {conclusion}, at the 95% level.")
    if pooled_sets and (other_sets := [name for name in all_sets if name not in pooled_sets]):
        lines.append(f"Compared on {' and '.join(pooled_sets)}, not on {', '.join(other_sets)}.")
    return lines + format_footnotes(first.list_caveats() + second.list_caveats())
