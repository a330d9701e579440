"""Settings of the lexicon, language model and graph steps."""

from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError


@dataclass(frozen=True)
class LangConfig:
    sil_prob: float = define_option(0.5, "probability of silence between words", below=1)
    oov: str = define_option("<UNK>", "the word to which out-of-vocabulary words are mapped")

    def __post_init__(self) -> None:
        if self.oov.split() != [self.oov]:
            raise SenoneError(f"--oov must be one word, not '{self.oov}'")


@dataclass(frozen=True)
class NgramConfig:
    order: int = define_option(3, "the maximum n-gram order", least=1, below=7)
    lexicon: Path | None = define_option(
        None, "a lexicon, to whose letter case the words are converted"
    )


@dataclass(frozen=True)
class SubwordConfig:
    pieces: int = define_option(2000, "the maximum number of multi-letter pieces", least=1)


@dataclass(frozen=True)
class GraphConfig:
    transition_scale: float = define_option(1.0, "scale of transition costs other than self-loops")
    self_loop_scale: float | None = define_option(
        None, "scale of self-loop costs (default: the model's, or 0.1)"
    )
