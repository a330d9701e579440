"""GMM and network acoustic models with a common interface for decoding and alignment."""

from dataclasses import asdict, dataclass
from pathlib import Path

from steps_py.core.config import format_flags
from steps_py.core.errors import SenoneError, require_files
from steps_py.data.datadir import DataDir
from steps_py.decode.config import AcousticModelSpec, SearchConfig
from steps_py.frontend.check import check_features
from steps_py.gmm import commands
from steps_py.gmm.config import AlignConfig
from steps_py.gmm.features import GmmFeatures
from steps_py.kaldi.alignments import check_same_tree
from steps_py.kaldi.execution.pipeline import (
    Pipeline,
    ProcessSubstitution,
    format_kaldi_flags,
    make_command,
    make_senone_command,
)
from steps_py.models.config import ModelCodeConfig
from steps_py.models.layout import check_code_is_trusted, is_network_dir, read_decoding_scales


def _make_decoder_command(name: str, threads: int, *arguments: object) -> Pipeline:
    if threads == 1:
        return make_command(name, *arguments, "ark:-", "ark:-")
    return make_command(f"{name}-parallel", *arguments, "ark:-", "ark:-", num_threads=threads)


def make_gmm_search_command(
    model: Path, graph: Path, flags: list[str], thread_count: int = 1
) -> Pipeline:
    """Return a filter from features to lattices."""
    return _make_decoder_command("gmm-latgen-faster", thread_count, *flags, model, graph)


def make_mapped_search_command(
    model: Path, graph: Path, flags: list[str], thread_count: int = 1
) -> Pipeline:
    """Return a filter from a network's log-likelihoods to lattices."""
    return _make_decoder_command("latgen-faster-mapped", thread_count, *flags, model, graph)


def append_lattice_scaling(pipeline: Pipeline, model_dir: Path) -> Pipeline:
    """Return `pipeline`, followed by the lattice scale of `model_dir` unless that is 1."""
    scale = read_decoding_scales(model_dir).lattice_scale
    rescale = make_command("lattice-scale", "ark:-", "ark:-", acoustic_scale=scale)
    return pipeline if scale == 1 else pipeline | rescale


@dataclass(frozen=True)
class GmmAcousticModel:
    model: Path
    features: GmmFeatures
    threads: int = 1

    def make_lattice_pipeline(
        self, job_dir: Path, graph: Path, search_flags: list[str]
    ) -> Pipeline:
        decode = make_gmm_search_command(self.model, graph, search_flags, self.threads)
        return self.features(job_dir) | decode

    def make_alignment_pipeline(
        self, job_dir: Path, graphs: ProcessSubstitution, config: AlignConfig
    ) -> Pipeline:
        return commands.align_utterances(
            config, self.model, graphs, self.features(job_dir).as_rspecifier()
        )


@dataclass(frozen=True)
class NetworkAcousticModel:
    spec: AcousticModelSpec

    def make_lattice_pipeline(
        self, job_dir: Path, graph: Path, search_flags: list[str]
    ) -> Pipeline:
        model, threads = self.spec.model, self.spec.threads
        decode = make_mapped_search_command(model, graph, search_flags, threads)
        return self._make_forward_command(job_dir) | decode

    def make_alignment_pipeline(
        self, job_dir: Path, graphs: ProcessSubstitution, config: AlignConfig
    ) -> Pipeline:
        model, options = self.spec.model, commands.make_aligner_flags(config)
        align = make_command("align-compiled-mapped", *options, model, graphs, "ark:-", "ark:-")
        return self._make_forward_command(job_dir) | align

    def _make_forward_command(self, job_dir: Path) -> Pipeline:
        code_flags = format_flags(ModelCodeConfig(self.spec.trust_model_code))
        flags = (*self.spec.forward_flags, *self.spec.compute_flags, *code_flags)
        return make_senone_command("forward", *flags, "--", self.spec.directory, job_dir, "ark:-")


def open_model(spec: AcousticModelSpec, data: DataDir) -> GmmAcousticModel | NetworkAcousticModel:
    require_files(spec.model.parent, "a model directory", spec.model.name)
    if spec.is_network or is_network_dir(spec.directory):
        if spec.transform_dir is not None:
            raise SenoneError(
                "--transform-dir is for GMMs; for a network, use the output of make-fmllr-feats"
            )
        if not spec.is_network:
            check_same_tree(spec.directory, spec.model.parent)
            check_code_is_trusted(spec.directory, spec.trust_model_code)
        check_features(_find_input_directory(spec), data.path)
        return NetworkAcousticModel(spec)
    if spec.forward_flags:
        raise SenoneError(
            f"{spec.forward_flags[0]} requires a network, but {spec.directory} is a GMM"
        )
    require_files(data.path, "a data directory with features", "feats.scp", "cmvn.scp")
    features = GmmFeatures(spec.directory).with_transforms(spec.transform_dir, data)
    return GmmAcousticModel(spec.model, features, spec.threads)


def _find_input_directory(spec: AcousticModelSpec) -> Path:
    """Return the directory of the network's feature transform, which describes its input."""
    for flag in spec.forward_flags:
        name, _, value = flag.partition("=")
        if name == "--feature-transform":
            return Path(value).parent
    return spec.directory


def make_search_flags(config: SearchConfig, **overrides: object) -> list[str]:
    options = asdict(config)
    del options["check_scales"]
    options["acoustic_scale"] = options.pop("acwt")
    return format_kaldi_flags(**options | overrides)
