"""Resolves a model's front end, graphs and weights in a work directory or a Kaldi setup."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from steps_py.api.config import ModelSourceConfig
from steps_py.core.errors import SenoneError, require_files
from steps_py.data.config import FeatureConfig
from steps_py.decode.compatibility import check_compatibility
from steps_py.decode.config import AcousticModelSpec, FirstPassConfig, SearchConfig
from steps_py.decode.lattices import resolve_acoustic_scale
from steps_py.frontend.check import find_difference
from steps_py.frontend.discovery import describe_model_input, find_setup_root, read_audio_stage
from steps_py.frontend.model_stages import check_stage_files
from steps_py.frontend.stages import (
    UNKNOWN,
    AudioFeatures,
    Bottleneck,
    Chain,
    Fmllr,
    Paste,
    Storage,
    Transform,
    iterate_stages,
)
from steps_py.models.layout import read_decoding_scales
from steps_py.records.record import Record
from steps_py.scoring.layout import BEST_WER, ScoringWeights

_TUNING_DIRECTORY = "decode_dev"


@dataclass(frozen=True)
class SearchSpec:
    """The graph and the settings with which one acoustic model decodes."""

    graph_directory: Path
    search: SearchConfig
    first_pass: FirstPassConfig


@dataclass(frozen=True)
class ModelDescription:
    model_directory: Path
    front_end: Chain
    """From audio to stored features. The model's own stages, such as CMVN, follow it."""
    searches: dict[Path, SearchSpec]
    """By model directory: that of the model, and that of each Fmllr stage."""
    weights: ScoringWeights
    is_front_end_assumed: bool = False
    """Whether nothing records `front_end`, which then comes from a feature config."""

    @property
    def graph_directory(self) -> Path:
        return self.searches[self.model_directory].graph_directory

    def list_model_directories(self) -> list[Path]:
        """Return the directories of the bottleneck networks, and then that of the model."""
        stages = iterate_stages(self.front_end)
        directories = [stage.directory for stage in stages if isinstance(stage, Bottleneck)]
        return [*directories, self.model_directory]


def describe_model_directory(
    directory: Path, source: ModelSourceConfig, features: FeatureConfig
) -> ModelDescription:
    """Return the front end, graph, search settings and weights that `directory` used on dev."""
    require_files(directory, "a model directory or a bundle", "final.mdl")
    recorded_chain = describe_model_input(directory, source.gmm)
    chain = resolve_audio_stages(recorded_chain, features, directory)
    check_stage_files(chain)
    gmms = [stage.directory for stage in chain if isinstance(stage, Transform | Fmllr)]
    gmm = source.gmm or (gmms[-1] if gmms else None)
    graph_directory = source.graph or _find_graph(directory, gmm and gmm / "graph")
    searches = {directory: _read_search_spec(directory, graph_directory)}
    for stage in iterate_stages(chain):
        if isinstance(stage, Fmllr):
            first_graph = _find_graph(stage.directory, graph_directory)
            searches[stage.directory] = _read_search_spec(stage.directory, first_graph)
    weights = _read_tuned_weights(directory)
    return ModelDescription(directory, chain, searches, weights, recorded_chain == UNKNOWN)


def resolve_audio_stages(chain: Chain, features: FeatureConfig, model_directory: Path) -> Chain:
    """Return `chain` with the options of its audio stages, from `features` if that is given."""
    recorded, *stages = chain
    if features != FeatureConfig():
        audio = read_audio_stage(features.kind, features.feature_config)
        if difference := find_difference((recorded,), (audio,)):
            raise SenoneError(f"--feature-config does not match {model_directory}: {difference}")
    elif isinstance(recorded, AudioFeatures) and recorded.options is not None:
        audio = recorded
    else:
        kind = recorded.kind if isinstance(recorded, AudioFeatures) else "mfcc"
        audio = read_audio_stage(kind, _find_feature_config(kind, model_directory))
    if stages[:1] != [Storage()]:
        stages.insert(0, Storage())
    return audio, *(
        Paste(resolve_audio_stages(stage.first, features, model_directory))
        if isinstance(stage, Paste)
        else stage
        for stage in stages
    )


def check_search_spec(model_directory: Path, spec: SearchSpec) -> None:
    """Raise SenoneError if the graph or the acoustic scale of `spec` does not match the model."""
    check_compatibility(AcousticModelSpec(model_directory), spec.search, spec.graph_directory)


def _find_feature_config(kind: str, model_directory: Path) -> Path:
    for root in filter(None, (Path(), find_setup_root(model_directory))):
        if (path := root / "conf" / f"{kind}.conf").exists():
            return path
    raise SenoneError(f"{model_directory} does not record its features; give --feature-config")


def _find_graph(model_directory: Path, fallback: Path | None) -> Path:
    decode_directory = model_directory / _TUNING_DIRECTORY
    record = Record.load_step(decode_directory, "decode")
    decode_inputs = record.get_input_paths(decode_directory) if record else []
    for candidate in [*decode_inputs, model_directory / "graph", fallback]:
        if candidate and (candidate / "HCLG.fst").exists():
            return candidate
    raise SenoneError(f"{model_directory} has no decoding graph; give --graph")


def _read_search_spec(model_directory: Path, graph_directory: Path) -> SearchSpec:
    record = Record.load_step(model_directory / _TUNING_DIRECTORY, "decode")
    settings = record.settings if record else {}

    def select_settings[Config: (SearchConfig, FirstPassConfig)](default: Config) -> Config:
        return dataclasses.replace(
            default, **{k: settings[k] for k in vars(default) if k in settings}
        )

    search = resolve_acoustic_scale(select_settings(SearchConfig()), model_directory)
    spec = SearchSpec(graph_directory, search, select_settings(FirstPassConfig()))
    check_search_spec(model_directory, spec)
    return spec


def _read_tuned_weights(model_directory: Path) -> ScoringWeights:
    if (model_directory / _TUNING_DIRECTORY / BEST_WER).exists():
        return ScoringWeights.read_best_wer(model_directory / _TUNING_DIRECTORY)
    scales = read_decoding_scales(model_directory)
    return ScoringWeights(round(scales.lattice_scale / scales.acoustic_scale), 0.0)
