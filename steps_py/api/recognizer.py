"""Loads a model, and transcribes audio with it."""

import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

from numpy.typing import ArrayLike

from steps_py.api.audio_input import AudioSource, encode_samples, write_wav_archives
from steps_py.api.bundle import describe_model
from steps_py.api.config import ModelSourceConfig
from steps_py.api.decoders import Decoder, GmmDecoder, NetworkDecoder, SatGmmDecoder
from steps_py.api.description import ModelDescription
from steps_py.api.errors import ModelError, RecognitionError, convert_errors
from steps_py.api.results import Transcription
from steps_py.api.words import WordExtractor
from steps_py.core.config import Setting, build_config
from steps_py.core.errors import SenoneError
from steps_py.data.config import FeatureConfig
from steps_py.frontend.check import check_features
from steps_py.frontend.model_stages import is_speaker_adapted, read_gmm_stages
from steps_py.frontend.runner import StageRunner, check_runnable, run_chain
from steps_py.frontend.stages import AudioFeatures, Bottleneck, Chain, Fmllr, Stage, iterate_stages
from steps_py.kernels.config import ComputeConfig, Precision
from steps_py.models.layout import is_network_dir
from steps_py.scoring.ctm import read_subsampling

StrPath = str | os.PathLike[str]


def load_model(
    directory: StrPath,
    trust_model_code: bool = False,
    *,
    device: Literal["cpu", "cuda"] = "cpu",
    precision: Precision = "auto",
    graph: StrPath | None = None,
    gmm: StrPath | None = None,
    feature_kind: Literal["mfcc", "fbank"] = "mfcc",
    feature_config: StrPath | None = None,
) -> Recognizer:
    """Load the bundle or model directory `directory`, or raise ModelError.

    `trust_model_code` allows running the backbone.py of a model that has one. `graph` replaces
    the model's graph directory. `gmm`, `feature_kind` and `feature_config` describe the features
    of a Kaldi model that does not record them.
    """
    with convert_errors(ModelError):
        options = {"device": device, "precision": precision, "kind": feature_kind}
        settings = {name: Setting(str(value), name) for name, value in options.items()}
        compute = build_config(ComputeConfig, settings)
        source = ModelSourceConfig(Path(graph) if graph else None, Path(gmm) if gmm else None)
        features = FeatureConfig(
            build_config(FeatureConfig, settings).kind,
            Path(feature_config) if feature_config else None,
        )
        description = describe_model(Path(directory), source, features)
        return Recognizer(description, compute, trust_model_code)


