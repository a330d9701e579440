"""Steps for the GMM baselines."""

import dataclasses
from pathlib import Path

from steps_py.core.errors import SenoneError, require_files
from steps_py.data.datadir import DataDir
from steps_py.gmm.config import GmmMmiConfig, TransformConfig
from steps_py.kaldi.execution.jobs import JobConfig, Jobs
from steps_py.lang.langdir import LangDir
from steps_py.records.step import Step, StepSpec, StepStatus, run_step
from steps_py.steps.settings import GmmSettings


def train_gmm(
    data: Path, lang: Path, model_dir: Path, settings: GmmSettings = GmmSettings()
) -> StepStatus:
    """Train a GMM-HMM: monophones, or triphones with deltas, LDA+MLLT or SAT."""

    def write_outputs(step: Step) -> None:
        from steps_py.gmm import train
        from steps_py.gmm.commands import read_gmm_info

        gmm_config = settings.config
        if settings.start.size_of:
            size = read_gmm_info(settings.start.size_of / "final.mdl")
            gmm_config = dataclasses.replace(
                settings.config, leaves=size["pdfs"], gaussians=size["gaussians"]
            )
        source = DataDir(data, "feats.scp", "cmvn.scp", "text")
        train.train_gmm(
            Jobs(step, settings.jobs),
            gmm_config,
            settings.alignment,
            source,
            LangDir(lang),
            settings.start.ali,
        )

    spec = StepSpec(
        "train-gmm", model_dir, [data, lang], [settings.start, settings.config, settings.alignment]
    )
    return run_step(spec, write_outputs)


def train_gmm_mmi(
    data: Path,
    lang: Path,
    ali_dir: Path,
    denlat_dir: Path,
    model_dir: Path,
    *,
    config: GmmMmiConfig = GmmMmiConfig(),
    jobs: JobConfig = JobConfig(),
) -> StepStatus:
    """Train the GMM of an alignment directory further, by boosted MMI."""

    def write_outputs(step: Step) -> None:
        from steps_py.gmm import mmi

        source = DataDir(data, "feats.scp", "cmvn.scp")
        mmi.train_gmm_mmi(Jobs(step, jobs), config, source, LangDir(lang), ali_dir, denlat_dir)

    spec = StepSpec("train-gmm-mmi", model_dir, [data, lang, ali_dir, denlat_dir], [config])
    return run_step(spec, write_outputs)


def make_fmllr_features(
    new_data: Path,
    data: Path,
    gmm_dir: Path,
    log_dir: Path,
    feat_dir: Path,
    *,
    config: TransformConfig = TransformConfig(),
    jobs: JobConfig = JobConfig(),
) -> StepStatus:
    """Store a GMM's input features, fMLLR included, as a new data directory."""

    def write_outputs(step: Step) -> None:
        from steps_py.gmm.features import GmmFeatures, dump_features

        require_files(gmm_dir, "a GMM directory", "final.mdl")
        if GmmFeatures(gmm_dir, config.transform_dir).lacks_transforms:
            raise SenoneError(
                f"{gmm_dir} is speaker-adapted; give --transform-dir, the directory in which "
                f"it aligned or decoded {data}"
            )
        step.log_directory = log_dir
        source = DataDir(data, "feats.scp", "cmvn.scp")
        features = GmmFeatures(gmm_dir).with_transforms(config.transform_dir, source)
        dump_features(Jobs(step, jobs), source, features, feat_dir)

    spec = StepSpec("make-fmllr-feats", new_data, [data, gmm_dir], [config])
    return run_step(spec, write_outputs)
