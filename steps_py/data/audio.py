"""Reads audio in any format that libsndfile supports, as validated mono samples."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BytesIO
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from steps_py.core.errors import SenoneError
from steps_py.data.containers import get_declared_size, lacks_end_marker, repair_streamed_wav
from steps_py.data.datadir import Utterance

Samples = NDArray[np.float32]

AUDIO_SUFFIXES = frozenset(
    {f".{name.lower()}" for name in soundfile.available_formats() if name != "RAW"}
    | {".aif", ".aifc", ".oga", ".opus", ".snd", ".sph"}
)
"""A .raw file is excluded because it does not declare its sample rate."""

_PCM16_SCALE = 32768
_MAX_FLOAT_OVERSHOOT = 32
"""Float samples with a higher peak are on an integer scale."""
_INVERTED_CORRELATION = -0.3
_SIZE_TOLERANCE_BYTES = 1024
"""Some programs count the header as data."""
_PIPE_SIZE_TOLERANCE = 0.1
"""A program that writes to a pipe may declare an estimated size."""
_UNKNOWN_FRAME_COUNT = 2**62
# For rare formats, the declared frame count is taken from libsndfile's log.
_LOGGED_FRAME_COUNTS = {
    "AVR": r"Frames *: (\d+)",
    "MPC2K": r"Frames *: (\d+)",
    "MAT4": r"Cols *: (\d+)",
    "MAT5": r"Cols *: (\d+)",
    "WVE": r"Data length (\d+)",
}


def read_audio(source: Path | BytesIO, rate: int, channel: int | None = None) -> Samples:
    """Return mono samples at `rate` Hz, with a full scale of 1.

    `channel` is a 0-based index; None mixes all channels. A path is only ever opened as a file.
    The SenoneError for unreadable or truncated audio gives the cause; callers add the name.
    """
    with _open_audio(source) as file:
        if channel is not None and not 0 <= channel < file.channels:
            raise SenoneError(
                f"channel {channel} was requested, but it has {file.channels} (numbered from 0)"
            )
        frames: Samples = file.read(file.frames, dtype="float32", always_2d=True)
        if not np.isfinite(frames).all():
            raise SenoneError("the audio has samples that are NaN or infinite")
        if file.subtype in ("FLOAT", "DOUBLE"):
            frames /= _infer_full_scale(frames)
        mono = _mix_channels(frames) if channel is None else frames[:, channel].copy()
        return mono if file.samplerate == rate else soxr.resample(mono, file.samplerate, rate)


def read_audio_duration(path: Path) -> float:
    """Return the duration, after the same check for truncation as in `read_audio`."""
    with _open_audio(path) as file:
        return float(file.frames / file.samplerate)


@contextmanager
def _open_audio(source: Path | BytesIO) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(_check_container(source)) as file:
            _check_frame_count(file)
            yield file
    except FileNotFoundError:
        raise SenoneError("no such file") from None
    except OSError as error:
        raise SenoneError(error.strerror) from None
    except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: a .raw file has no rate.
        raise SenoneError(getattr(error, "error_string", error)) from None


def _check_container(source: Path | BytesIO) -> bytes | BytesIO:
    """Return the path or buffer for libsndfile, or raise SenoneError if `source` is truncated."""
    if isinstance(source, Path) and not (source.is_file() and source.stat().st_size):
        source = BytesIO(source.read_bytes())  # Neither an empty file nor a FIFO can be mapped.
    with _map_file(source) if isinstance(source, Path) else nullcontext(source.getvalue()) as data:
        declared_size = get_declared_size(data) or 0
        tolerance = _PIPE_SIZE_TOLERANCE * declared_size * isinstance(source, BytesIO)
        if len(data) < declared_size - max(tolerance, _SIZE_TOLERANCE_BYTES):
            raise SenoneError(
                f"the file has {len(data)} bytes, but its header declares {declared_size}; "
                "the file is truncated"
            )
        if lacks_end_marker(data):
            raise SenoneError("the Ogg stream has no final page; the file is truncated")
        if repaired := repair_streamed_wav(data):
            return BytesIO(repaired)
    # Bytes allow names that are not UTF-8, and an absolute path keeps "-" from meaning stdin.
    return os.fsencode(source.absolute()) if isinstance(source, Path) else source


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _check_frame_count(file: soundfile.SoundFile) -> None:
    """Raise SenoneError if `file` has fewer frames than its header declares."""
    if file.frames >= _UNKNOWN_FRAME_COUNT:
        raise SenoneError("the header declares no frame count; re-encode to a seekable file")
    if file.format in ("FLAC", "SDS") and file.frames:
        try:
            file.seek(file.frames - 1)
            is_truncated = not len(file.read(1))
            file.seek(0)
        except soundfile.LibsndfileError:
            is_truncated = True
    elif pattern := _LOGGED_FRAME_COUNTS.get(file.format):
        is_truncated = any(
            int(count) > file.frames for count in re.findall(pattern, file.extra_info)
        )
    else:
        is_truncated = file.format == "VOC" and "a truncated file" in file.extra_info
    if is_truncated:
        raise SenoneError("fewer samples than the header declares; the file is truncated")


def _infer_full_scale(frames: Samples) -> float:
    """Return the divisor that brings float samples into [-1, 1], so that none is clipped."""
    peak = float(np.abs(frames).max(initial=0))
    if peak <= 1:
        return 1
    is_integer_scale = peak > _MAX_FLOAT_OVERSHOOT or np.array_equal(frames, np.rint(frames))
    return max(peak, _PCM16_SCALE) if is_integer_scale else peak


def _mix_channels(frames: Samples) -> Samples:
    """Average the channels, after negating those whose polarity opposes the loudest one's."""
    if frames.shape[1] > 1 and len(frames):
        centred = frames - frames.mean(axis=0, dtype=np.float64).astype(np.float32)
        covariance = centred.T @ centred
        norms = np.sqrt(covariance.diagonal())
        loudest = norms.argmax()
        frames[:, covariance[loudest] < _INVERTED_CORRELATION * norms * norms[loudest]] *= -1
    mono: Samples = frames.mean(axis=1)
    return mono


def list_audio_files(directory: Path) -> list[Utterance]:
    """List the audio under `directory`. Ids are numeric, so no file name reaches Kaldi."""
    paths = [
        path
        for path in sorted(directory.rglob("[!.]*"))
        if path.suffix.lower().rstrip() in AUDIO_SUFFIXES and not path.is_dir()
    ]
    if not paths:
        raise SenoneError(f"{directory} contains no audio files")
    parents = dict.fromkeys(path.parent for path in paths)
    speakers = {parent: f"untranscribed{index:06}" for index, parent in enumerate(parents)}
    return [
        Utterance(f"{speakers[path.parent]}-{index:08}", speakers[path.parent], path, "")
        for index, path in enumerate(paths)
    ]


def encode_wav(samples: Samples, rate: int) -> bytes:
    """Encode `samples` as a 16-bit WAV file."""
    pcm = np.rint(samples * _PCM16_SCALE).clip(-_PCM16_SCALE, _PCM16_SCALE - 1).astype(np.int16)
    wav = BytesIO()
    soundfile.write(wav, pcm, rate, format="WAV")
    return wav.getvalue()
