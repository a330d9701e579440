"""Each step's settings, as a group of config classes.

The classes named Script hold options of nnet1's scripts that need no setting of their own here.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steps_py.api.config import ModelSourceConfig
from steps_py.core.config import (
    define_nested_options,
    define_option,
    format_flags,
)
from steps_py.criteria.crf.config import (
    CrfBatchConfig,
    CrfConfig,
    CrfNetworkConfig,
    CrfOptimiserConfig,
)
from steps_py.criteria.lattice.config import (
    JointConfig,
    MmiConfig,
    MpeConfig,
    SequenceConfig,
    SequenceOptimiserConfig,
)
from steps_py.data.config import AdditiveNoiseConfig, FeatureConfig
from steps_py.decode.config import (
    AcousticModelSpec,
    DecodeConfig,
    DenominatorConfig,
    FirstPassConfig,
    SearchConfig,
)
from steps_py.gmm.config import AlignConfig, GmmConfig, TransformConfig
from steps_py.kaldi.execution.jobs import JobConfig
from steps_py.kernels.config import ComputeConfig
from steps_py.methods.config import BottleneckConfig, DbnConfig, RbmBatchConfig
from steps_py.models.config import (
    BackboneConfig,
    ExtractionConfig,
    ForwardConfig,
    InputConfig,
    IvectorConfig,
    ModelCodeConfig,
    ModelFiles,
    NetworkConfig,
)
from steps_py.scoring.config import ScoreConfig
from steps_py.train.config import AugmentationConfig, BatchConfig, OptimiserConfig, ScheduleConfig


@dataclass(frozen=True)
class TrainingScript:
    copy_feats: bool = define_option(
        True, "no effect: features are always copied, beside the output"
    )
    skip_cuda_check: bool = define_option(False, "no effect: no GPU is required")
    feat_type: Literal["plain"] = define_option("plain", "the input transform")


@dataclass(frozen=True)
class TrainScript(TrainingScript):
    network_type: Literal["dnn"] = define_option("dnn", "the kind of network")
    randomizer_seed: int | None = define_option(None, "another name for --seed")
    scheduler_opts: str = define_nested_options("such as '--max-iters 10'")
    train_tool_opts: str = define_nested_options("such as '--minibatch-size=128'")


@dataclass(frozen=True)
class SequenceScript:
    skip_cuda_check: bool = define_option(False, "no effect: no GPU is required")


@dataclass(frozen=True)
class ForwardingScript:
    nnet_forward_opts: str = define_nested_options("such as '--prior-scale=0.8'")
    no_softmax: bool = define_option(True, "no effect: a constant for each frame changes no search")
    apply_log: bool = define_option(False, "no effect, likewise")


@dataclass(frozen=True)
class FeatureScript:
    htk_save: Literal["false"] = define_option("false", "HTK's format is not supported")


@dataclass(frozen=True)
class LaunchConfig:
    """The launcher and the rank count. Changing them does not rerun a finished step."""

    cmd: str | None = define_option(None, "a launcher to train under, such as 'slurm --gpus 1'")
    ranks: int = define_option(
        1, "processes that share each batch, such as one for each GPU", least=1
    )


@dataclass(frozen=True)
class TrainingSettings:
    """The settings of every step that trains a network."""

    ivectors: IvectorConfig = IvectorConfig()
    compute: ComputeConfig = ComputeConfig()
    launch: LaunchConfig = LaunchConfig()


@dataclass(frozen=True)
class FeatureSettings:
    config: FeatureConfig = FeatureConfig()
    noise: AdditiveNoiseConfig = AdditiveNoiseConfig()
    jobs: JobConfig = JobConfig()


@dataclass(frozen=True)
class GmmInitConfig:
    ali: Path | None = define_option(None, "alignments by the previous system (mono needs none)")
    size_of: Path | None = define_option(
        None, "a GMM directory whose numbers of states and Gaussians to take"
    )


@dataclass(frozen=True)
class GmmSettings:
    start: GmmInitConfig = GmmInitConfig()
    config: GmmConfig = GmmConfig()
    alignment: AlignConfig = AlignConfig()
    jobs: JobConfig = JobConfig()


_StepConfigs = tuple[
    InputConfig, NetworkConfig, AugmentationConfig, BatchConfig, OptimiserConfig, ScheduleConfig
]


@dataclass(frozen=True)
class PretrainingSettings(TrainingSettings):
    config: DbnConfig = DbnConfig()
    inputs: InputConfig = InputConfig()
    batching: RbmBatchConfig = RbmBatchConfig()
    script: TrainingScript = TrainingScript()


@dataclass(frozen=True)
class FrameTrainingSettings(TrainingSettings):
    architecture: NetworkConfig = NetworkConfig()
    inputs: InputConfig = InputConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    batching: BatchConfig = BatchConfig()
    optimiser: OptimiserConfig = OptimiserConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    code: ModelCodeConfig = ModelCodeConfig()

    def list_step_configs(self) -> _StepConfigs:
        """Return the configs that affect the result, in the order of TrainSettings' fields."""
        network_configs = self.inputs, self.architecture, self.augmentation
        return *network_configs, self.batching, self.optimiser, self.schedule


@dataclass(frozen=True)
class CrossEntropySettings(FrameTrainingSettings):
    script: TrainScript = TrainScript()


@dataclass(frozen=True)
class AttributeConfig:
    table: Path = define_option(Path("conf/attributes.txt"), "`phone attribute...` lines")


@dataclass(frozen=True)
class AttributeSettings(FrameTrainingSettings):
    config: AttributeConfig = AttributeConfig()


