"""Chooses the LM weight and the word insertion penalty of every score, table and transcript."""

import re
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from steps_py.core.errors import SenoneError
from steps_py.records.record import Record
from steps_py.scoring.decode_names import (
    find_decodes,
    find_model_directory,
    is_dev_set,
    parse_decode_name,
    read_step_inputs,
)
from steps_py.scoring.layout import BEST_WER, ScoringWeights
from steps_py.scoring.wer import ErrorCounts

TUNING_FACT = "tuning"
"""The key in a score record's facts. Records of release 0.4.0 lack it."""
_WER_LINE = re.compile(
    r"%WER \S+ \[ \d+ / ([1-9]\d*), (\d+) ins, (\d+) del, (\d+) sub \]( \[PARTIAL)?"
)


class Tuning(Enum):
    """The data on which a decode's weights were tuned."""

    DEV = auto()
    """A dev decode of the same model, which may be the decode itself."""
    OTHER_DECODE = auto()
    """Another decode, given by --weights-from."""
    SAME_SET = auto()
    """The scored set, which is not a dev set."""


class WeightChoice(NamedTuple):
    tuning: Tuning
    source_dir: Path | None = None
    """The decode directory that supplies the weights. None means the decode's own best."""
    source_weights: ScoringWeights | None = None

    def get_weights(self, decode_dir: Path) -> ScoringWeights:
        return self.source_weights or read_best_weights(decode_dir)

    def list_source_files(self) -> list[Path]:
        """Return the files that a step which applies `source_weights` must list as inputs."""
        if not (self.source_dir and self.source_weights):
            return []
        paths = (self.source_dir / BEST_WER, *sorted(self.source_dir.glob("wer_*")))
        existing_paths = list(filter(Path.exists, paths))
        return existing_paths[:1] if paths[0].exists() else existing_paths


class WerReport(NamedTuple):
    counts: ErrorCounts
    is_partial: bool
    """Whether `counts` omits the utterances that were not decoded."""


def choose_weights(
    decode_dir: Path, weights_from: Path | None = None, rescoring_data_dir: Path | None = None
) -> WeightChoice:
    """Return the weights to apply to `decode_dir`, and where they were tuned.

    The first of these applies: `weights_from`; the model's dev decode of the same variant; another
    dev decode of the model; the --weights-from that `decode_dir` was scored with; its own best.
    `score` passes its data directory as `rescoring_data_dir`, to ignore the previous scoring.
    """
    set_name, variant = parse_decode_name(decode_dir, rescoring_data_dir)
    recorded_dir = None if rescoring_data_dir else _find_recorded_source(decode_dir)

    def make_choice(tuning: Tuning, source_dir: Path, weights: ScoringWeights) -> WeightChoice:
        if not is_dev_set(set_name) and _have_same_transcripts(decode_dir, source_dir):
            tuning = Tuning.SAME_SET
        return WeightChoice(tuning, source_dir, weights)

    if weights_from:
        return make_choice(Tuning.OTHER_DECODE, weights_from, read_best_weights(weights_from))
    candidates = sorted(
        _iterate_dev_decodes(decode_dir),
        key=lambda candidate: (candidate[0] != variant, candidate[1].resolve() != recorded_dir),
    )
    for dev_variant, dev_dir in candidates:
        if is_dev_set(set_name) and not (
            dev_variant == variant and parse_decode_name(dev_dir).set_name < set_name
        ):
            continue  # A variant's first dev set is tuned on itself.
        with suppress(SenoneError):
            return make_choice(Tuning.DEV, dev_dir, read_best_weights(dev_dir))
    if recorded_dir:
        return make_choice(Tuning.OTHER_DECODE, recorded_dir, read_best_weights(decode_dir))
    return WeightChoice(Tuning.DEV if is_dev_set(set_name) else Tuning.SAME_SET)


def read_wer_reports(decode_dir: Path) -> dict[ScoringWeights, WerReport]:
    """Parse the wer_* files and best_wer of `decode_dir`, as senone or Kaldi writes them."""
    paths = {
        ScoringWeights.parse_file_name(path.name): path for path in sorted(decode_dir.glob("wer_*"))
    }
    if (decode_dir / BEST_WER).exists():
        paths.setdefault(ScoringWeights.read_best_wer(decode_dir), decode_dir / BEST_WER)
    reports = {
        weights: WerReport(ErrorCounts(*map(int, match.groups()[:4])), bool(match[5]))
        for weights, path in paths.items()
        if weights and (match := _WER_LINE.search(path.read_text("utf-8", "replace")))
    }
    if not reports:
        raise SenoneError(f"{decode_dir} has no %WER line in a wer_* file; run `senone score`")
    return reports


def read_best_weights(decode_dir: Path) -> ScoringWeights:
    """Return the weights that best_wer names, or else those of the lowest WER in wer_*."""
    if (decode_dir / BEST_WER).exists():
        return ScoringWeights.read_best_wer(decode_dir)
    reports = read_wer_reports(decode_dir)
    return min(reports, key=lambda weights: reports[weights].counts.total)


def _iterate_dev_decodes(decode_dir: Path) -> Iterator[tuple[str, Path]]:
    """Yield the variant and path of each dev decode of the model that made `decode_dir`."""
    model_dir = None
    with suppress(SenoneError):
        model_dir = find_model_directory(decode_dir)
    # A symbolic link to a decode directory belongs to the model beside its target.
    for parent in dict.fromkeys(filter(None, (decode_dir.resolve().parent, model_dir))):
        for variant, decodes in find_decodes(parent).items():
            for set_name, path in decodes.items():
                if not is_dev_set(set_name) or path.resolve() == decode_dir.resolve():
                    continue
                with suppress(SenoneError):
                    # With --srcdir, one directory can hold the decodes of several models.
                    if not model_dir or find_model_directory(path) in (None, model_dir):
                        yield variant, path


def _find_recorded_source(decode_dir: Path) -> Path | None:
    inputs = read_step_inputs(decode_dir, "score")
    return next((path.parents[1] for path in inputs if path.match(BEST_WER)), None)


def _have_same_transcripts(first_dir: Path, second_dir: Path) -> bool:
    with suppress(SenoneError):
        first, second = (Record.load_step(path, "score") for path in (first_dir, second_dir))
        return bool(first and second and first.inputs[0][1] == second.inputs[0][1])
    return False
