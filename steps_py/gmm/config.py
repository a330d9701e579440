"""Settings of GMM training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steps_py.core.config import define_option


@dataclass(frozen=True)
class GmmConfig:
    kind: Literal["mono", "deltas", "lda_mllt", "sat"] = define_option(
        "deltas", "the kind of system"
    )
    leaves: int = define_option(2000, "the maximum number of tied states", least=1)
    gaussians: int = define_option(10000, "the total number of Gaussians", least=1)
    iterations: int = define_option(35, "iterations, the initial estimate included", least=2)
    growing_iterations: int = define_option(25, "iterations that add Gaussians", least=1)
    realign_at: tuple[int, ...] = define_option((10, 20, 30), "iterations that realign")
    adapt_at: tuple[int, ...] = define_option((2, 4, 6, 12), "iterations that update MLLT or fMLLR")
    power: float = define_option(0.25, "exponent on state occupancy, for allocating Gaussians")
    splice: int = define_option(4, "context frames on each side, for LDA")
    lda_dim: int = define_option(40, "output dimension of LDA", least=1)
    shortest: int | None = define_option(None, "train on this many shortest utterances", least=1)


@dataclass(frozen=True)
class AlignConfig:
    beam: float = define_option(10, "search beam", positive=True)
    retry_beam: float = define_option(40, "beam for utterances that fail to align with --beam")
    scale_opts: str = define_option(
        "--transition-scale=1.0 --acoustic-scale=0.1 --self-loop-scale=0.1", "the aligner's scales"
    )
    boost_silence: float = define_option(
        1.0, "factor on a GMM's silence likelihoods", positive=True
    )


@dataclass(frozen=True)
class TransformConfig:
    transform_dir: Path | None = define_option(None, "an alignment or decode directory with fMLLR")


@dataclass(frozen=True)
class GmmMmiConfig:
    num_iters: int = define_option(4, "iterations", least=1)
    acwt: float = define_option(0.1, "acoustic scale", positive=True)
    boost: float = define_option(0.1, "boosting factor per frame error")
    tau: float = define_option(400, "I-smoothing of Gaussians towards the previous iteration")
    weight_tau: float = define_option(10, "I-smoothing constant of the mixture weights")
