"""Computes, pastes and inspects features."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from steps_py.core.config import Setting, build_config, format_flags, read_config
from steps_py.core.errors import SenoneError
from steps_py.core.text import read_text, write_lines
from steps_py.data.config import AdditiveNoiseConfig, ChannelConfig, FeatureConfig
from steps_py.data.datadir import DataDir
from steps_py.data.feature_store import derive_features, store_features
from steps_py.data.front_end import extend_front_end
from steps_py.frontend.discovery import describe_features, read_audio_stage
from steps_py.frontend.stages import Paste
from steps_py.kaldi.archive import open_matrix_writer, read_entries, read_indexed_matrices
from steps_py.kaldi.execution.jobs import Jobs
from steps_py.kaldi.execution.pipeline import Pipeline, make_command, make_senone_command
from steps_py.kaldi.execution.process import capture_output
from steps_py.kaldi.objects import read_floats

_KALDI_SAMPLE_RATE = 16000


def make_features(
    jobs: Jobs, config: FeatureConfig, data: DataDir, *noise: AdditiveNoiseConfig
) -> None:
    step = jobs.step
    settings = read_config(config.feature_config) if config.feature_config else {}
    # The config is saved with the features, so that recognition can compute the same ones.
    config_path = step.staging_directory / "conf" / f"{config.kind}.conf"
    stage = read_audio_stage(config.kind, config.feature_config)
    write_lines(config_path, stage.options or ())
    text, origin = settings.get("sample_frequency", (str(_KALDI_SAMPLE_RATE), ""))
    if not text.removesuffix(".0").isdigit():
        raise SenoneError(f"{origin} must be an integer, not '{text}'")

    # Features that are computed in place would otherwise keep the previous features' value.
    shift_path, shift = step.directory / "frame_shift", f"{stage.frame_shift:g}"
    if shift_path.exists() and read_text(shift_path) != shift:
        write_lines(step.staging_directory / shift_path.name, [shift])

    # wav-archive selects the channel, so Kaldi always receives mono audio.
    compute = stage.make_command()
    audio_flags = format_flags(*noise, ChannelConfig(parse_channel(settings)))
    job_dirs = data.split_by_speaker(jobs.config.count, step.scratch_directory, data.utt2spk)
    sources = [
        make_senone_command("wav-archive", *audio_flags, "--", job_dir, stage.sample_rate) | compute
        for job_dir in job_dirs
    ]
    store_features(
        jobs, data, sources, step.staging_directory / "data", step.directory / "data", config.kind
    )


def parse_channel(settings: Mapping[str, Setting]) -> int | None:
    """Return --channel of a feature config, or None if it is absent or Kaldi's default of -1."""
    if "channel" not in settings or settings["channel"].text == "-1":
        return None
    return build_config(ChannelConfig, settings).channel


def paste_features(jobs: Jobs, first: DataDir, second: DataDir) -> None:
    if missing := set(second.utterances_with_features) - set(first.utterances_with_features):
        raise SenoneError(f"{first.path} has no features for {min(missing)} of {second.path}")

    first.write_subset(
        second.utterances_with_features,
        normalised_directory := jobs.step.scratch_directory / "first",
    )

    def make_paste_pipeline(job_dir: Path) -> Pipeline:
        first_rspecifier, second_rspecifier = (
            f"scp:{path / 'feats.scp'}" for path in (normalised_directory, job_dir)
        )
        subset = make_command(
            "subset-feats", first_rspecifier, "ark:-", include=job_dir / "utt2spk"
        )
        return subset | Paste.make_command("ark:-", second_rspecifier)

    derive_features(jobs, second, make_paste_pipeline, jobs.step.directory / "data", "pasted")
    extend_front_end(jobs.step, second.path, (Paste(describe_features(first.path)),))


def copy_finite_features(data_directory: Path) -> None:
    """Copy an archive from standard input to standard output, or raise at a non-finite value."""
    with (
        open(sys.stdin.fileno(), "rb", closefd=False) as stream,
        open_matrix_writer("ark:-") as write_matrix,
    ):
        for utterance, features in read_entries(stream, "standard input", read_floats):
            if not np.isfinite(features).all():
                raise SenoneError(
                    f"{data_directory}: the features computed for {utterance} are NaN or infinite; "
                    "check its input features, CMVN statistics and transform"
                )
            write_matrix(utterance, features)


def count_frames(data: DataDir, utterances: Iterable[str]) -> dict[str, int]:
    with data.open_normalised_copy() as normalised_directory:
        output = capture_output(
            make_command("feat-to-len", f"scp:{normalised_directory / 'feats.scp'}", "ark,t:-")
        ).decode()
    counts = {name: int(count) for name, count in map(str.split, output.splitlines())}
    return {name: counts.get(name, 0) for name in utterances}


def read_feature_dimension(data: DataDir) -> int:
    """Return the feature dimension of `data`, from its CMVN statistics.

    Raise SenoneError if a speaker's statistics are missing, non-finite or of another shape.
    """
    statistics = dict(read_indexed_matrices(data.path / "cmvn.scp"))
    first_statistics = statistics.get(data.utt2spk[data.utterances_with_features[0]])
    for speaker in data.group_by_speaker(data.utterances_with_features):
        speaker_statistics = statistics.get(speaker)
        if speaker_statistics is None or first_statistics is None:
            raise SenoneError(f"{data.path / 'cmvn.scp'} lacks the speaker {speaker}")
        if (
            speaker_statistics.shape != first_statistics.shape
            or not np.isfinite(speaker_statistics).all()
        ):
            raise SenoneError(
                f"{data.path}: the features of {speaker} are NaN, infinite or of another "
                "dimension; `senone validate` names the utterances"
            )
    return int(statistics[speaker].shape[1]) - 1