@dataclass(frozen=True)
class AutoencoderSettings(TrainingSettings):
    config: BottleneckConfig = BottleneckConfig()
    batching: BatchConfig = BatchConfig()
    code: ModelCodeConfig = ModelCodeConfig()


@dataclass(frozen=True)
class LatticeSettings(TrainingSettings):
    loop: SequenceConfig = SequenceConfig()
    optimiser: SequenceOptimiserConfig = SequenceOptimiserConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    backbone: BackboneConfig = BackboneConfig()
    code: ModelCodeConfig = ModelCodeConfig()
    script: SequenceScript = SequenceScript()


@dataclass(frozen=True)
class MmiSettings(LatticeSettings):
    criterion: MmiConfig = MmiConfig()


@dataclass(frozen=True)
class MpeSettings(LatticeSettings):
    criterion: MpeConfig = MpeConfig()


@dataclass(frozen=True)
class JointSettings(MmiSettings):
    joint: JointConfig = JointConfig()


@dataclass(frozen=True)
class CrfTrainingSettings(TrainingSettings):
    config: CrfConfig = CrfConfig()
    architecture: CrfNetworkConfig = CrfNetworkConfig()
    inputs: InputConfig = InputConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    batching: CrfBatchConfig = CrfBatchConfig()
    optimiser: CrfOptimiserConfig = CrfOptimiserConfig()
    code: ModelCodeConfig = ModelCodeConfig()


@dataclass(frozen=True)
class BottleneckFeatureSettings:
    config: ExtractionConfig = ExtractionConfig()
    ivectors: IvectorConfig = IvectorConfig()
    code: ModelCodeConfig = ModelCodeConfig()
    compute: ComputeConfig = ComputeConfig()
    jobs: JobConfig = JobConfig()
    script: FeatureScript = FeatureScript()


@dataclass(frozen=True)
class ForwardSettings:
    config: ForwardConfig = ForwardConfig()
    files: ModelFiles = ModelFiles()
    ivectors: IvectorConfig = IvectorConfig()
    code: ModelCodeConfig = ModelCodeConfig()
    compute: ComputeConfig = ComputeConfig()


@dataclass(frozen=True)
class NetworkOptions(ModelFiles, IvectorConfig):
    prior_scale: float | None = define_option(
        None, "factor on the log priors (default: the model's)"
    )


@dataclass(frozen=True)
class TranscriptConfig:
    text: Path | None = define_option(None, "transcripts to use in place of DATA/text")
    align_to_lats: Literal["false"] = define_option(
        "false", "lattices of alignments are not supported"
    )


@dataclass(frozen=True)
class DenominatorGraphConfig:
    graph: Path | None = define_option(
        None, "a graph directory (default: a unigram of the transcripts)"
    )


@dataclass(frozen=True)
class SubSplitJobConfig(JobConfig):
    sub_split: int = define_option(1, "multiplies the number of jobs", least=1)


@dataclass(frozen=True)
class AcousticModelSettings:
    network: NetworkOptions = NetworkOptions()
    code: ModelCodeConfig = ModelCodeConfig()
    compute: ComputeConfig = ComputeConfig()
    script: ForwardingScript = ForwardingScript()

    def make_model_spec(self, model_dir: Path, transform_dir: Path | None) -> AcousticModelSpec:
        return AcousticModelSpec(
            model_dir,
            transform_dir,
            forward_flags=tuple(format_flags(self.network)),
            compute_flags=tuple(format_flags(self.compute)),
            is_network=bool(self.network.nnet),
            trust_model_code=self.code.trust_model_code,
        )


@dataclass(frozen=True)
class AlignSettings(AcousticModelSettings):
    config: AlignConfig = AlignConfig()
    transcripts: TranscriptConfig = TranscriptConfig()
    jobs: JobConfig = JobConfig()


@dataclass(frozen=True)
class DenominatorSettings(AcousticModelSettings):
    search: DenominatorConfig = DenominatorConfig()
    grammar: DenominatorGraphConfig = DenominatorGraphConfig()
    fmllr: TransformConfig = TransformConfig()
    jobs: SubSplitJobConfig = SubSplitJobConfig()


@dataclass(frozen=True)
class DecodeSettings(AcousticModelSettings):
    config: DecodeConfig = DecodeConfig()
    search: SearchConfig = SearchConfig()
    first_pass: FirstPassConfig = FirstPassConfig()
    fmllr: TransformConfig = TransformConfig()
    scoring: ScoreConfig = ScoreConfig()
    jobs: JobConfig = JobConfig()


@dataclass(frozen=True)
class ExportConfig:
    format: Literal["bundle", "nnet1", "nnet3", "onnx"] = define_option(
        "nnet1", "the output format"
    )


@dataclass(frozen=True)
class BundleConfig(ModelSourceConfig):
    lang: Path | None = define_option(
        None, "the lang directory to include in a bundle (default: that of the graph)"
    )


@dataclass(frozen=True)
class ExportSettings:
    config: ExportConfig = ExportConfig()
    bundle: BundleConfig = BundleConfig()
    features: FeatureConfig = FeatureConfig()


@dataclass(frozen=True)
class TranscribeConfig(ModelSourceConfig):
    speakers: Literal["one", "each"] = define_option("one", "whether the files share a speaker")


@dataclass(frozen=True)
class TranscribeSettings:
    config: TranscribeConfig = TranscribeConfig()
    features: FeatureConfig = FeatureConfig()
    compute: ComputeConfig = ComputeConfig()
    model_code: ModelCodeConfig = ModelCodeConfig()
