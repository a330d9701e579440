"""Boosted MMI training of a GMM, by extended Baum-Welch."""

from pathlib import Path

from steps_py.core.skipped_utterances import check_skipped_utterances
from steps_py.data.datadir import DataDir
from steps_py.data.front_end import inherit_front_end
from steps_py.gmm import commands
from steps_py.gmm.config import GmmMmiConfig
from steps_py.gmm.features import PIPELINE_FILES, GmmFeatures, find_transform_directory
from steps_py.gmm.workspace import (
    Workspace,
    get_alignment_rspecifier,
    get_feature_rspecifier,
    sum_statistics,
)
from steps_py.kaldi.alignments import check_same_tree
from steps_py.kaldi.archive import read_archive
from steps_py.kaldi.execution.jobs import Jobs, list_job_files
from steps_py.kaldi.execution.pipeline import Pipeline, make_cat_command, make_command
from steps_py.kaldi.lattice import read_lattice
from steps_py.lang.langdir import LangDir


def train_gmm_mmi(
    jobs: Jobs, config: GmmMmiConfig, data: DataDir, lang: LangDir, ali_dir: Path, lattice_dir: Path
) -> None:
    step = jobs.step
    check_same_tree(ali_dir, lattice_dir)
    step.copy_files(ali_dir, "final.mdl", "final.alimdl", "tree", "phones.txt", *PIPELINE_FILES)
    workspace = Workspace(
        jobs, data, lang, data.split_by_speaker(jobs.config.count, step.scratch_directory)
    )

    def make_boosted_lattices(job_dir: Path) -> Pipeline:
        return (
            make_cat_command(*list_job_files(lattice_dir, "lat.{}.gz"))
            | make_command(
                "lattice-copy", "ark:-", "ark:-", include=job_dir / "utt2spk", ignore_missing=True
            )
            | make_command(
                "lattice-boost-ali",
                *(workspace.model_path, "ark:-", get_alignment_rspecifier(job_dir), "ark:-"),
                b=config.boost,
                silence_phones=lang.silence,
            )
        )

    def accumulate_statistics(job_dir: Path) -> Pipeline:
        numerator_posteriors = commands.make_alignment_posteriors(job_dir / "ali").as_rspecifier()
        return (
            make_command(
                "gmm-rescore-lattice",
                workspace.model_path,
                f"ark:{job_dir / 'lat'}",
                get_feature_rspecifier(job_dir),
                "ark:-",
            )
            | make_command("lattice-to-post", "ark:-", "ark:-", acoustic_scale=config.acwt)
            # Positive weights go to the numerator's statistics, negative to the denominator's.
            | make_command(
                "sum-post", "ark:-", numerator_posteriors, "ark:-", scale1=-1, merge=True
            )
            | make_command(
                "gmm-acc-stats2",
                *(
                    workspace.model_path,
                    get_feature_rspecifier(job_dir),
                    "ark,s,cs:-",
                    job_dir / "num",
                    job_dir / "den",
                ),
            )
        )

    if (completed_iterations := workspace.resume_from_checkpoint()) is None:
        workspace.import_alignments(ali_dir)
        features = GmmFeatures(ali_dir).with_transforms(find_transform_directory(ali_dir), data)
        workspace.write_job_files("feats", "features", features)
        workspace.write_job_files("lat", "boost", make_boosted_lattices)
        _check_lattice_coverage(workspace, lattice_dir)
    total_statistics = [step.scratch_directory / "num", step.scratch_directory / "den"]
    for _ in workspace.iterate_with_checkpoints(completed_iterations or 0, config.num_iters):
        jobs.run_jobs("acc", [accumulate_statistics(job_dir) for job_dir in workspace.job_dirs])
        jobs.run_locally(
            "update",
            *(
                sum_statistics(workspace.get_job_files(total.name)).redirect_to(total)
                for total in total_statistics
            ),
            make_command(
                "gmm-est-gaussians-ebw",
                workspace.model_path,
                *total_statistics,
                workspace.model_path,
                tau=config.tau,
            ),
            make_command(
                "gmm-est-weights-ebw",
                workspace.model_path,
                *total_statistics,
                workspace.model_path,
                weight_tau=config.weight_tau,
            ),
        )
    inherit_front_end(step, data.path)
    step.metadata["parameters"] = commands.count_parameters(workspace.model_path)


def _check_lattice_coverage(workspace: Workspace, lattice_dir: Path) -> None:
    """Count the utterances that have no lattice after selection and boosting."""
    covered = {
        utterance
        for path in workspace.get_job_files("lat")
        for utterance, _ in read_archive(make_cat_command(path), lattice_dir, read_lattice)
    }
    skipped = [
        utterance
        for utterance in workspace.data.utterances_with_features
        if utterance not in covered
    ]
    skip_reasons = dict.fromkeys(skipped, "has no lattice or no alignment")
    check_skipped_utterances(
        skip_reasons, len(workspace.data.utterances_with_features), str(lattice_dir)
    )
