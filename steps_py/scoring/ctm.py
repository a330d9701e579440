"""Word times and confidences of a decode directory, in NIST's CTM format."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from steps_py.core.config import read_config
from steps_py.core.errors import SenoneError
from steps_py.core.text import read_number, read_text
from steps_py.data.datadir import DataDir
from steps_py.data.front_end import find_feature_config
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.execution.process import capture_output
from steps_py.models.layout import read_decoding_scales
from steps_py.scoring.hypotheses import Detokeniser, make_scaled_lattice_pipeline
from steps_py.scoring.layout import ScoringWeights

WORD_BOUNDARIES = "phones/word_boundary.int"
ALIGNMENT_LEXICON = "phones/align_lexicon.int"
_DEFAULT_FRAME_SHIFT_SECONDS = 0.01
_PRUNING_BEAM = 8


def iterate_ctm_lines(
    data: DataDir, graph_dir: Path, decode_dir: Path, model: Path, weights: ScoringWeights
) -> Iterator[str]:
    """Yield `recording channel start duration word confidence` for the best path's words."""
    detokeniser = Detokeniser(graph_dir)
    align = make_word_alignment_command(graph_dir, model)
    frame_shift = _read_frame_shift(data.path, model.parent) * read_subsampling(model.parent)
    options = {"decode_mbr": False, "confidence_digits": 3, "frame_shift": frame_shift}
    pipeline = (
        make_scaled_lattice_pipeline(decode_dir, weights, _PRUNING_BEAM)
        | align
        | make_command("lattice-to-ctm-conf", "ark:-", "-", **options)
    )
    files = (
        data.read_table("reco2file_and_channel") if data.has_file("reco2file_and_channel") else {}
    )
    rows = map(str.split, capture_output(pipeline).decode().splitlines())
    for (utterance, channel), group in groupby(rows, lambda row: row[:2]):
        recording, offset, _ = data.get_segment(utterance)
        file_and_channel = files.get(recording, f"{recording} {channel}")
        for word, pieces in detokeniser.group_pieces((int(row[4]), row) for row in group):
            start, end = float(pieces[0][2]), float(pieces[-1][2]) + float(pieces[-1][3])
            confidence = min((piece[5] for piece in pieces), key=float)
            yield f"{file_and_channel} {offset + start:.2f} {end - start:.2f} {word} {confidence}"


def make_word_alignment_command(graph_dir: Path, model: Path, lattices: str = "ark:-") -> Pipeline:
    """Return the command that aligns `lattices`, so that each arc is one word or silence."""
    if (boundaries := graph_dir / WORD_BOUNDARIES).exists():
        return make_command("lattice-align-words", boundaries, model, lattices, "ark:-")
    lexicon = graph_dir / ALIGNMENT_LEXICON
    return make_command("lattice-align-words-lexicon", lexicon, model, lattices, "ark:-")


def _read_frame_shift(data_dir: Path, model_dir: Path) -> float:
    """Return the features' frame shift in seconds, from `data_dir` or else from `model_dir`."""
    for directory in (data_dir, model_dir):
        config = find_feature_config(directory)
        settings = read_config(config.feature_config) if config and config.feature_config else {}
        seconds = _DEFAULT_FRAME_SHIFT_SECONDS
        if "frame_shift" in settings:
            seconds = _parse_positive_number(*settings["frame_shift"]) / 1000
        # Kaldi's scripts leave a `frame_shift` file in place when they recompute features.
        if seconds == _DEFAULT_FRAME_SHIFT_SECONDS and (path := directory / "frame_shift").exists():
            return _parse_positive_number(read_text(path), str(path))
        if config:
            return seconds
    return _DEFAULT_FRAME_SHIFT_SECONDS


def read_subsampling(model_dir: Path) -> int:
    """Return the number of feature frames for each frame of the lattices of `model_dir`."""
    path = model_dir / "frame_subsampling_factor"
    if not path.exists():
        return read_decoding_scales(model_dir).frame_subsampling
    if not (factor := read_number(path)):
        raise SenoneError(f"{path}: the frame subsampling factor must be at least 1, got 0")
    return factor


def _parse_positive_number(text: str, location: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise SenoneError(f"{location}: the frame shift must be a positive number, got '{text}'")
    return value
