"""Settings that supply what a model directory does not record."""

from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option


@dataclass(frozen=True)
class ModelSourceConfig:
    graph: Path | None = define_option(
        None, "the graph directory (default: the one it was scored with)"
    )
    gmm: Path | None = define_option(None, "the GMM whose fMLLR features an nnet1 network takes")
