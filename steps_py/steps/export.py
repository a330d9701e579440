"""The step that writes a model in another format."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steps_py.core.config import format_flags
from steps_py.core.errors import SenoneError, require_files
from steps_py.core.progress import log_message
from steps_py.data.config import FeatureConfig
from steps_py.records.record import RECORD_DIR, CorruptFileError, Record
from steps_py.records.step import DRY_RUN, Step, StepSpec, StepStatus, run_step
from steps_py.steps.settings import BundleConfig, ExportSettings


@dataclass(frozen=True)
class _BundleSettings:
    """The settings that a bundle depends on, in addition to its source files."""

    manifest: dict[str, object]
    front_end: list[dict[str, Any]]
    file_names: list[str]


def export_model(
    model_dir: Path, export_dir: Path, settings: ExportSettings = ExportSettings()
) -> StepStatus:
    """Write a model as a self-contained bundle, or a network for nnet1, nnet3 or ONNX.

    A bundle holds the front end, weights, graph and tuned scales, for `senone transcribe` and
    `import senone`. --graph, --gmm, --lang, --kind and --feature-config are for bundles of
    models that do not record them.
    """
    step_name = f"export-{settings.config.format}"
    is_bundle = settings.config.format == "bundle"
    if not is_bundle and (bundle_flags := format_flags(settings.bundle, settings.features)):
        raise SenoneError(f"{bundle_flags[0].partition('=')[0]} requires --format bundle")
    require_files(model_dir, "a model directory")
    if not DRY_RUN.get():
        with suppress(CorruptFileError):
            _adopt_other_format(step_name, export_dir)
    if is_bundle:
        return _export_bundle(step_name, model_dir, export_dir, settings.bundle, settings.features)

    def write_outputs(step: Step) -> None:
        from steps_py.export import formats

        formats.export_model(step, settings.config.format, model_dir)

    return run_step(StepSpec(step_name, export_dir, [model_dir]), write_outputs)


def _export_bundle(
    step_name: str, model_dir: Path, export_dir: Path, config: BundleConfig, features: FeatureConfig
) -> StepStatus:
    from steps_py.api.bundle import describe_model
    from steps_py.api.bundle_writer import BundleWriter, find_lang_directory
    from steps_py.frontend.serialisation import encode_chain

    description = describe_model(model_dir, config, features)
    lang_directory = find_lang_directory(description.graph_directory, config.lang)
    writer = BundleWriter(description, lang_directory)
    chain = encode_chain(writer.relocate_chain(description.front_end, export_dir), export_dir)
    settings = _BundleSettings(writer.get_settings(), chain, list(writer.source_files))

    def write_outputs(step: Step) -> None:
        writer.write_files(step.staging_directory)
        _check_bundle_runs(step.staging_directory, model_dir)
        if lang_directory is None:
            log_message(
                f"cannot identify the lang directory of {description.graph_directory}. The bundle "
                "transcribes, but has no lexicon and grammar for a new graph; give --lang"
            )

    spec = StepSpec(step_name, export_dir, [model_dir, *writer.source_files.values()], [settings])
    status = run_step(spec, write_outputs)
    if not DRY_RUN.get():
        _remove_record_paths(step_name, export_dir)
    return status


def _adopt_other_format(step_name: str, directory: Path) -> None:
    """Make an export in another format an outdated run of `step_name`, which may replace it."""
    for record in Record.load_all(directory):
        if record.step.startswith("export-") and record.step != step_name:
            old_path = directory / RECORD_DIR / f"{record.step}.json"
            if not Record.load_step(directory, step_name):
                dataclasses.replace(record, step=step_name, inputs=[]).save_to(directory)
                old_path.unlink()


def _check_bundle_runs(directory: Path, model_dir: Path) -> None:
    """Transcribe 0.5 s of silence, unless that would run a user's backbone."""
    from steps_py.api.recognizer import load_model
    from steps_py.models.layout import BACKBONE_CODE

    if any(directory.rglob(BACKBONE_CODE)):
        return
    try:
        with load_model(directory) as recognizer:
            recognizer.transcribe_samples([0.0] * 8000, 16000)
    except SenoneError as error:
        raise SenoneError(f"a bundle of {model_dir} would not run: {error}") from None


def _remove_record_paths(step_name: str, directory: Path) -> None:
    """Keep only digests in the step record, so that the bundle has no path of this machine."""
    if record := Record.load_step(directory, step_name):
        record.inputs = [(Path(name).name, digest) for name, digest in record.inputs]
        record.files, record.configs, record.cwd, record.directory = {}, [], ".", "."
        record.save_to(directory)
