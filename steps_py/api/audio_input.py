"""Converts files and arrays of samples to the WAV archives that a front end reads."""

import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from io import BytesIO
from numbers import Real
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import ArrayLike

from steps_py.api.errors import AudioError, convert_errors
from steps_py.core.config import Setting
from steps_py.data.audio import encode_wav, read_audio
from steps_py.data.features import parse_channel
from steps_py.frontend.stages import AudioFeatures

AudioSource = Path | BytesIO

_MAX_CHANNEL_COUNT = 64
_SAMPLE_RATE_RANGE = range(1000, 1_000_001)
_PCM_SUBTYPES = {"int16": "PCM_16", "int32": "PCM_32"}


def encode_samples(samples: ArrayLike, sample_rate: int) -> BytesIO:
    """Return `samples`, of shape (sample_count,) or (sample_count, channel_count), as a WAV file.

    Arrays are then scaled, mixed and resampled by the same code as files.
    """
    if not isinstance(sample_rate, Real) or sample_rate not in _SAMPLE_RATE_RANGE:
        raise AudioError(
            f"sample_rate must be an integer from {_SAMPLE_RATE_RANGE[0]} to "
            f"{_SAMPLE_RATE_RANGE[-1]} Hz, got {sample_rate!r}"
        )
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AudioError(f"samples cannot be converted to an array: {error}") from error
    if array.dtype.kind != "f" and array.dtype.name not in ("int16", "int32", "int64"):
        raise AudioError(f"samples must be floats, int16 or int32, got dtype {array.dtype}")
    if array.ndim != 1 and (array.ndim != 2 or not 0 < array.shape[1] <= _MAX_CHANNEL_COUNT):
        raise AudioError(
            "samples must have shape (sample_count,) or (sample_count, channel_count), with at "
            f"most {_MAX_CHANNEL_COUNT} channels, got {array.shape}"
        )
    subtype, wav = _PCM_SUBTYPES.get(array.dtype.name, "FLOAT"), BytesIO()
    array = array.astype(np.float32 if subtype == "FLOAT" else array.dtype.name)
    soundfile.write(wav, array, int(sample_rate), subtype, format="WAV")
    return wav


def write_wav_archives(
    sources: Mapping[str, AudioSource], stages: Collection[AudioFeatures], directory: Path
) -> tuple[dict[AudioFeatures, Path], dict[str, AudioError]]:
    """Write `sources`, which are keyed by utterance id, into `directory`.

    Return the archive for each of `stages`, and the error of each source that was omitted.
    """
    formats = {stage: (stage.sample_rate, _get_channel(stage)) for stage in stages}
    paths = {key: directory / f"audio_{key[0]}_{key[1]}.ark" for key in formats.values()}
    errors = {}
    with ExitStack() as files:
        archives = {key: files.enter_context(path.open("wb")) for key, path in paths.items()}
        for utterance, source in sources.items():
            try:
                wavs = {key: _convert_to_wav(source, *key) for key in archives}
            except AudioError as error:
                errors[utterance] = error
                continue
            for key, archive in archives.items():
                archive.writelines([f"{utterance} ".encode(), wavs[key]])
    return {stage: paths[key] for stage, key in formats.items()}, errors


def _get_channel(stage: AudioFeatures) -> int | None:
    return parse_channel({"channel": Setting(stage.get_option("channel", "-1"), "--channel")})


def _convert_to_wav(source: AudioSource, sample_rate: int, channel: int | None) -> bytes:
    if isinstance(source, BytesIO):
        name = "the samples"
        source.seek(0)
    else:
        name = str(source) if str(source).isprintable() else repr(os.fspath(source))
    with convert_errors(AudioError, f"cannot read {name}: "):
        samples = read_audio(source, sample_rate, channel)
    # Kaldi fails on an empty WAV, but computes no frames from one sample.
    return encode_wav(samples if len(samples) else np.zeros(1, np.float32), sample_rate)
