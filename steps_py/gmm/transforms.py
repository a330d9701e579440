"""The feature transforms that GMM training estimates: LDA, MLLT and fMLLR."""

import shutil
from pathlib import Path

from steps_py.core.text import write_lines
from steps_py.frontend.check import check_features
from steps_py.frontend.stages import Fmllr
from steps_py.gmm import commands
from steps_py.gmm.config import GmmConfig
from steps_py.gmm.features import (
    PIPELINE_FILES,
    GmmFeatures,
    find_transform_directory,
    make_projection_command,
)
from steps_py.gmm.workspace import Workspace, get_feature_rspecifier, sum_statistics
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import Pipeline, make_cat_command, make_command

_RANDOM_PRUNING = 4.0
"""--rand-prune of LDA and MLLT accumulation, which keeps about one frame in this many."""


class DeltaTransform:
    """Delta features. Defines the hooks of the EM loop, and estimates no transform."""

    def __init__(self, workspace: Workspace, config: GmmConfig) -> None:
        self.workspace, self.config = workspace, config
        self.features = GmmFeatures(workspace.staging_directory)
        write_lines(workspace.staging_directory / "cmvn_opts", [""])

    def initialise_transform(self, ali_dir: Path | None) -> None:
        self.workspace.write_job_files("feats", "features", self.features)

    def update_transform(self) -> None:
        pass

    def finalise_model(self) -> None:
        pass

    def _make_speech_posteriors(self, job_dir: Path, model: Path) -> Pipeline:
        silence_filter = commands.weight_silence(0, self.workspace.lang.silence, model)
        return commands.make_alignment_posteriors(job_dir / "ali") | silence_filter


class LdaMlltTransform(DeltaTransform):
    def initialise_transform(self, ali_dir: Path | None) -> None:
        assert ali_dir is not None
        workspace, model, context_width = self.workspace, ali_dir / "final.mdl", self.config.splice
        write_lines(
            workspace.staging_directory / "splice_opts",
            [f"--left-context={context_width} --right-context={context_width}"],
        )

        def accumulate_statistics(job_dir: Path) -> Pipeline:
            spliced = self.features.make_splice_pipeline(job_dir).as_rspecifier()
            return self._make_speech_posteriors(job_dir, model) | make_command(
                "acc-lda", model, spliced, "ark,s,cs:-", "-", rand_prune=_RANDOM_PRUNING
            )

        statistics = workspace.write_job_files("lda_stats", "acc_lda", accumulate_statistics)
        estimate = make_command(
            "est-lda",
            workspace.staging_directory / "final.mat",
            *statistics,
            dim=self.config.lda_dim,
        )
        workspace.jobs.run_locally("lda", estimate)
        super().initialise_transform(ali_dir)

    def update_transform(self) -> None:
        workspace, rotation, projection = (
            self.workspace,
            self.workspace.scratch_dir / "mllt",
            self.workspace.staging_directory / "final.mat",
        )

        def accumulate_statistics(job_dir: Path) -> Pipeline:
            return self._make_speech_posteriors(job_dir, workspace.model_path) | make_command(
                "gmm-acc-mllt",
                *(workspace.model_path, get_feature_rspecifier(job_dir), "ark,s,cs:-", "-"),
                rand_prune=_RANDOM_PRUNING,
            )

        workspace.jobs.run_locally(
            "mllt",
            make_command(
                "est-mllt",
                rotation,
                *workspace.write_job_files("mllt_stats", "acc_mllt", accumulate_statistics),
            ),
            make_command(
                "gmm-transform-means", rotation, workspace.model_path, workspace.model_path
            ),
            make_command("compose-transforms", rotation, projection, projection),
        )
        workspace.write_job_files(
            "feats",
            "features",
            lambda job_dir: make_cat_command(job_dir / "feats") | make_projection_command(rotation),
        )


class FmllrTransform(DeltaTransform):
    def initialise_transform(self, ali_dir: Path | None) -> None:
        assert ali_dir is not None
        workspace, model = self.workspace, ali_dir / "final.mdl"
        check_features(ali_dir, workspace.data.path)
        workspace.jobs.step.copy_files(ali_dir, *PIPELINE_FILES)
        workspace.write_job_files("unadapted", "features", self.features)
        if find_transform_directory(ali_dir):
            self.features.with_transforms(ali_dir, workspace.data)
            workspace.write_job_files(
                "trans", "fmllr", lambda _: make_cat_command(*list_job_files(ali_dir, "trans.{}"))
            )
        else:
            workspace.write_job_files(
                "trans", "fmllr", lambda job_dir: self._estimate_fmllr(job_dir, model, "unadapted")
            )
        self._apply_fmllr()

    def update_transform(self) -> None:
        def reestimate_fmllr(job_dir: Path) -> Pipeline:
            increment = self._estimate_fmllr(job_dir, self.workspace.model_path, "feats")
            return increment | commands.compose_with_transforms(job_dir / "trans")

        self.workspace.write_job_files("trans", "fmllr", reestimate_fmllr)
        self._apply_fmllr()

    def finalise_model(self) -> None:
        """Write trans.JOB, and final.alimdl: the same Gaussians, re-estimated on unadapted
        features.
        """
        workspace = self.workspace

        def accumulate_statistics(job_dir: Path) -> Pipeline:
            return commands.make_alignment_posteriors(job_dir / "ali") | make_command(
                "gmm-acc-stats-twofeats",
                *(
                    workspace.model_path,
                    get_feature_rspecifier(job_dir),
                    f"ark,s,cs:{job_dir / 'unadapted'}",
                ),
                *("ark,s,cs:-", "-"),
            )

        estimate = make_command(
            "gmm-est",
            workspace.model_path,
            "-",
            workspace.staging_directory / "final.alimdl",
            remove_low_count_gaussians=False,
        )
        workspace.jobs.run_locally(
            "alimdl",
            sum_statistics(workspace.write_job_files("stats", "acc_alimdl", accumulate_statistics))
            | estimate,
        )
        for job, transforms in enumerate(workspace.get_job_files("trans"), 1):
            shutil.copyfile(transforms, workspace.staging_directory / f"trans.{job}")
        write_lines(workspace.staging_directory / "num_jobs", [len(workspace.job_dirs)])

    def _estimate_fmllr(self, job_dir: Path, model: Path, features: str) -> Pipeline:
        estimate = commands.estimate_fmllr(job_dir, model, f"ark,s,cs:{job_dir / features}", None)
        return self._make_speech_posteriors(job_dir, model) | estimate

    def _apply_fmllr(self) -> None:
        self.workspace.write_job_files(
            "feats",
            "features",
            lambda job_dir: (
                make_cat_command(job_dir / "unadapted")
                | Fmllr.make_command(job_dir, f"ark:{job_dir / 'trans'}")
            ),
        )


TRANSFORMS = {
    "mono": DeltaTransform,
    "deltas": DeltaTransform,
    "lda_mllt": LdaMlltTransform,
    "sat": FmllrTransform,
}
