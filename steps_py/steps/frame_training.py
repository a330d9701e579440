"""Steps that train a network on frames."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from steps_py.core.machine import RESOURCE_ROOT
from steps_py.data.datadir import DataDir
from steps_py.records.step import Step, StepSpec, StepStatus
from steps_py.steps.launch import run_training_step
from steps_py.steps.settings import (
    AttributeConfig,
    AttributeSettings,
    AutoencoderSettings,
    CrossEntropySettings,
    PretrainingSettings,
)

if TYPE_CHECKING:
    from steps_py.kernels.device import DeviceContext
    from steps_py.models.inputs import IvectorTable


def pretrain_dbn(
    data: Path, dbn_dir: Path, settings: PretrainingSettings = PretrainingSettings()
) -> StepStatus:
    """Pre-train a stack of hidden layers: RBMs by CD-1, or by another --method."""
    config = settings.config
    if config.method != "growing":
        config = dataclasses.replace(config, ali=None)  # An unused --ali must not be an input.
    configs = [config, settings.inputs, settings.batching, settings.ivectors]

    def run_training(step: Step, device: DeviceContext, ivector_table: IvectorTable) -> None:
        from steps_py.methods import dbn

        dbn.pretrain_dbn(
            step, config, settings.inputs, settings.batching, device, ivector_table, DataDir(data)
        )

    spec = StepSpec("pretrain-dbn", dbn_dir, [data, *settings.ivectors.files], configs)
    return run_training_step(spec, run_training, [data], settings)


def train_network(
    data_train: Path,
    data_cv: Path,
    lang: Path,
    ali_train: Path,
    ali_cv: Path,
    model_dir: Path,
    settings: CrossEntropySettings = CrossEntropySettings(),
) -> StepStatus:
    """Train a network on alignments, by cross-entropy."""
    if (seed := settings.script.randomizer_seed) is not None:
        batching = dataclasses.replace(settings.batching, seed=seed)
        settings = dataclasses.replace(settings, batching=batching)
    configs = settings.list_step_configs()
    input_paths = [data_train, data_cv, lang / "phones.txt", ali_train, ali_cv]
    input_paths += [*settings.ivectors.files, *settings.architecture.files]

    def run_training(step: Step, device: DeviceContext, ivector_table: IvectorTable) -> None:
        from steps_py.criteria.cross_entropy import TrainSettings, train_on_alignments
        from steps_py.kaldi.alignments import check_same_phones
        from steps_py.methods.pruning import start_sparse_training

        check_same_phones(lang, ali_train)
        training, validation = (DataDir(data_train), ali_train), (DataDir(data_cv), ali_cv)
        train_settings = TrainSettings(*configs, settings.code.trust_model_code)
        train_on_alignments(
            step, train_settings, device, ivector_table, training, validation, start_sparse_training
        )

    spec = StepSpec("train", model_dir, input_paths, [*configs, settings.ivectors])
    return run_training_step(
        spec, run_training, [data_train, data_cv, lang, ali_train, ali_cv], settings
    )


def train_attributes(
    data_train: Path,
    data_cv: Path,
    ali_train: Path,
    ali_cv: Path,
    model_dir: Path,
    settings: AttributeSettings = AttributeSettings(),
) -> StepStatus:
    """Train detectors of articulatory attributes, and measure them on DATA_CV.

    `forward` then writes their posteriors, in the order of MODEL_DIR/attributes.txt.
    """
    is_built_in = settings.config == AttributeConfig() and not settings.config.table.exists()
    table = RESOURCE_ROOT / settings.config.table if is_built_in else settings.config.table
    configs = settings.list_step_configs()
    input_paths = [table, data_train, data_cv, ali_train, ali_cv]
    input_paths += [*settings.ivectors.files, *settings.architecture.files]

    def run_training(step: Step, device: DeviceContext, ivector_table: IvectorTable) -> None:
        from steps_py.criteria.cross_entropy import TrainSettings
        from steps_py.methods.attributes import train_detectors

        sets = (DataDir(data_train), ali_train), (DataDir(data_cv), ali_cv)
        train_settings = TrainSettings(*configs, settings.code.trust_model_code)
        train_detectors(step, table, train_settings, device, ivector_table, *sets)

    spec = StepSpec("train-attributes", model_dir, input_paths, [*configs, settings.ivectors])
    return run_training_step(spec, run_training, [data_train, data_cv, ali_train, ali_cv], settings)


def train_aebn(
    data: Path,
    source_dir: Path,
    model_dir: Path,
    settings: AutoencoderSettings = AutoencoderSettings(),
) -> StepStatus:
    """Add to a network an autoencoder of its logits, whose bottleneck make-bn-feats reads."""
    inputs = [data, source_dir, *settings.ivectors.files]

    def run_training(step: Step, device: DeviceContext, ivector_table: IvectorTable) -> None:
        from steps_py.methods.bottleneck import train_bottleneck

        train_bottleneck(
            step,
            settings.config,
            settings.batching,
            device,
            ivector_table,
            DataDir(data),
            source_dir,
            settings.code.trust_model_code,
        )

    spec = StepSpec(
        "train-aebn", model_dir, inputs, [settings.config, settings.batching, settings.ivectors]
    )
    return run_training_step(spec, run_training, [data, source_dir], settings)
