"""Identifies the data set and the variant of each decode directory of a model."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from steps_py.core.errors import SenoneError
from steps_py.records.record import RECORD_DIR, Record
from steps_py.scoring.layout import BEST_WER

_SET_PATTERN = re.compile(r"_((?:dev|test|eval)\d*)(?=$|[_.])")
_UNKNOWN_SET = "other"


class DecodeName(NamedTuple):
    """For decode_tg_dev93, `set_name` is `dev93` and `variant` is `_tg`."""

    set_name: str
    variant: str


def is_dev_set(set_name: str) -> bool:
    return re.fullmatch(r"dev\d*", set_name) is not None


def get_set_sort_key(set_name: str) -> tuple[bool, bool, bool, str]:
    """Order the dev sets first, then the test sets, then the eval sets, then all others."""
    is_test, is_eval = (set_name.startswith(prefix) for prefix in ("test", "eval"))
    return not is_dev_set(set_name), not is_test, not is_eval, set_name


def read_step_inputs(directory: Path, step_name: str) -> list[Path]:
    """Return the input paths of `step_name` in `directory`, or [] if it has no such record."""
    record = Record.load_step(directory, step_name)
    return record.get_input_paths(directory) if record else []


def find_data_directory(decode_dir: Path) -> Path | None:
    """Return the data directory that `decode_dir` was scored on, if a record names it."""
    if inputs := read_step_inputs(decode_dir, "score"):
        return inputs[0].parent
    inputs = read_step_inputs(decode_dir, "decode")
    return inputs[1] if inputs else None


def find_model_directory(decode_dir: Path) -> Path | None:
    """Return the model directory that `decode_dir` was decoded with, if a record names it."""
    inputs = read_step_inputs(decode_dir, "decode")
    return inputs[2] if inputs else None


def parse_decode_name(decode_dir: Path, data_dir: Path | None = None) -> DecodeName:
    """Take the set from the name of `decode_dir`, or else from that of its data directory.

    `data_dir` overrides the data directory in the step records.
    """
    name = os.path.basename(os.path.abspath(decode_dir))
    suffix = name.removeprefix("decode") if name.startswith("decode") else f"_{name}"
    if match := _SET_PATTERN.search(suffix):
        return DecodeName(match[1], _SET_PATTERN.sub("", suffix, count=1))
    try:
        data_dir = data_dir or find_data_directory(decode_dir)
    except SenoneError:  # The caller that reads the decode reports its corrupt record.
        data_dir = None
    if data_dir is None:
        # Kaldi's recipes with a single test set name its directory `decode`.
        return DecodeName(_UNKNOWN_SET if suffix else "test", suffix)
    data_name = data_dir.resolve().name
    set_name = match[1] if (match := _SET_PATTERN.search(f"_{data_name}")) else data_name
    return DecodeName(set_name, re.sub(rf"_{re.escape(set_name)}(?=$|[_.])", "", suffix, count=1))


def is_scored(decode_dir: Path) -> bool:
    markers = (decode_dir / BEST_WER, decode_dir / RECORD_DIR / "score.json")
    return any(map(Path.exists, markers)) or any(decode_dir.glob("wer_*"))


def find_decodes(model_dir: Path) -> dict[str, dict[str, Path]]:
    """Return the scored decode directories in `model_dir`, by variant and then by set name."""
    variants: dict[str, dict[str, Path]] = defaultdict(dict)
    # Of two directories with the same set and variant, the one that names its set comes first.
    paths = sorted(model_dir.glob("decode*"), key=lambda p: (not _SET_PATTERN.search(p.name), p))
    for path in filter(is_scored, paths):
        set_name, variant = parse_decode_name(path)
        if set_name in variants[variant]:
            variant = f"/{path.name}"
        variants[variant][set_name] = path
    return {
        variant: {name: decodes[name] for name in sorted(decodes, key=get_set_sort_key)}
        for variant, decodes in sorted(variants.items())
    }
