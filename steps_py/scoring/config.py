"""Settings of scoring."""

from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.scoring.layout import ScoringWeights


@dataclass(frozen=True)
class WordMapConfig:
    word_map: Path | None = define_option(
        None, "`from to` lines, applied to both sides before scoring"
    )


@dataclass(frozen=True)
class ScoreConfig(WordMapConfig):
    min_lmwt: int = define_option(5, "lowest LM weight to try", least=1)
    max_lmwt: int = define_option(25, "highest LM weight to try", least=1)
    word_ins_penalty: tuple[float, ...] = define_option(
        (0.0, 0.5, 1.0), "word insertion penalties to try", least=-100
    )
    weights_from: Path | None = define_option(
        None, "a scored decode directory whose weights apply (default: the dev decode)"
    )

    def build_grid(self) -> list[ScoringWeights]:
        lm_weights = range(self.min_lmwt, self.max_lmwt + 1)
        if not (lm_weights and self.word_ins_penalty):
            raise SenoneError(
                f"the grid of weights is empty: --min-lmwt is {self.min_lmwt}, --max-lmwt is "
                f"{self.max_lmwt}, and --word-ins-penalty has {len(self.word_ins_penalty)} values"
            )
        return [
            ScoringWeights(lm_weight, float(penalty))
            for lm_weight in lm_weights
            for penalty in self.word_ins_penalty
        ]


@dataclass(frozen=True)
class PriorConfig:
    prior_scales: tuple[float, ...] = define_option(
        (0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 1, 1.1), "the factors on the log priors to try"
    )


@dataclass(frozen=True)
class CombineConfig(WordMapConfig):
    shares_from: Path | None = define_option(
        None, "a combination on dev whose system weights apply"
    )
