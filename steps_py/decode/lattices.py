"""Generates lattices of test data for scoring, and denominator lattices for sequence training."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.skipped_utterances import check_skipped_utterances
from steps_py.core.text import write_lines
from steps_py.data.datadir import DataDir
from steps_py.decode.acoustic import (
    GmmAcousticModel,
    append_lattice_scaling,
    make_search_flags,
    open_model,
)
from steps_py.decode.adaptation import decode_with_adaptation
from steps_py.decode.compatibility import check_compatibility
from steps_py.decode.config import AcousticModelSpec, FirstPassConfig, SearchConfig
from steps_py.kaldi.execution.jobs import Jobs, LogProgressMarker
from steps_py.kaldi.execution.pipeline import Pipeline
from steps_py.kaldi.lattice import read_lattices
from steps_py.kaldi.lattice_index import index_lattices
from steps_py.lang.config import GraphConfig
from steps_py.lang.graph import compile_unigram, compose_graph
from steps_py.lang.langdir import LangDir, read_phone_list
from steps_py.models.layout import read_decoding_scales

LATTICE_FILES = ("lat.*.gz", "lat.scp", "trans.*", "wer_*", "hyp.txt", "scoring_kaldi/best_wer")
"""Glob patterns of the files that become obsolete when a directory's lattices are replaced."""


def generate_lattices(
    jobs: Jobs,
    search: SearchConfig,
    first_pass: FirstPassConfig,
    graph_dir: Path,
    data: DataDir,
    spec: AcousticModelSpec,
) -> None:
    model, model_dir = open_model(spec, data), spec.directory
    search = resolve_acoustic_scale(search, model_dir)
    check_compatibility(spec, search, graph_dir)
    graph, job_dirs = (
        graph_dir / "HCLG.fst",
        data.split_by_speaker(jobs.config.count, jobs.step.scratch_directory),
    )
    if isinstance(model, GmmAcousticModel) and model.features.lacks_transforms:
        silence = read_phone_list(graph_dir, "silence")
        make_pipeline = decode_with_adaptation(
            jobs, model, job_dirs, graph, silence, search, first_pass
        )
        _write_lattices(jobs, data, job_dirs, make_pipeline)
    else:
        options = make_search_flags(search, allow_partial=True)

        def make_scaled_pipeline(job_dir: Path) -> Pipeline:
            pipeline = model.make_lattice_pipeline(job_dir, graph, options)
            return append_lattice_scaling(pipeline, model_dir)

        _write_lattices(jobs, data, job_dirs, make_scaled_pipeline)


def make_denominator_lattices(
    jobs: Jobs,
    search: SearchConfig,
    data: DataDir,
    lang: LangDir,
    spec: AcousticModelSpec,
    graph_dir: Path | None,
) -> None:
    step = jobs.step
    model, model_dir = open_model(spec, data), spec.directory
    if isinstance(model, GmmAcousticModel) and model.features.lacks_transforms:
        raise SenoneError(
            f"{model_dir} is speaker-adapted; pass its alignment directory as --transform-dir"
        )
    search = resolve_acoustic_scale(search, model_dir)
    check_compatibility(spec, search, graph_dir)
    if graph_dir:
        graph = graph_dir / "HCLG.fst"
    else:
        grammar, graph = step.scratch_directory / "G.fst", step.scratch_directory / "HCLG.fst"
        compile_unigram(step, lang.read_word_ids(data).values(), grammar)
        scales = GraphConfig(self_loop_scale=read_decoding_scales(model_dir).self_loop_scale)
        compose_graph(step, scales, lang, grammar, model_dir, graph)
    job_dirs = data.split_by_speaker(jobs.config.count, step.scratch_directory)
    _write_lattices(
        jobs,
        data,
        job_dirs,
        lambda job_dir: model.make_lattice_pipeline(job_dir, graph, make_search_flags(search)),
    )
    step.copy_files(model_dir, "final.mdl", "tree", "phones.txt")
    if not isinstance(model, GmmAcousticModel):
        index_lattices(step)


def resolve_acoustic_scale(search: SearchConfig, model_dir: Path) -> SearchConfig:
    return dataclasses.replace(
        search, acwt=search.acwt or read_decoding_scales(model_dir).acoustic_scale
    )


def list_decoded_utterances(directory: Path) -> set[str]:
    """Return the utterances that have a non-empty lattice in `directory`."""
    return {utterance for utterance, lattice in read_lattices(directory) if lattice.num_frames}


def _write_lattices(
    jobs: Jobs, data: DataDir, job_dirs: list[Path], make_pipeline: Callable[[Path], Pipeline]
) -> None:
    step = jobs.step
    step.obsolete_patterns = LATTICE_FILES
    pipelines = [
        make_pipeline(job_dir).redirect_to(step.staging_directory / f"lat.{job}.gz")
        for job, job_dir in enumerate(job_dirs, 1)
    ]
    jobs.run_jobs(
        "decode",
        pipelines,
        LogProgressMarker.create_for_decoding(len(data.utterances_with_features)),
    )
    write_lines(step.staging_directory / "num_jobs", [len(job_dirs)])
    decoded = list_decoded_utterances(step.staging_directory)
    skip_reasons = {
        name: f"has no lattice (see {step.log_directory})"
        for name in data.utterances_with_features
        if name not in decoded
    }
    check_skipped_utterances(skip_reasons, len(data.utterances_with_features), str(step.directory))
