"""Forced alignment of transcripts, with a GMM or a network."""

import dataclasses
from pathlib import Path

from steps_py.core.skipped_utterances import check_skipped_utterances
from steps_py.core.text import write_lines
from steps_py.data.datadir import DataDir
from steps_py.decode.acoustic import GmmAcousticModel, open_model
from steps_py.decode.config import AcousticModelSpec
from steps_py.frontend.model_stages import is_speaker_adapted
from steps_py.gmm import commands
from steps_py.gmm.config import AlignConfig
from steps_py.gmm.features import PIPELINE_FILES, GmmFeatures
from steps_py.kaldi.alignments import check_same_phones, read_alignments
from steps_py.kaldi.execution.jobs import Jobs, list_job_files
from steps_py.kaldi.execution.pipeline import Pipeline, make_cat_command, make_command
from steps_py.lang.langdir import LangDir


def align_dataset(
    jobs: Jobs, config: AlignConfig, data: DataDir, lang: LangDir, spec: AcousticModelSpec
) -> None:
    step, model_dir = jobs.step, spec.directory
    step.obsolete_patterns = ("ali.*.gz", "trans.*", "final.alimdl", *PIPELINE_FILES)
    model = open_model(spec, data)
    check_same_phones(lang.path, model_dir)
    job_dirs = data.split_by_speaker(jobs.config.count, step.scratch_directory)
    lang.write_word_ids(data, job_dirs)
    write_lines(step.staging_directory / "num_jobs", [len(job_dirs)])
    step.copy_files(model_dir, "final.mdl", "tree", "phones.txt")

    def make_graph_pipeline(job_dir: Path) -> Pipeline:
        return lang.make_training_graph_command(
            model_dir / "tree", model_dir / "final.mdl", job_dir
        )

    has_stored_graphs = isinstance(model, GmmAcousticModel) and is_speaker_adapted(model_dir)
    if isinstance(model, GmmAcousticModel):
        step.copy_files(model_dir, "final.alimdl", "final.occs", *PIPELINE_FILES)
        if has_stored_graphs:
            jobs.run_jobs(
                "graphs",
                [
                    make_graph_pipeline(job_dir).redirect_to(job_dir / "graphs")
                    for job_dir in job_dirs
                ],
            )
            model = _estimate_fmllr_transforms(jobs, config, lang, model, job_dirs)
        boosted_model = commands.boost_silence(config, lang, model.model, step.scratch_directory)
        model = dataclasses.replace(model, model=boosted_model)
    pipelines = [
        model.make_alignment_pipeline(
            job_dir,
            (
                make_cat_command(job_dir / "graphs")
                if has_stored_graphs
                else make_graph_pipeline(job_dir)
            ).as_rspecifier(),
            config,
        )
        for job_dir in job_dirs
    ]
    jobs.run_jobs(
        "align",
        [
            pipeline.redirect_to(step.staging_directory / f"ali.{job}.gz")
            for job, pipeline in enumerate(pipelines, 1)
        ],
    )
    aligned = {name for name, _ in read_alignments(step.staging_directory)}
    reason = f"cannot be aligned to its transcript (see {step.log_directory})"
    skip_reasons = {name: reason for name in data.utterances_with_features if name not in aligned}
    check_skipped_utterances(skip_reasons, len(data.utterances_with_features), str(step.directory))


def convert_alignments(jobs: Jobs, ali_dir: Path, model_dir: Path) -> None:
    step, models = jobs.step, (ali_dir / "final.mdl", model_dir / "final.mdl")
    check_same_phones(ali_dir, model_dir)
    convert = make_command("convert-ali", *models, model_dir / "tree", "ark:-", "ark:-")
    sources = list_job_files(ali_dir, "ali.{}.gz")
    jobs.run_jobs(
        "convert",
        [
            (make_cat_command(path) | convert).redirect_to(step.staging_directory / path.name)
            for path in sources
        ],
    )
    step.copy_files(model_dir, "final.mdl", "tree", "phones.txt")
    step.copy_files(ali_dir, "num_jobs")


def _estimate_fmllr_transforms(
    jobs: Jobs, config: AlignConfig, lang: LangDir, gmm: GmmAcousticModel, job_dirs: list[Path]
) -> GmmAcousticModel:
    """Estimate trans.JOB from the alignments of final.alimdl, and return the adapted `gmm`."""
    step, unadapted_model = jobs.step, gmm.model.with_name("final.alimdl")
    aligner = GmmAcousticModel(
        commands.boost_silence(config, lang, unadapted_model, step.scratch_directory), gmm.features
    )
    pipelines = [
        (
            aligner.make_alignment_pipeline(
                job_dir, make_cat_command(job_dir / "graphs").as_rspecifier(), config
            )
            | make_command("ali-to-post", "ark:-", "ark:-")
            | commands.weight_silence(0, lang.silence, unadapted_model)
            | commands.estimate_fmllr(
                job_dir, gmm.model, gmm.features(job_dir).as_rspecifier(), unadapted_model
            )
        ).redirect_to(step.staging_directory / f"trans.{job}")
        for job, job_dir in enumerate(job_dirs, 1)
    ]
    jobs.run_jobs("fmllr", pipelines)
    return GmmAcousticModel(gmm.model, GmmFeatures(gmm.model.parent, step.staging_directory))