class Recognizer:
    """A loaded model, as returned by `load_model`. Its methods are thread-safe."""

    def __init__(
        self, description: ModelDescription, compute: ComputeConfig, trust_model_code: bool
    ) -> None:
        self._description, self._compute = description, compute
        self._trust_model_code = trust_model_code
        self._decoder, model_stages = self._load_acoustic_model()
        self._chain = (*description.front_end, *model_stages)
        check_runnable(self._chain)
        stages = list(iterate_stages(self._chain))
        self._audio_stages = [stage for stage in stages if isinstance(stage, AudioFeatures)]
        self._first_passes = {
            stage: SatGmmDecoder(stage.directory, description.searches[stage.directory])
            for stage in stages
            if isinstance(stage, Fmllr)
        }
        self._stage_runners: dict[Stage, StageRunner] = {
            **{stage: decoder.adapt_features for stage, decoder in self._first_passes.items()},
            **{s: self._load_bottleneck(s) for s in stages if isinstance(s, Bottleneck)},
        }
        directory = description.model_directory
        subsampling = math.prod(map(read_subsampling, description.list_model_directories()))
        self._word_extractor = WordExtractor(
            description.graph_directory,
            directory / "final.mdl",
            description.weights,
            self._audio_stages[0].frame_shift * subsampling,
        )
        self._decoder.start_processes()

    @property
    def sample_rate(self) -> int:
        """The model's sample rate in Hz. Audio at any other rate is resampled."""
        return self._audio_stages[0].sample_rate

    def transcribe_file(self, path: StrPath) -> Transcription:
        """Transcribe the audio file `path`, or raise AudioError or RecognitionError."""
        return self._transcribe_source(Path(path))

    def transcribe_samples(self, samples: ArrayLike, sample_rate: int) -> Transcription:
        """Transcribe `samples`, or raise AudioError or RecognitionError.

        `samples` has shape (sample_count,) or (sample_count, channel_count). It holds floats
        with a full scale of 1, or int16 or int32 PCM. `sample_rate` is in Hz.
        """
        return self._transcribe_source(encode_samples(samples, sample_rate))

    def transcribe_files(self, paths: Iterable[StrPath]) -> list[Transcription | SenoneError]:
        """Transcribe audio files of one speaker, with CMVN and fMLLR estimated from all of them.

        Return one result for each of `paths`: a file that fails has its error in its position.
        """
        if isinstance(paths, str):
            raise TypeError(f"paths must be an iterable of paths, got the string {paths!r}")
        return self._transcribe_speaker(list(map(Path, paths)))

    def close(self) -> None:
        """Stop the idle decoder processes, which hold the graphs. A later call restarts them."""
        for decoder in (self._decoder, *self._first_passes.values()):
            decoder.stop_processes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load_acoustic_model(self) -> tuple[Decoder, Chain]:
        """Return the decoder, and the stages between the stored features and its input."""
        directory = self._description.model_directory
        spec = self._description.searches[directory]
        if not is_network_dir(directory):
            decoder_type = SatGmmDecoder if is_speaker_adapted(directory) else GmmDecoder
            return decoder_type(directory, spec), read_gmm_stages(directory)
        from steps_py.api.networks import AcousticNetwork

        network = AcousticNetwork(directory, self._compute, self._trust_model_code)
        decoder = NetworkDecoder(directory, spec, network.compute_scores, network.pdf_count)
        return decoder, network.stages

    def _load_bottleneck(self, stage: Bottleneck) -> StageRunner:
        from steps_py.api.networks import BottleneckNetwork

        return BottleneckNetwork(stage, self._compute, self._trust_model_code).extract_features

    def _transcribe_source(self, source: AudioSource) -> Transcription:
        (result,) = self._transcribe_speaker([source])
        if isinstance(result, SenoneError):
            raise result
        return result

    def _transcribe_speaker(
        self, sources: Sequence[AudioSource]
    ) -> list[Transcription | SenoneError]:
        # Utterance ids are indices, so that no file name reaches Kaldi.
        utterances = {f"{index:09}": source for index, source in enumerate(sources)}
        results: dict[str, Transcription | SenoneError] = {}
        with convert_errors(RecognitionError), tempfile.TemporaryDirectory() as name:
            archives, errors = write_wav_archives(utterances, self._audio_stages, Path(name))
            if len(errors) < len(utterances):
                results = self._decode_archives(archives, Path(name))
        results.update(errors)
        # An utterance that is shorter than one frame has no features, and so no words.
        return [results.get(utterance, Transcription()) for utterance in utterances]

    def _decode_archives(
        self, wav_archives: dict[AudioFeatures, Path], directory: Path
    ) -> dict[str, Transcription | SenoneError]:
        features = run_chain(self._chain, wav_archives, self._stage_runners, directory / "features")
        if not features.frame_counts:
            return {}
        if self._description.is_front_end_assumed:
            check_features(self._description.model_directory, features.directory)
        lattices = self._decoder.write_lattices(features, directory)
        transcriptions = self._word_extractor.extract_transcriptions(lattices)
        return {
            utterance: transcriptions.get(utterance)
            or RecognitionError(f"the search found no path through {frame_count} frames")
            for utterance, frame_count in features.frame_counts.items()
        }
