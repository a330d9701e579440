"""A comparison of chosen systems, as a table and a figure."""

from collections.abc import Mapping

from steps_py.records.record import SUMMARY
from steps_py.records.step import Step
from steps_py.report.figures import FIGURE, plot_error_rates
from steps_py.report.results import ScoredSystem
from steps_py.report.table import ErrorRateColumns, Table, format_table


def write_study(step: Step, title: str, measure: str, systems: Mapping[str, ScoredSystem]) -> str:
    """Write the table and the figure of `systems`, by label, and return the table.

    Labels of the form `group/name` are compared within their group.
    """
    columns = ErrorRateColumns(list(systems.values()), measure)
    groups: dict[str, list[ScoredSystem]] = {}
    rows = []
    for label, system in systems.items():
        group = groups.setdefault(label.rpartition("/")[0], [])
        baselines = (group[0], group[-1]) if group else (None, None)
        changes = [columns.format_change(system, baseline) for baseline in baselines]
        rows.append([label, *columns.format_cells(system), *changes])
        group.append(system)
    header = ["", *columns.header, "vs the first [95%]", "vs the one above [95%]"]
    text = format_table(Table(title, header, rows, [], columns.footnotes))
    (step.staging_directory / SUMMARY).write_text(text, encoding="utf-8")
    (step.staging_directory / FIGURE).write_bytes(plot_error_rates(systems, measure))
    return text
