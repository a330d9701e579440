"""The mean and standard deviation of a model's training features, read from the model itself."""

import re
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.execution.process import capture_output
from steps_py.kaldi.nnet1 import read_nnet1
from steps_py.kaldi.objects import Doubles, read_binary_floats
from steps_py.kaldi.stream import add_error_context


class Moments(NamedTuple):
    """A mean and a standard deviation, each of shape (feature_dim,)."""

    mean: Doubles
    deviation: Doubles

    def compute_mean_distance(self, mean: Doubles | float) -> float:
        """Return the RMS difference between the means, in standard deviations."""
        return float(np.sqrt(np.mean(((mean - self.mean) / self.deviation) ** 2)))

    def compute_distance(self, other: "Moments") -> float:
        """Return the larger of the mean distance and the RMS log ratio of the deviations."""
        log_ratios = np.log(other.deviation / self.deviation)
        return max(self.compute_mean_distance(other.mean), float(np.sqrt(np.mean(log_ratios**2))))


def read_network_moments(directory: Path) -> Moments | None:
    """Return the moments that a network's input normalisation removes, if it has one."""
    if (directory / "model.safetensors").exists():
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(directory / "model.safetensors", "numpy") as tensors:
                shift, scale = tensors.get_tensor("shift"), tensors.get_tensor("scale")
        except SafetensorError:  # Loading the model reports a corrupt file.
            return None
    elif (directory / "final.feature_transform").exists():
        components = read_nnet1(directory / "final.feature_transform")
        if components and components[0].branches:  # The second branch copies the i-vector.
            components = components[0].branches[0]
        if [component.kind for component in components] != ["Splice", "AddShift", "Rescale"]:
            return None
        shift, scale = (
            component.arrays[0].reshape(-1, components[0].inputs) for component in components[1:]
        )
    else:
        return None
    if not shift.any() or not (scale > 0).all():
        return None
    centre = len(shift) // 2
    return Moments(-shift[centre].astype(np.float64), 1 / scale[centre].astype(np.float64))


def read_gmm_dimension(model_path: Path) -> int:
    report = capture_output(make_command("gmm-info", model_path)).decode()
    return int(re.findall(r"feature dimension (\d+)", report)[0])


def read_gmm_moments(model_path: Path, occupancies: Doubles | None = None) -> Moments:
    """Return the moments of the mixture of all pdfs, weighted by `occupancies` or equally."""
    content = capture_output(make_command("gmm-copy", model_path, "-", binary=True))
    stream: BufferedReader = BufferedReader(BytesIO(content))

    def read_arrays(token: bytes) -> list[Doubles]:
        arrays = []
        for match in re.finditer(b"<" + token + b"> ", content):
            stream.seek(match.end())
            arrays.append(read_binary_floats(stream).astype(np.float64))
        return arrays

    with add_error_context(model_path):
        weights = read_arrays(b"WEIGHTS")
        if occupancies is None:
            occupancies = np.ones(len(weights))
        if len(weights) != len(occupancies):
            raise SenoneError(f"{model_path} has {len(weights)} pdfs, not {len(occupancies)}")
        variances = 1 / np.concatenate(read_arrays(b"INV_VARS"))
        means = np.concatenate(read_arrays(b"MEANS_INVVARS")) * variances
    priors = np.concatenate(weights) * np.repeat(occupancies, list(map(len, weights)))
    priors /= priors.sum()
    mean = priors @ means
    return Moments(mean, np.sqrt(priors @ (variances + means**2) - mean**2))
