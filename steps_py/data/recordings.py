"""The audio of a data directory's utterances, and the WAV archive that Kaldi's programs read."""

from functools import lru_cache, partial
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.core.scp_paths import decode_scp_path
from steps_py.data.audio import Samples, encode_wav, read_audio
from steps_py.data.datadir import DataDir, Segment, exceeds_recording
from steps_py.kaldi.archive import make_shell_command
from steps_py.kaldi.execution.process import capture_output


def read_recording(data: DataDir, rate: int, recording: str, channel: int | None) -> Samples:
    entry = data.read_table("wav.scp").get(recording)
    if not entry:
        raise SenoneError(f"wav.scp has no audio for {recording}")
    try:
        if entry.endswith("|"):
            return read_audio(
                BytesIO(capture_output(make_shell_command(entry[:-1]))), rate, channel
            )
        return read_audio(Path(decode_scp_path(entry)), rate, channel)
    except SenoneError as error:
        raise SenoneError(f"cannot read {entry}, the audio of {recording}: {error}") from None


def cut_segment(samples: Samples, rate: int, segment: Segment) -> Samples:
    _, start, end = segment
    return samples[int(start * rate) : int(end * rate) if end >= 0 else None]


def write_wav_archive(
    data: DataDir, rate: int, channel: int | None, snr: float | None, stream: IO[bytes]
) -> None:
    """Write each utterance as a mono WAV. A channel in `segments` overrides `channel`."""
    read_cached = lru_cache(maxsize=1)(partial(read_recording, data, rate))
    for utterance in data.utt2spk:
        segment = data.get_segment(utterance)
        samples = read_cached(segment[0], data.get_channel(utterance, channel))
        if exceeds_recording(segment, seconds := len(samples) / rate):
            raise SenoneError(
                f"segments: {utterance} extends past the end of {segment[0]}, at {seconds:.2f} s"
            )
        samples = cut_segment(samples, rate, segment)
        if not len(samples):  # Kaldi fails on an empty WAV; one sample yields no frames.
            samples = np.zeros(1, np.float32)
        if snr is not None:
            noise = np.random.default_rng(list(utterance.encode())).standard_normal(len(samples))
            samples = (samples + samples.std() * 10 ** (-snr / 20) * noise).astype(np.float32)
        stream.write(f"{utterance} ".encode() + encode_wav(samples, rate))
