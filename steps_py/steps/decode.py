"""Decoding and alignment steps. Each takes a GMM or a network as its model."""

import dataclasses
import os
from pathlib import Path

from steps_py.core.config import build_config, format_flags
from steps_py.core.errors import SenoneError, require_files
from steps_py.core.options import parse_options
from steps_py.data.datadir import DataDir
from steps_py.kaldi.execution.jobs import JobConfig, Jobs
from steps_py.kaldi.execution.process import run_attached
from steps_py.lang.langdir import LangDir
from steps_py.models.layout import is_network_dir
from steps_py.records.step import DRY_RUN, Step, StepSpec, StepStatus, combine_statuses, run_step
from steps_py.scoring.config import ScoreConfig
from steps_py.steps.scoring import score_decode
from steps_py.steps.settings import (
    AlignSettings,
    DecodeSettings,
    DenominatorSettings,
)

_LOCAL_SCORE = Path("local/score.sh")
_NNET1_SCORING = "--min-lmwt 4 --max-lmwt 15"


def align_dataset(
    data: Path,
    lang: Path,
    model_dir: Path,
    ali_dir: Path,
    settings: AlignSettings = AlignSettings(),
) -> StepStatus:
    """Align transcripts with their audio."""
    inputs = [data, lang, model_dir, *settings.network.files]

    def write_outputs(step: Step) -> None:
        from steps_py.decode import align

        source, model_spec = DataDir(data), settings.make_model_spec(model_dir, None)
        source.use_transcripts(settings.transcripts.text or data / "text")
        align.align_dataset(
            Jobs(step, settings.jobs), settings.config, source, LangDir(lang), model_spec
        )

    spec = StepSpec(
        "align", ali_dir, inputs, [settings.config, settings.transcripts, settings.network]
    )
    return run_step(spec, write_outputs)


def convert_alignments(
    ali_dir: Path, model_dir: Path, new_ali_dir: Path, *, jobs: JobConfig = JobConfig()
) -> StepStatus:
    """Convert alignments to another model's states, such as those of monophones."""

    def write_outputs(step: Step) -> None:
        from steps_py.decode import align

        align.convert_alignments(Jobs(step, jobs), ali_dir, model_dir)

    return run_step(StepSpec("convert-ali", new_ali_dir, [ali_dir, model_dir]), write_outputs)


def make_denominator_lattices(
    data: Path,
    lang: Path,
    model_dir: Path,
    denlat_dir: Path,
    settings: DenominatorSettings = DenominatorSettings(),
) -> StepStatus:
    """Make the denominator lattices of sequence training."""
    inputs = [data, lang, model_dir, *settings.network.files]

    def write_outputs(step: Step) -> None:
        from steps_py.decode import lattices

        runner = Jobs(
            step, JobConfig(settings.jobs.count * settings.jobs.sub_split, settings.jobs.cmd)
        )
        model_spec = settings.make_model_spec(model_dir, settings.fmllr.transform_dir)
        source = DataDir(data, "text")
        lattices.make_denominator_lattices(
            runner, settings.search, source, LangDir(lang), model_spec, settings.grammar.graph
        )

    spec = StepSpec(
        "make-denlats",
        denlat_dir,
        inputs,
        [settings.search, settings.grammar, settings.fmllr, settings.network],
    )
    return run_step(spec, write_outputs)


def decode_dataset(
    graph_dir: Path, data: Path, decode_dir: Path, settings: DecodeSettings = DecodeSettings()
) -> StepStatus:
    """Decode into lattices and, if there are transcripts, score them."""
    scoring = settings.scoring
    model_dir = settings.config.srcdir or decode_dir.parent
    model_spec = settings.make_model_spec(model_dir, settings.fmllr.transform_dir)
    model_spec = dataclasses.replace(
        model_spec, model_file=settings.config.model, threads=settings.config.num_threads
    )
    require_files(model_spec.model.parent, "a model directory", model_spec.model.name)
    inputs = [graph_dir, data, model_dir, settings.config.model, *settings.network.files]

    def write_outputs(step: Step) -> None:
        from steps_py.decode.lattices import generate_lattices

        generate_lattices(
            Jobs(step, settings.jobs),
            settings.search,
            settings.first_pass,
            graph_dir,
            DataDir(data),
            model_spec,
        )

    spec = StepSpec(
        "decode",
        decode_dir,
        inputs,
        [settings.search, settings.first_pass, settings.fmllr, settings.network],
    )
    status = run_step(spec, write_outputs) if settings.config.stage == 0 else StepStatus.UP_TO_DATE
    if (
        settings.config.skip_scoring
        or not (data / "text").exists()
        or status is StepStatus.OUT_OF_DATE
    ):
        return status
    options, paths = settings.config.scoring_opts.split(), (data, graph_dir, decode_dir)
    if not (settings.config.local_score and os.access(_LOCAL_SCORE, os.X_OK)):
        parsed = parse_options([*format_flags(scoring), *options], [ScoreConfig])
        if parsed.other_arguments:
            raise SenoneError(
                f"--scoring-opts must contain only options, not '{parsed.other_arguments[0]}'"
            )
        scoring = build_config(ScoreConfig, parsed.settings)
        return combine_statuses([status, score_decode(*paths, config=scoring)])
    if scoring_flags := format_flags(scoring):
        raise SenoneError(
            f"{_LOCAL_SCORE} does not receive {scoring_flags[0]}; add --local-score false"
        )
    if DRY_RUN.get():
        return StepStatus.OUT_OF_DATE
    if not options and is_network_dir(model_dir):
        options = _NNET1_SCORING.split()
    options += ["--cmd", settings.jobs.cmd] if settings.jobs.cmd else []
    if run_attached([str(_LOCAL_SCORE), *options, *map(str, paths)], Path()):
        raise SenoneError(f"{_LOCAL_SCORE} failed; the lattices are in {decode_dir}")
    return StepStatus.COMPLETED


def rescore_lattices(
    lang: Path,
    const_arpa_dir: Path,
    decode_dir: Path,
    new_decode_dir: Path,
    *,
    jobs: JobConfig = JobConfig(),
) -> StepStatus:
    """Replace the scores of LANG's G.fst in lattices by those of a larger language model."""

    def write_outputs(step: Step) -> None:
        from steps_py.decode import rescore

        rescore.rescore_lattices(Jobs(step, jobs), lang, const_arpa_dir, decode_dir)

    spec = StepSpec("rescore", new_decode_dir, [lang, const_arpa_dir, decode_dir])
    return run_step(spec, write_outputs)
