"""Checks that a data directory's features are those that a model takes."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_table
from steps_py.frontend.discovery import (
    describe_features,
    describe_model_input,
    is_network_directory,
)
from steps_py.frontend.model_stages import read_gmm_stages, read_network_stages
from steps_py.frontend.moments import Moments, read_gmm_moments, read_network_moments
from steps_py.frontend.stages import (
    UNKNOWN,
    Chain,
    Fmllr,
    Paste,
    Transform,
    UnknownFeatures,
    drop_storage,
    format_chain,
    make_pipeline,
)
from steps_py.kaldi.archive import (
    is_archive_offset,
    read_archive,
    read_matrix_at_offset,
    read_through_kaldi,
)
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.objects import Floats, read_floats
from steps_py.records.record import RECORD_DIR

_SAMPLE_SPEAKER_COUNT = 4
_SAMPLE_UTTERANCES_PER_SPEAKER = 200
_MIN_SAMPLE_FRAMES = 50
# The next three thresholds tolerate noise, unseen speakers and single utterances.
_MAX_MEAN_DISTANCE = 3.5
_MAX_DEVIATION_RATIO = 3.0
_MAX_ADJACENT_CORRELATION = 0.6
_GMM_SAMPLE_UTTERANCE_COUNT, _MIN_GMM_SAMPLE_FRAMES = 30, 500
_MAX_GMM_DEVIATION_RATIO = 2.5
_MIN_ADAPTED_FRAMES = 2000
"""Above Kaldi's --fmllr-min-count of 500 speech frames, below which it does not adapt."""
_ZERO_MEAN_DISTANCE = 0.008
"""In standard deviations. On AN4 a speaker's mean is 0.003 without fMLLR, and 0.05 with it."""


def check_features(model_directory: Path, data_directory: Path) -> None:
    """Raise SenoneError if the features of `data_directory` are not the kind that the model takes.

    Recorded chains decide. If either is unknown, the model's own statistics are compared with
    a sample of the features. Dimensions and NaN are left to the code that reads the features.
    """
    if RECORD_DIR in data_directory.parts and data_directory.parent.name == "scratch":
        return  # A job's split, which its step checked as a whole.
    expected, actual = describe_model_input(model_directory), describe_features(data_directory)
    if difference := find_difference(expected, actual):
        expected_text, actual_text = format_chain(expected), format_chain(actual)
        if expected_text != actual_text:
            difference += f". The model takes {expected_text}, but the features are {actual_text}"
        raise _make_mismatch_error(model_directory, data_directory, difference)
    if UNKNOWN not in (expected, actual):
        return
    if is_network_directory(model_directory):
        difference = _find_statistical_difference(model_directory, data_directory, expected)
    else:
        difference = _find_gmm_scale_difference(model_directory, data_directory)
    if difference:
        if expected != UNKNOWN:
            difference += f". The model takes {format_chain(expected)}"
        raise _make_mismatch_error(model_directory, data_directory, difference)


def _make_mismatch_error(model_directory: Path, data_directory: Path, cause: str) -> SenoneError:
    return SenoneError(
        f"{data_directory} has the wrong kind of features for {model_directory}: {cause}"
    )


def find_difference(expected: Chain, actual: Chain) -> str | None:
    """Describe the last stage in which the chains are known to differ, or return None."""
    stage_pairs = zip(drop_storage(expected)[::-1], drop_storage(actual)[::-1], strict=False)
    for expected_stage, stage in stage_pairs:
        if isinstance(expected_stage, UnknownFeatures) or isinstance(stage, UnknownFeatures):
            return None
        if type(stage) is not type(expected_stage):
            return f"expected {expected_stage}, got {stage}"
        if isinstance(stage, Paste) and isinstance(expected_stage, Paste):
            if difference := find_difference(expected_stage.first, stage.first):
                return difference
            continue
        identity = stage.get_identity()
        for name, expected_value in expected_stage.get_identity().items():
            if identity.get(name, expected_value) == expected_value:
                continue
            if name.startswith("--"):
                return f"expected {stage} with {name}={expected_value}, got {identity[name]}"
            if str(stage) == str(expected_stage):
                return f"the {stage} was retrained between the model and the features"
            return f"expected {expected_stage}, got {stage}"
    return None


def _find_gmm_scale_difference(gmm_directory: Path, data_directory: Path) -> str | None:
    """Compare the GMM's standard deviations with those of a sample after its feature stages."""
    try:
        pipeline = make_pipeline(read_gmm_stages(gmm_directory), data_directory)
        pipeline |= make_command("subset-feats", "ark:-", "ark:-", n=_GMM_SAMPLE_UTTERANCE_COUNT)
        entries = read_archive(pipeline, data_directory, read_floats)
        features = np.concatenate([matrix for _, matrix in entries], dtype=np.float64)
        moments = read_gmm_moments(gmm_directory / "final.mdl")
        log_ratios = np.log(np.maximum(features.std(axis=0), 1e-10) / moments.deviation)
    except (SenoneError, ValueError):  # The step's own reader names the cause.
        return None
    ratio = np.exp(np.sqrt(np.mean(log_ratios**2)))
    if len(features) >= _MIN_GMM_SAMPLE_FRAMES and ratio > _MAX_GMM_DEVIATION_RATIO:
        return f"their standard deviations differ from the GMM's by a factor of {ratio:.1f}"
    return None


