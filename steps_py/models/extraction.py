"""A network as a feature extractor."""

import torch

from steps_py.core.errors import SenoneError
from steps_py.kaldi.objects import Floats
from steps_py.kernels.device import DeviceContext
from steps_py.models.frames import Frames
from steps_py.models.model import Model
from steps_py.models.network import Network
from steps_py.models.scores import iterate_outputs, prepare_for_inference


def remove_components(network: Network, count: int) -> None:
    """Remove the last `count` nnet1 components: the softmax, activations and affine maps."""
    remaining_count = count - 1
    while remaining_count > 0 and network.layers:
        if network.layers[-1].activation:
            network.layers[-1].activation = None
        else:
            del network.stack[-1]
        remaining_count -= 1
    if not network.layers:
        raise SenoneError(f"--remove-last-components {count} removes all of the network's layers")


class FeatureExtractor:
    """Runs `model` without its last `removed_count` components. It is thread-safe."""

    def __init__(self, model: Model, removed_count: int, compute: DeviceContext) -> None:
        remove_components(model.network, removed_count)
        self._network, self._compute = prepare_for_inference(model, compute), compute
        self._model, self._removed_count = model, removed_count

    def compute_features(self, features: Floats) -> Floats:
        """Map one utterance's `features`, of shape (frames, sum of input_dims), to outputs."""
        frames = Frames.from_utterances([features], self._compute.device)
        stride = self._model.decoding.frame_subsampling
        with self._compute.enable_autocast():
            values = torch.cat(list(iterate_outputs(self._network, frames, stride))).float()
        if not self._removed_count:
            values = values.sigmoid() if self._model.is_detector else values.softmax(1)
        return values.cpu().numpy()
