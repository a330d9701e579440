"""The networks of a loaded model. This is the only module of the package that imports torch."""

from functools import partial
from pathlib import Path

import torch

from steps_py.api.decoders import check_matrix
from steps_py.core.errors import SenoneError
from steps_py.frontend.model_stages import make_network_stages
from steps_py.frontend.runner import SpeakerFeatures
from steps_py.frontend.stages import Bottleneck
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.objects import Floats, write_floats
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.models.extraction import FeatureExtractor
from steps_py.models.model import Model, load_acoustic_model, load_model
from steps_py.models.scores import UtteranceScorer

# Constructing a module draws initial weights, which must not advance the host's generator.
_preserve_random_state = partial(torch.random.fork_rng, devices=[])


class AcousticNetwork:
    def __init__(self, directory: Path, compute: ComputeConfig, trust_model_code: bool) -> None:
        with _preserve_random_state():
            model = load_acoustic_model(directory, trust_model_code=trust_model_code)
        self._input_dim = _get_input_dim(model, directory)
        self._scorer = UtteranceScorer(model, DeviceContext.from_config(compute))
        self.pdf_count = model.network.out_features
        self.stages = make_network_stages(model.pipeline.cmvn_opts, model.pipeline.delta_opts)
        """The stages between stored features and the network's input."""

    def compute_scores(self, features: Floats) -> Floats:
        """Map `features`, of shape (frame_count, feature_dim), to log-likelihoods of pdfs."""
        check_matrix(features, self._input_dim)
        return self._scorer.compute_scores(features)


class BottleneckNetwork:
    def __init__(self, stage: Bottleneck, compute: ComputeConfig, trust_model_code: bool) -> None:
        with _preserve_random_state():
            model = load_model(stage.directory, trust_model_code=trust_model_code)
        self._input_dim = _get_input_dim(model, stage.directory)
        context = DeviceContext.from_config(compute)
        self._extractor = FeatureExtractor(model, stage.removed_components, context)

    def extract_features(self, features: SpeakerFeatures, directory: Path) -> Pipeline:
        """Write the outputs for `features` into `directory`, and return a command to read them."""
        archive = directory / "bottleneck.ark"
        with archive.open("wb") as stream:
            for utterance, matrix in features.iterate_matrices():
                check_matrix(matrix, self._input_dim)
                outputs = self._extractor.compute_features(matrix)
                check_matrix(outputs, outputs.shape[1])
                stream.write(f"{utterance} ".encode())
                write_floats(stream, outputs)
        return make_command("cat", archive)


def _get_input_dim(model: Model, directory: Path) -> int:
    feature_dim, ivector_dim = model.network.input_dims
    if ivector_dim:
        raise SenoneError(f"{directory} takes i-vectors, which senone cannot compute from audio")
    return feature_dim
