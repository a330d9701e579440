"""Steps that report results: tables, studies and comparisons."""

from dataclasses import dataclass
from pathlib import Path

from steps_py.core.progress import log_message
from steps_py.core.text import write_lines
from steps_py.records.owned_file import check_owned_file, has_ownership_record, write_owned_text
from steps_py.records.record import RECORD_DIR, SUMMARY, replace_text
from steps_py.records.step import Step, StepSpec, StepStatus, run_step
from steps_py.report.config import ResultsConfig, TableConfig
from steps_py.scoring.layout import BEST_WER


@dataclass(frozen=True)
class _DisplayedText:
    text: str


def print_results(exp_dir: Path, *, config: ResultsConfig = ResultsConfig()) -> None:
    """Print the table of all scored systems under a directory of senone or Kaldi."""
    from steps_py.report.results import ResultReader
    from steps_py.report.table import build_results_table, format_table

    experiment = ResultReader().read_experiment(exp_dir)
    systems, extras = experiment.systems, experiment.appendices
    table = build_results_table(experiment, config.title, config.measure)
    summaries = [(directory / SUMMARY).read_text("utf-8") for directory in extras]
    text = "\n".join([format_table(table), *summaries])
    print(text, end="", flush=True)
    if config.write_to:
        config.write_to.mkdir(parents=True, exist_ok=True)
        may_back_up = check_result_files(config.write_to)
        write_owned_text(config.write_to / "RESULTS", text, "results", may_back_up)

        def draw_page(step: Step) -> None:
            from steps_py.report.page import render_report_page

            page = render_report_page(table, config.measure, systems, extras)
            replace_text(step.staging_directory / "report.html", page)

        # Drawing takes seconds, so the page is a step, which a finished recipe skips.
        page_dir = config.write_to / RECORD_DIR / "page"
        inputs = [system.directory for system in systems]
        run_step(StepSpec("draw", page_dir, inputs, [_DisplayedText(text)]), draw_page)
        page = (page_dir / "report.html").read_text("utf-8")
        write_owned_text(config.write_to / "report.html", page, "results", may_back_up)


def check_result_files(directory: Path) -> bool:
    """Raise SenoneError if RESULTS or report.html in `directory` may not be replaced.

    Return whether they are those of a release before 0.5.0, which kept no record of them.
    """
    paths = [directory / "RESULTS", directory / "report.html"]
    has_history = any((directory / RECORD_DIR / name).exists() for name in ("page", "lock"))
    if has_history and not has_ownership_record(paths[1]):
        return True
    for path in paths:
        check_owned_file(path, "results")
    return False


def write_study(
    study_dir: Path, points: list[str], *, config: TableConfig = TableConfig()
) -> StepStatus:
    """Compare scored models, each given as LABEL=MODEL_DIR, in a table and a figure."""
    from steps_py.report.caveats import format_footnotes
    from steps_py.report.results import ResultReader

    reader, pairs = ResultReader(), [point.partition("=") for point in points]
    systems = {label: reader.open_system(Path(path or label)) for label, _, path in pairs}
    results = [result for system in systems.values() for result in system.sets.values()]
    decode_dirs = [result.directory for result in results]
    score_files = [
        path
        for directory in decode_dirs
        for path in [directory / BEST_WER, *sorted(directory.glob("wer_*"))]
    ]
    inputs = [*decode_dirs, *filter(Path.exists, score_files)]
    known_paths = {path.resolve() for path in inputs}
    source_files = [path for result in results for path in result.choice.list_source_files()]
    inputs += [path for path in source_files if path.resolve() not in known_paths]
    caveats = [caveat for system in systems.values() for caveat in system.list_caveats()]
    shown = _DisplayedText("\n".join([*points, *format_footnotes(caveats)]))

    def write_outputs(step: Step) -> None:
        from steps_py.report import study

        log_message(study.write_study(step, config.title, config.measure, systems))

    return run_step(StepSpec("study", study_dir, inputs, [config, shown]), write_outputs)


def count_new_words(texts: list[Path], model_dir: Path, report_dir: Path) -> StepStatus:
    """Count the dev and test words that are in none of TEXTS, and how many were recognised."""
    decode_dirs = [model_dir / "decode_dev", model_dir / "decode_test"]
    inputs = [*texts, *decode_dirs, *(directory / "hyp.txt" for directory in decode_dirs)]

    def write_outputs(step: Step) -> None:
        from steps_py.report.new_words import format_recall_lines

        write_lines(step.staging_directory / SUMMARY, format_recall_lines(texts, model_dir))

    return run_step(StepSpec("new-words", report_dir, inputs), write_outputs)


def print_comparison(first: Path, second: Path) -> None:
    """Test whether two systems, or two decode directories, differ: a paired bootstrap."""
    from steps_py.report.compare import compare_systems

    print("\n".join(compare_systems(first, second)))
