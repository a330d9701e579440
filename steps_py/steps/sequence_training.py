"""Steps that train a network by a sequence criterion: on lattices, or by the CRF (LF-MMI)."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from steps_py.data.datadir import DataDir
from steps_py.lang.langdir import LangDir
from steps_py.records.step import Step, StepSpec, StepStatus
from steps_py.steps.launch import run_training_step
from steps_py.steps.settings import (
    CrfTrainingSettings,
    JointSettings,
    MmiSettings,
    MpeSettings,
)

if TYPE_CHECKING:
    from steps_py.kernels.device import DeviceContext
    from steps_py.models.inputs import IvectorTable


def train_mmi(
    data: Path,
    lang: Path,
    source_dir: Path,
    ali_dir: Path,
    denlat_dir: Path,
    model_dir: Path,
    settings: MmiSettings = MmiSettings(),
) -> StepStatus:
    """Train a network further on lattices, by maximum mutual information."""
    paths = data, lang, source_dir, ali_dir, denlat_dir, model_dir
    return _train_on_lattices("train-mmi", paths, settings)


def train_mpe(
    data: Path,
    lang: Path,
    source_dir: Path,
    ali_dir: Path,
    denlat_dir: Path,
    model_dir: Path,
    settings: MpeSettings = MpeSettings(),
) -> StepStatus:
    """Train a network further on lattices, by sMBR or MPE."""
    paths = data, lang, source_dir, ali_dir, denlat_dir, model_dir
    return _train_on_lattices("train-mpe", paths, settings)


def train_joint(
    data: Path,
    lang: Path,
    source_dir: Path,
    ali_dir: Path,
    denlat_dir: Path,
    model_dir: Path,
    settings: JointSettings = JointSettings(),
) -> StepStatus:
    """Train the network, the transition probabilities and the LM scores together, by MMI.

    The lattices must come from `make-denlats --graph`, with a graph of LANG. To decode, build
    a graph from MODEL_DIR/lang and MODEL_DIR.
    """
    paths = data, lang, source_dir, ali_dir, denlat_dir, model_dir
    return _train_on_lattices("train-joint", paths, settings)


def _train_on_lattices(
    name: str, paths: tuple[Path, Path, Path, Path, Path, Path], settings: MmiSettings | MpeSettings
) -> StepStatus:
    ivectors, backbone = settings.ivectors, settings.backbone
    configs = settings.criterion, settings.loop, settings.optimiser, settings.augmentation
    joint = [settings.joint] if isinstance(settings, JointSettings) else []

    def run_training(step: Step, device: DeviceContext, ivector_table: IvectorTable) -> None:
        from steps_py.criteria.lattice.data import SequenceInputs
        from steps_py.criteria.lattice.joint import train_jointly
        from steps_py.criteria.lattice.train import SequenceSettings, train_sequence

        train = partial(train_jointly, step, joint[0]) if joint else partial(train_sequence, step)
        inputs = SequenceInputs(*paths[:-1], backbone.backbone, settings.code.trust_model_code)
        train(SequenceSettings(*configs), device, ivector_table, inputs)

    input_paths = [*paths[:-1], *ivectors.files, *backbone.files]
    spec = StepSpec(name, paths[-1], input_paths, [*configs, ivectors, *joint, backbone])
    return run_training_step(spec, run_training, paths[:-1], settings)


def train_crf(
    data: Path,
    lang: Path,
    ali_dir: Path,
    model_dir: Path,
    settings: CrfTrainingSettings = CrfTrainingSettings(),
) -> StepStatus:
    """Train a network, transitions and phone-LM scores as one CRF (LF-MMI).

    MODEL_DIR gets a tree of its own, so it needs its own mkgraph. The output layer is new, and is
    trained regardless of --learn.
    """
    configs = (
        settings.config,
        settings.inputs,
        settings.architecture,
        settings.augmentation,
        settings.batching,
        settings.optimiser,
    )
    input_paths = [data, lang / "phones.txt", lang / "phones", ali_dir]
    input_paths += [*settings.ivectors.files, *settings.architecture.files]

    def run_training(step: Step, device: DeviceContext, ivector_table: IvectorTable) -> None:
        from steps_py.criteria.crf import train as crf
        from steps_py.methods.rbm_stack import add_top_rbm

        crf_settings = crf.CrfSettings(*configs, settings.code.trust_model_code)
        directories = DataDir(data), LangDir(lang), ali_dir
        crf.train_crf(step, crf_settings, device, ivector_table, *directories, add_top_rbm)

    spec = StepSpec("train-crf", model_dir, input_paths, [*configs, settings.ivectors])
    return run_training_step(spec, run_training, [data, lang, ali_dir], settings)
