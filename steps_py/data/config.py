"""Settings of the data steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steps_py.core.config import define_option


@dataclass(frozen=True)
class AdditiveNoiseConfig:
    snr: float | None = define_option(
        None, "add white noise at this signal-to-noise ratio, in dB", least=-20
    )


@dataclass(frozen=True)
class ChannelConfig:
    channel: int | None = define_option(None, "the 0-based channel to read (default: a mix of all)")


@dataclass(frozen=True)
class FeatureConfig:
    kind: Literal["mfcc", "fbank"] = define_option("mfcc", "the feature type")
    feature_config: Path | None = define_option(None, "a config file of Kaldi's compute-KIND-feats")


@dataclass(frozen=True)
class HoldOutConfig:
    cv_percent: float = define_option(10, "the percentage to hold out", positive=True, below=100)
    by: Literal["speaker", "utterance"] = define_option("speaker", "the unit of the split")
    seed: int = define_option(777, "random seed")
