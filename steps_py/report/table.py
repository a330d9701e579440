"""Builds the table of results, and formats tables as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from steps_py.records.record import Record
from steps_py.report.caveats import format_footnotes
from steps_py.report.results import (
    Experiment,
    ScoredSystem,
    is_baseline_gmm,
    list_set_names,
    select_pooled_sets,
)
from steps_py.scoring.decode_names import get_set_sort_key, is_dev_set

# These steps exist only to train the system that reads their output, so their time counts for it.
_PREPARATION_STEPS = ("pretrain-dbn", "make-denlats", "train-crf")
_COPYING_STEPS = ("quantise", "tune-priors")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    footnotes: list[str] = field(default_factory=list)
    """The explanations of the marks on the error rates."""
    omissions: list[str] = field(default_factory=list)
    """What is out of date or unreadable, with the reason."""


class ErrorRateColumns:
    """One column for each set that any of `systems` was scored on, and one for the pooled sets."""

    def __init__(self, systems: Sequence[ScoredSystem], measure: str) -> None:
        set_names = list_set_names(systems)
        set_names += [] if any(map(is_dev_set, set_names)) else ["dev"]
        set_names += ["test"] if all(map(is_dev_set, set_names)) else []
        self._set_names = sorted(set_names, key=get_set_sort_key)
        pairs = [select_pooled_sets(system.sets) for system in systems]
        paired_sets = [name for pair in pairs if len(pair) == 2 for name in pair]
        self.pooled_sets = select_pooled_sets(paired_sets or set_names)
        self.header = [*(f"{name} {measure}" for name in self._set_names), "pooled"]
        self.footnotes = format_footnotes(
            caveat for system in systems for caveat in system.list_caveats()
        )

    def format_cells(self, system: ScoredSystem) -> list[str]:
        selections = [*([name] for name in self._set_names), self.pooled_sets]
        return [system.select_sets(names).format_error_rate() for names in selections]

    def format_change(self, system: ScoredSystem, baseline: ScoredSystem | None) -> str:
        if baseline is None or baseline is system:
            return "-"
        before, after = (side.select_sets(self.pooled_sets) for side in (baseline, system))
        return str(after.compute_change_from(before) or "-")


def build_results_table(experiment: Experiment, title: str, measure: str) -> Table:
    systems = experiment.systems
    columns = ErrorRateColumns(systems, measure)
    gmms = [
        (system.dev.total.percent, system)
        for system in systems
        if system.dev and is_baseline_gmm(system.directory)
    ]

    def find_baseline(system: ScoredSystem) -> ScoredSystem | None:
        # A rescored network is compared with a rescored GMM.
        candidates = [gmm for gmm in gmms if gmm[1].variant == system.variant] or gmms
        return min(candidates, key=lambda gmm: gmm[0])[1] if candidates else None

    rows = [
        [
            system.name,
            *columns.format_cells(system),
            columns.format_change(system, find_baseline(system)),
            *_format_training_cells(system),
        ]
        for system in systems
    ]
    names = {baseline.name for baseline in map(find_baseline, systems) if baseline}
    change_header = f"vs {names.pop() if len(names) == 1 else 'best GMM'} [95%]"
    header = ["system", *columns.header, change_header, "parameters", "training"]
    records = [record for system in systems for record in Record.load_all(system.directory)]
    devices = sorted({record.facts["compute"] for record in records if "compute" in record.facts})
    dev_set, test_set = columns.pooled_sets
    notes = [
        f"{measure}s are percentages, at the LM weight and insertion penalty that "
        f"were best on {dev_set}.",
        f"The change is relative, on {dev_set} and {test_set} pooled, against the GMM that is "
        f"best on {dev_set};",
        "its interval is from a paired bootstrap over utterances.",
        "Training is wall-clock time, with pre-training and denominator lattices.",
        *(f"Networks were trained on: {device}." for device in devices),
    ]
    return Table(title, header, rows, notes, columns.footnotes, experiment.omissions)


def format_table(table: Table) -> str:
    omissions = ["Not shown:", *(f"- {line}" for line in table.omissions)] * bool(table.omissions)
    if not table.rows:
        summary = (
            "No system has a current result." if omissions else "No system has been scored yet."
        )
        return "\n".join([summary, *omissions]) + "\n"
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
        for name, *cells in rows
    ]
    paragraphs = [[table.title], lines, table.footnotes, omissions, table.notes]
    return "\n\n".join("\n".join(paragraph) for paragraph in paragraphs if paragraph) + "\n"


def _format_training_cells(system: ScoredSystem) -> list[str]:
    """Return the parameter count and the training time."""
    records = [
        record for record in Record.load_all(system.directory) if "parameters" in record.facts
    ]
    preparations = [
        upstream_record
        for record in records
        for path in record.get_input_paths(system.directory)
        for upstream_record in Record.load_all(path if path.is_dir() else path.parent)
        if upstream_record.step in _PREPARATION_STEPS
    ]
    trainings = [record for record in records if record.step not in _COPYING_STEPS]
    seconds = sum(record.seconds for record in trainings + preparations)
    return [
        f"{records[0].facts['parameters'] / 1e6:.2f}M" if records else "-",
        f"{seconds:.0f} s" if trainings else "-",
    ]
