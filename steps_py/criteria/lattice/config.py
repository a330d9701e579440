"""Settings of sequence training. Options named as in nnet1 have the same meaning."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.train.config import OptimiserConfig

Group = Literal["weights", "transitions", "lm"]


@dataclass(frozen=True)
class CriterionConfig:
    acwt: float = define_option(0.1, "scale of the network's scores", positive=True)
    lmwt: float = define_option(1.0, "scale of the lattices' graph costs")
    ce_weight: float = define_option(0, "weight of a cross-entropy gradient that is added")


@dataclass(frozen=True)
class MmiConfig(CriterionConfig):
    boost: float = define_option(0, "boost of competitors, per frame of a wrong phone")
    drop_frames: bool = define_option(True, "ignore frames whose aligned pdf is not in the lattice")


@dataclass(frozen=True)
class MpeConfig(CriterionConfig):
    do_smbr: bool = define_option(True, "count frames of the right pdf (sMBR), not phone (MPE)")
    one_silence_class: bool = define_option(True, "any silence matches any other; else none scores")
    silphonelist: str = define_option("", "the silence phones, such as 1:2:3 (default: LANG's)")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(\d+(:\d+)*)?", self.silphonelist):
            raise SenoneError(f"--silphonelist must be like 1:2:3, not '{self.silphonelist}'")

    @property
    def silence_phones(self) -> list[int]:
        return list(map(int, filter(None, self.silphonelist.split(":"))))


@dataclass(frozen=True)
class LearningConfig:
    learn: tuple[Group, ...] = define_option(
        get_args(Group), "the groups of parameters that are learned"
    )

    def __post_init__(self) -> None:
        if not self.learn:
            raise SenoneError(f"--learn must name some of {', '.join(get_args(Group))}")


@dataclass(frozen=True)
class JointConfig(LearningConfig):
    frozen_iters: int = define_option(1, "initial epochs with a frozen network")
    frozen_acwt: float | None = define_option(
        None,
        "acwt of the frozen epochs; a low value offsets overfitting",
        positive=True,
    )
    transition_step_size: float = define_option(
        0.02, "peak learning rate of the transitions' logits"
    )
    lm_step_size: float = define_option(0.02, "peak learning rate of the LM scores")
    transition_penalty: float = define_option(
        0.1, "L2 penalty on the transition logits' offsets, per epoch"
    )
    lm_penalty: float = define_option(1.0, "L2 penalty on the LM scores' offsets, per epoch")
    bigram_words: int = define_option(
        500, "the largest vocabulary for which word pairs are learned"
    )
    min_count: int = define_option(
        5, "in a larger vocabulary, the minimum count of a word with an offset", least=1
    )


@dataclass(frozen=True)
class SequenceConfig:
    num_iters: int = define_option(4, "epochs", least=1)
    schedule: Literal["steps", "linear"] = define_option(
        "steps", "a learning rate per epoch, or linear decay"
    )
    halving_factor: float = define_option(
        1.0, "steps: factor on the learning rate after each epoch", positive=True
    )
    update_frames: int = define_option(0, "gather utterances until an update has this many frames")
    data_cv: Path | None = define_option(None, "validation data, by which the best epoch is chosen")
    priors: Literal["posteriors", "keep"] = define_option("posteriors", "the new model's priors")
    seed: int = define_option(777, "random seed")


@dataclass(frozen=True)
class SequenceOptimiserConfig(OptimiserConfig):
    learn_rate: float = define_option(1e-5, "sgd: learning rate on the gradient summed over frames")
    step_size: float = define_option(1e-4, "adamw, muon: peak learning rate")
