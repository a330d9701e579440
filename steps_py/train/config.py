"""Settings of training. Options named as in nnet1 have the same meaning."""

from dataclasses import dataclass
from typing import Literal

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError


@dataclass(frozen=True)
class AugmentationConfig:
    dropout: float = define_option(0, "dropout probability of hidden units", below=1)
    time_mask: float = define_option(0, "fraction of frames to mask", below=1)
    feature_mask: float = define_option(0, "fraction of feature dimensions to mask", below=1)
    warp: float = define_option(
        0, "affine perturbation: strength of a random affine map of the features"
    )
    stretch: float = define_option(
        0, "tempo perturbation: maximum relative change of speaking rate", below=1
    )
    frequency_warp: float = define_option(
        0, "TDNN: maximum frequency shift, as a fraction of the bins", below=1
    )
    extra_dropout: float = define_option(
        0, "TDNN: probability of zeroing a chunk's columns after the filterbanks", below=1
    )
    mixing: float = define_option(
        0, "TDNN: maximum weight of another chunk that is mixed in", below=0.5
    )
    colouring: float = define_option(
        0, "TDNN: spectral perturbation: strength of a random smooth filter and contrast"
    )


@dataclass(frozen=True)
class BatchConfig:
    minibatch_size: int = define_option(256, "frames in each update", least=1)
    randomizer_size: int = define_option(500_000, "frames in the shuffle buffer", least=1)
    chunk_frames: int = define_option(
        128, "backbones with context, LF-MMI: consecutive frames in a chunk", least=1
    )
    seed: int = define_option(777, "random seed")


@dataclass(frozen=True)
class OptimiserConfig:
    optimiser: Literal["sgd", "adamw", "muon"] = define_option("sgd", "the optimiser")
    learn_rate: float = define_option(
        0.008, "sgd: learning rate on the gradient summed over frames"
    )
    momentum: float = define_option(0, "sgd: momentum, undamped", below=1)
    l2_penalty: float = define_option(0, "sgd: weight penalty, per frame")
    step_size: float = define_option(0.001, "adamw, muon: peak learning rate")
    weight_decay: float = define_option(
        0, "adamw, muon: weight decay, relative to the learning rate"
    )
    max_grad_norm: float | None = define_option(
        None, "clip the L2 norm of the gradient, averaged over a batch's frames", positive=True
    )

    def __post_init__(self) -> None:
        is_sgd = self.optimiser == "sgd"
        for name in (
            ("step_size", "weight_decay") if is_sgd else ("learn_rate", "momentum", "l2_penalty")
        ):
            if getattr(self, name) != getattr(type(self), name):
                flag = name.replace("_", "-")
                raise SenoneError(f"--{flag} has no effect with --optimiser {self.optimiser}")


@dataclass(frozen=True)
class ScheduleConfig:
    schedule: Literal["newbob", "linear"] = define_option(
        "newbob", "once validation improvements are small, halve the learning rate or decay it to 0"
    )
    max_iters: int = define_option(20, "maximum number of epochs", least=1)
    decay_iters: int | None = define_option(
        None, "linear: epochs of the decay (default: all)", least=1
    )
    min_iters: int = define_option(0, "newbob: epochs that are accepted regardless of their loss")
    keep_lr_iters: int = define_option(
        0, "newbob: like --min-iters, and at the initial learning rate"
    )
    start_halving_impr: float = define_option(
        0.01, "relative improvement below which the learning rate decays"
    )
    end_halving_impr: float = define_option(
        0.001, "newbob: relative improvement below which training ends"
    )
    halving_factor: float = define_option(0.5, "newbob: factor on the learning rate", positive=True)
