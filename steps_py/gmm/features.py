"""The feature pipeline that a GMM directory describes: CMVN, deltas or LDA+MLLT, and fMLLR."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from steps_py.core.errors import SenoneError
from steps_py.data.datadir import DataDir
from steps_py.data.feature_store import derive_features
from steps_py.data.features import read_feature_dimension
from steps_py.data.front_end import extend_front_end
from steps_py.frontend.check import check_features, find_difference
from steps_py.frontend.model_stages import (
    compute_gmm_input_dimension,
    is_speaker_adapted,
    make_fmllr_stage,
    read_gmm_stages,
    read_splicing_stages,
)
from steps_py.frontend.stages import Chain, Fmllr, make_pipeline
from steps_py.kaldi.archive import read_archive
from steps_py.kaldi.execution.jobs import Jobs, list_job_files
from steps_py.kaldi.execution.pipeline import (
    Pipeline,
    ProcessSubstitution,
    make_cat_command,
    make_command,
)
from steps_py.kaldi.objects import read_floats
from steps_py.records.record import Record

PIPELINE_FILES = ("cmvn_opts", "delta_opts", "splice_opts", "final.mat")


@dataclass(frozen=True)
class GmmFeatures:
    model_dir: Path
    transform_dir: Path | None = None

    def with_transforms(self, transform_dir: Path | None, data: DataDir) -> Self:
        """Check that `data` and the transforms fit the GMM, and return the adapted pipeline.

        Kaldi would skip, with only a warning, speakers without a transform that fits.
        """
        self._check_input(data)
        if transform_dir is not None:
            self._check_transform_space(transform_dir)
            source = make_cat_command(*list_job_files(transform_dir, "trans.{}"))
            adapted_speakers = {
                speaker for speaker, _ in read_archive(source, transform_dir, read_floats)
            }
            if missing := sorted(
                data.group_by_speaker(data.utterances_with_features).keys() - adapted_speakers
            ):
                raise SenoneError(
                    f"{transform_dir} has no fMLLR transform for {len(missing)} speakers of "
                    f"{data.path}, such as {missing[0]}; it was estimated on another data directory"
                )
        return dataclasses.replace(self, transform_dir=transform_dir)

    def _check_input(self, data: DataDir) -> None:
        if not any((self.model_dir / name).exists() for name in ("final.mat", "final.mdl")):
            return  # Training has not written the model yet.
        expected_dimension = compute_gmm_input_dimension(self.model_dir)
        if (dimension := read_feature_dimension(data)) != expected_dimension:
            raise SenoneError(
                f"{data.path} has features of {dimension} dimensions, but {self.model_dir} takes "
                f"{expected_dimension}"
            )
        check_features(self.model_dir, data.path)

    def _check_transform_space(self, transform_dir: Path) -> None:
        estimator = find_transform_estimator(transform_dir)
        if estimator and (
            difference := find_difference(*map(read_gmm_stages, (self.model_dir, estimator)))
        ):
            raise SenoneError(
                f"the fMLLR transforms of {transform_dir} do not fit {self.model_dir}: {difference}"
            )

    @property
    def lacks_transforms(self) -> bool:
        return is_speaker_adapted(self.model_dir) and self.transform_dir is None

    def list_stages(self) -> Chain:
        stages = read_gmm_stages(self.model_dir)
        if self.transform_dir is None:
            return stages
        fmllr = make_fmllr_stage(self.model_dir)
        estimated = make_fmllr_stage(find_transform_estimator(self.transform_dir) or self.model_dir)
        return *stages, fmllr if estimated.sha256 == fmllr.sha256 else estimated

    def make_splice_pipeline(self, job_dir: Path) -> Pipeline:
        return make_pipeline(read_splicing_stages(self.model_dir), job_dir)

    def __call__(self, job_dir: Path) -> Pipeline:
        features = make_pipeline(read_gmm_stages(self.model_dir), job_dir)
        if self.transform_dir is None:
            return features
        transforms = ProcessSubstitution(
            "ark:", make_cat_command(*list_job_files(self.transform_dir, "trans.{}"))
        )
        return features | Fmllr.make_command(job_dir, transforms)


def make_projection_command(matrix: Path) -> Pipeline:
    return make_command("transform-feats", matrix, "ark:-", "ark:-")


def find_transform_estimator(transform_dir: Path) -> Path | None:
    """Return the directory of the SAT GMM that estimated `transform_dir`, if it is known."""
    if record := Record.load_step(transform_dir, "decode"):
        candidate = record.get_input_paths(transform_dir)[2]
    elif (transform_dir / "final.mdl").exists():
        candidate = transform_dir
    else:
        candidate = transform_dir.resolve().parent
    return candidate if is_speaker_adapted(candidate) else None


def find_transform_directory(directory: Path) -> Path | None:
    return directory if (directory / "trans.1").exists() else None


def dump_features(jobs: Jobs, data: DataDir, features: GmmFeatures, feat_dir: Path) -> None:
    """Write a copy of `data` with the output of `features`, whose archives go to `feat_dir`."""
    derive_features(jobs, data, features, feat_dir, "feats_fmllr")
    extend_front_end(jobs.step, data.path, features.list_stages())
