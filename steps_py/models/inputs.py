"""Reads and validates a network's input features from a data directory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.text import write_lines
from steps_py.data.datadir import DataDir
from steps_py.frontend.check import check_features
from steps_py.frontend.model_stages import make_network_stages, read_network_options
from steps_py.frontend.stages import make_pipeline
from steps_py.kaldi.archive import read_archive, read_indexed_matrices
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.objects import Floats, read_floats

_OPTION_FILES = ("cmvn_opts", "delta_opts")


class IvectorTable:
    """Maps each utterance id to its i-vector. Without an rspecifier, the dimension is 0."""

    def __init__(self, rspecifier: str | None = None) -> None:
        self._rspecifier, self._ivectors = rspecifier, {}
        if rspecifier:
            source = make_command("copy-vector", rspecifier, "ark:-")
            self._ivectors = dict(read_archive(source, rspecifier, read_floats))
        self.dimension = max(map(len, self._ivectors.values()), default=0)

    def append_ivector(self, utterance: str, features: Floats) -> Floats:
        """Return `features` with the i-vector of `utterance` appended to each frame."""
        if not self._rspecifier:
            return features
        ivector = self._ivectors.get(utterance)
        if ivector is None or len(ivector) != self.dimension or not np.isfinite(ivector).all():
            raise SenoneError(
                f"{self._rspecifier} has no finite i-vector of dimension {self.dimension} for "
                f"utterance {utterance}"
            )
        return np.hstack([features, np.broadcast_to(ivector, (len(features), self.dimension))])


@dataclass(frozen=True)
class FeaturePipeline:
    """The stages between stored features and a network. A stage without options is skipped."""

    cmvn_opts: str | None = None
    delta_opts: str | None = None
    model_directory: Path | None = field(default=None, compare=False)
    """The directory that the network was loaded from, whose front end `read_inputs` checks."""

    @classmethod
    def from_files(cls, directory: Path) -> Self:
        return cls(*read_network_options(directory), directory)

    def to_description(self) -> dict[str, str | None]:
        return {name: getattr(self, name) for name in _OPTION_FILES}

    def write_files(self, directory: Path) -> None:
        for name in _OPTION_FILES:
            if options := getattr(self, name):
                write_lines(directory / name, [options])

    def read_inputs(
        self, data: DataDir, ivectors: IvectorTable, input_dims: tuple[int, int] | None
    ) -> Iterator[tuple[str, Floats]]:
        """Yield the id and the input matrix of each non-empty utterance of `data`.

        `input_dims` are the network's feature and i-vector dimensions, if there is a network yet.
        """
        index_path, unread_utterances = data.path / "feats.scp", set(data.utterances_with_features)
        feature_dim, ivector_dim = input_dims or (None, ivectors.dimension)
        if ivector_dim != ivectors.dimension:
            raise SenoneError(
                f"the network takes i-vectors of {ivector_dim} dimensions, "
                f"but --ivector gives {ivectors.dimension}"
            )
        if self.model_directory:
            check_features(self.model_directory, data.path)
        for utterance, features in self._read_features(data):
            if utterance not in unread_utterances:
                continue
            unread_utterances.remove(utterance)
            if not len(features):
                continue
            feature_dim = feature_dim or features.shape[-1]
            if features.shape[1:] != (feature_dim,):
                raise SenoneError(
                    f"{index_path}: {utterance} has {features.shape[-1]} dimensions, but the "
                    f"network takes {feature_dim}; use its training feature type, such as fMLLR"
                )
            if not np.isfinite(features).all():
                raise SenoneError(
                    f"{index_path}: {utterance} has features that are NaN or infinite"
                )
            yield utterance, ivectors.append_ivector(utterance, features)
        if unread_utterances:
            raise SenoneError(
                f"{data.path / 'cmvn.scp'} has no entry for the speaker of {min(unread_utterances)}"
            )

    def _read_features(self, data: DataDir) -> Iterator[tuple[str, Floats]]:
        index_path = data.path / "feats.scp"
        stages = make_network_stages(self.cmvn_opts, self.delta_opts)
        if not stages:
            yield from read_indexed_matrices(index_path)
            return
        if self.cmvn_opts:
            require_files(data.path, "a data directory with CMVN statistics", "cmvn.scp")
        with data.open_normalised_copy() as normalised_directory:
            source = make_pipeline(stages, normalised_directory)
            yield from read_archive(source, index_path, read_floats)
