"""Renders report.html, a self-contained page."""

from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path

import jinja2

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import read_numbered_lines, read_table
from steps_py.records.record import SUMMARY, Record
from steps_py.report import figures
from steps_py.report.caveats import format_marks
from steps_py.report.results import ScoredSystem
from steps_py.report.table import Table
from steps_py.scoring.layout import DETAILS

_MAX_ERROR_ROWS = 12
_EDIT_TITLES = {"S": "Substitutions", "D": "Deletions", "I": "Insertions"}


def render_report_page(
    table: Table, measure: str, systems: Sequence[ScoredSystem], appendices: Sequence[Path]
) -> str:
    records = {
        system.name: Record.load_all(system.directory) for system in systems if not system.variant
    }
    histories = {
        name: record.facts["history"]["train"]
        for name, system_records in records.items()
        for record in system_records
        if "train" in record.facts.get("history", {})
    }
    # Kaldi's own scoring writes details of the same names in another layout.
    detailed = [
        (system, dev)
        for system in systems
        if (dev := system.dev)
        and (dev.directory / DETAILS).is_dir()
        and Record.load_step(dev.directory, "score")
    ]
    best = min(detailed, key=lambda pair: pair[1].total.percent, default=None)
    context = {
        "table": table,
        "measure": measure,
        "rates": systems
        and figures.plot_error_rates({system.name: system for system in systems}, measure),
        "curves": histories and figures.plot_learning_curves(histories),
        "best": best and best[0].name,
        "errors": best and _read_frequent_errors(best[1].directory / DETAILS / "ops"),
        "speakers": _read_speaker_rates([dev.directory for _, dev in detailed]),
        "compared": [
            system.name + format_marks(system.caveats[next(iter(system.sets))])
            for system, _ in detailed
        ],
        "appendices": [
            (
                (directory / SUMMARY).read_text(encoding="utf-8"),
                (directory / figures.FIGURE).exists() and (directory / figures.FIGURE).read_bytes(),
            )
            for directory in appendices
        ],
    }
    networks = [
        (system, record)
        for system in systems
        for record in records.get(system.name, ())
        if record.step == "train"
    ]
    for system, record in networks[:1]:
        from steps_py.report import insight

        context["network"] = system.name
        try:
            context["filters"] = insight.plot_first_layer_filters(system.directory)
            context["posteriorgram"] = insight.plot_validation_posteriorgram(
                system.directory, record
            )
        except SenoneError as error:
            log_message(f"the report omits the filters and posteriors of {system.name}: {error}")
    environment = jinja2.Environment(autoescape=True)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    source = (files(__package__) / "report.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(context)


def _read_frequent_errors(path: Path) -> dict[str, list[list[str]]]:
    rows = [line.split() for _, line in read_numbered_lines(path)]
    return {
        title: list(islice((row[1:] for row in rows if row[0] == edit_type), _MAX_ERROR_ROWS))
        for edit_type, title in _EDIT_TITLES.items()
    }


def _read_speaker_rates(decode_dirs: Sequence[Path]) -> dict[str, list[str]]:
    tables = [read_table(directory / DETAILS / "per_spk") for directory in decode_dirs]
    speakers = sorted({speaker for table in tables for speaker in table})
    return {
        speaker: [table.get(speaker, "- -").split()[1] for table in tables] for speaker in speakers
    }
