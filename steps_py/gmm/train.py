"""The EM loop of all maximum-likelihood GMM systems."""

from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.text import write_lines
from steps_py.data.datadir import DataDir
from steps_py.data.features import count_frames, read_feature_dimension
from steps_py.data.front_end import inherit_front_end
from steps_py.gmm import commands
from steps_py.gmm.config import AlignConfig, GmmConfig
from steps_py.gmm.features import PIPELINE_FILES
from steps_py.gmm.initialise import initialise_flat_start, initialise_from_tree
from steps_py.gmm.transforms import TRANSFORMS
from steps_py.gmm.workspace import (
    Workspace,
    get_alignment_rspecifier,
    get_feature_rspecifier,
    sum_statistics,
)
from steps_py.kaldi.alignments import check_same_phones
from steps_py.kaldi.execution.jobs import Jobs
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.lang.langdir import LangDir

_FLAT_START_OCCUPANCY = 3
"""Equal alignments give rare phones fewer frames than gmm-est's default minimum occupancy."""


def train_gmm(
    jobs: Jobs,
    config: GmmConfig,
    align_config: AlignConfig,
    data: DataDir,
    lang: LangDir,
    ali_dir: Path | None,
) -> None:
    if (config.kind == "mono") != (ali_dir is None):
        raise SenoneError(
            f"--ali is needed for every kind of GMM but mono, which takes none; "
            f"got --kind {config.kind} and --ali {ali_dir}"
        )
    read_feature_dimension(data)
    job_dirs = data.split_by_speaker(
        jobs.config.count, jobs.step.scratch_directory, _select_utterances(data, config.shortest)
    )
    jobs.step.obsolete_patterns = ("trans.*", "final.alimdl", *PIPELINE_FILES)
    workspace = Workspace(jobs, data, lang, job_dirs)
    transforms = TRANSFORMS[config.kind](workspace, config)
    completed_iterations = workspace.resume_from_checkpoint()
    if completed_iterations is None and ali_dir is None:
        transforms.initialise_transform(None)
        initialise_flat_start(workspace)
        _reestimate_model(workspace, config, 0, _FLAT_START_OCCUPANCY)
    elif completed_iterations is None and ali_dir:
        check_same_phones(lang.path, ali_dir)
        workspace.import_alignments(ali_dir)
        transforms.initialise_transform(ali_dir)
        initialise_from_tree(workspace, config, ali_dir / "final.mdl")

    # Stored in the staging directory during training, so that checkpoints include it.
    initial_count_file = workspace.staging_directory / "first_gaussians"
    if completed_iterations is None:
        write_lines(initial_count_file, [commands.read_gmm_info(workspace.model_path)["gaussians"]])
    initial_count = int(initial_count_file.read_bytes())
    for iteration in workspace.iterate_with_checkpoints(
        completed_iterations or 0, config.iterations - 1
    ):
        if iteration in config.realign_at:
            _realign_utterances(workspace, align_config)
        if iteration in config.adapt_at:
            transforms.update_transform()
        growth_fraction = min((iteration - 1) / config.growing_iterations, 1)
        _reestimate_model(
            workspace,
            config,
            round(initial_count + growth_fraction * (config.gaussians - initial_count)),
        )
    transforms.finalise_model()
    initial_count_file.unlink()
    jobs.step.copy_files(lang.path, "phones.txt")
    inherit_front_end(jobs.step, data.path)
    jobs.step.metadata["parameters"] = commands.count_parameters(workspace.model_path)


def _select_utterances(data: DataDir, shortest: int | None) -> list[str]:
    """Return the `shortest` shortest utterances, which a flat start aligns best, or all if None."""
    if shortest is None:
        return data.utterances_with_features
    return sorted(
        data.utterances_with_features,
        key=count_frames(data, data.utterances_with_features).__getitem__,
    )[:shortest]


def _realign_utterances(workspace: Workspace, config: AlignConfig) -> None:
    model = commands.boost_silence(
        config, workspace.lang, workspace.model_path, workspace.scratch_dir
    )
    workspace.write_job_files(
        "ali",
        "align",
        lambda job_dir: commands.align_utterances(
            config, model, f"ark:{job_dir / 'graphs'}", get_feature_rspecifier(job_dir)
        ),
    )


def _reestimate_model(
    workspace: Workspace, config: GmmConfig, gaussian_count: int, min_occupancy: int | None = None
) -> None:
    statistics = workspace.write_job_files(
        "stats",
        "acc",
        lambda job_dir: make_command(
            "gmm-acc-stats-ali",
            workspace.model_path,
            get_feature_rspecifier(job_dir),
            get_alignment_rspecifier(job_dir),
            "-",
        ),
    )
    estimate = make_command(
        "gmm-est",
        *(workspace.model_path, "-", workspace.model_path),
        mix_up=gaussian_count,
        power=config.power,
        min_gaussian_occupancy=min_occupancy,
        write_occs=workspace.staging_directory / "final.occs",
    )
    workspace.jobs.run_locally("update", sum_statistics(statistics) | estimate)