def _find_statistical_difference(
    model_directory: Path, data_directory: Path, expected: Chain
) -> str | None:
    moments = read_network_moments(model_directory)
    if moments is None:
        return None
    stages = read_network_stages(model_directory)
    speaker_features = _read_sample(data_directory)
    if not speaker_features or len({matrix.shape[1] for matrix in speaker_features}) > 1:
        return None
    features = np.concatenate(speaker_features, dtype=np.float64)
    dimension = features.shape[1]
    if len(features) < _MIN_SAMPLE_FRAMES or not np.isfinite(features).all():
        return None
    # Deltas follow the static features, so the first columns of the moments are theirs.
    if len(moments.mean) < dimension or (not stages and len(moments.mean) != dimension):
        return None
    moments = Moments(moments.mean[:dimension], moments.deviation[:dimension])
    cmvn_options = stages[0].get_identity() if stages else {}
    normalises_means = cmvn_options.get("--norm-means") == "true"
    distance = moments.compute_mean_distance(features.mean(axis=0))
    if not normalises_means and distance > _MAX_MEAN_DISTANCE:
        return f"their mean is {distance:.1f} standard deviations from that of the training data"
    centred = np.concatenate([matrix - matrix.mean(axis=0) for matrix in speaker_features])
    deviation = np.maximum(centred.std(axis=0, dtype=np.float64), 1e-10)
    ratio = np.exp(np.log(deviation / moments.deviation).mean())
    if cmvn_options.get("--norm-vars") != "true" and ratio > _MAX_DEVIATION_RATIO:
        return f"their standard deviation is {ratio:.1f} times that of the training data"
    last_stage = drop_storage(expected)[-1]
    if isinstance(last_stage, Transform | Fmllr) and dimension > 1:
        standardised = centred / deviation
        correlation = np.mean(standardised[:, 1:] * standardised[:, :-1])
        if correlation > _MAX_ADJACENT_CORRELATION:
            return f"adjacent dimensions have a correlation of {correlation:.2f}, like filterbanks"
    has_offset = not normalises_means and moments.compute_mean_distance(0) > 2 * _ZERO_MEAN_DISTANCE
    is_adapted = isinstance(last_stage, Fmllr) or (expected == UNKNOWN and has_offset)
    if is_adapted and _have_zero_means(speaker_features, moments):
        return (
            "each speaker's mean is zero, as before fMLLR, unlike in the training data; "
            "give make-fmllr-feats the SAT GMM and --transform-dir"
        )
    return None


def _have_zero_means(speaker_features: list[Floats], moments: Moments) -> bool:
    origin = Moments(np.zeros_like(moments.mean), moments.deviation)
    distances = [
        origin.compute_mean_distance(matrix.mean(axis=0, dtype=np.float64))
        for matrix in speaker_features
    ]
    has_long_speaker = max(map(len, speaker_features)) >= _MIN_ADAPTED_FRAMES
    return has_long_speaker and max(distances) < _ZERO_MEAN_DISTANCE


def _read_sample(data_directory: Path) -> list[Floats]:
    """Return the concatenated features of each of a few speakers, or none if they are invalid."""
    index_path = data_directory / "feats.scp"
    if not index_path.exists():
        return []
    targets = read_table(index_path)
    speaker_targets: dict[str, dict[str, str]] = defaultdict(dict)
    for utterance, speaker in read_table(data_directory / "utt2spk").items():
        if utterance in targets and len(speaker_targets[speaker]) < _SAMPLE_UTTERANCES_PER_SPEAKER:
            speaker_targets[speaker][utterance] = targets[utterance]
    groups = sorted(speaker_targets.values(), key=len, reverse=True)
    # A speaker's mean is exact only over all of its utterances, so prefer untruncated speakers.
    groups.sort(key=lambda group: len(group) == _SAMPLE_UTTERANCES_PER_SPEAKER)
    sample = []
    try:
        for group in groups[:_SAMPLE_SPEAKER_COUNT]:
            if all(map(is_archive_offset, group.values())):
                matrices = list(map(read_matrix_at_offset, group.values()))
            else:
                matrices = [matrix for _, matrix in read_through_kaldi(group, index_path)]
            sample.append(np.concatenate([matrix for matrix in matrices if len(matrix)]))
    except (SenoneError, ValueError):  # The step's own reader names the utterance.
        return []
    return sample
