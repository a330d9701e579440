"""Selects the validation utterances of a data directory."""

import random

from steps_py.core.errors import SenoneError
from steps_py.data.config import HoldOutConfig
from steps_py.data.datadir import DataDir


def choose_validation_utterances(data: DataDir, config: HoldOutConfig) -> set[str]:
    if config.by == "speaker":
        units = list(data.group_by_speaker(data.utterances_with_features).values())
    else:
        units = [[name] for name in data.utterances_with_features]
    if len(units) < 2:
        raise SenoneError(f"{data.path} has only one {config.by}, so none can be held out")
    count = min(max(round(len(units) * config.cv_percent / 100), 1), len(units) - 1)
    return {name for unit in random.Random(config.seed).sample(units, count) for name in unit}
