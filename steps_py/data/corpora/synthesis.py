"""Synthetic speakers: flite voices with random tempo, pitch, vocal tract, channel and noise."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from steps_py.data.audio import encode_wav, read_audio
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.execution.process import capture_output, run_pipelines

SAMPLE_RATE = 16000
_PITCH_OF_VOICE = {"awb": 130, "kal16": 100, "rms": 100, "slt": 175}


def get_pronunciation(word: str) -> str:
    phones = capture_output(
        make_command("flite", "-voice", "kal16", "-ps", "-t", word, "-o", "none")
    ).split()
    return " ".join(phone.decode().upper() for phone in phones if phone != b"pau")


@dataclass(frozen=True)
class Speaker:
    voice: str
    duration_stretch: float
    pitch: float
    vocal_tract_scale: float
    """The vocal tract length factor, by which formant frequencies are divided."""
    channel: tuple[float, ...]
    """The channel's impulse response."""
    snr: float
    """The signal-to-noise ratio in dB."""

    @classmethod
    def sample_speaker(cls, speaker_index: int, rng: random.Random) -> Self:
        voice = list(_PITCH_OF_VOICE)[speaker_index % len(_PITCH_OF_VOICE)]
        return cls(
            voice,
            duration_stretch=rng.uniform(0.8, 1.15),
            pitch=_PITCH_OF_VOICE[voice] * rng.uniform(0.8, 1.3),
            vocal_tract_scale=rng.uniform(0.87, 1.13),
            channel=(1, *(rng.gauss(0, 0.4 / tap) for tap in range(1, 8))),
            snr=rng.uniform(3, 15),
        )

    def synthesise_speech(self, text: str, output_path: Path, seed: int) -> None:
        rng = np.random.default_rng(seed)
        settings = [
            *("--setf", f"duration_stretch={self.duration_stretch * rng.uniform(0.9, 1.1):.3f}"),
            *("--setf", f"int_f0_target_mean={self.pitch:.0f}"),
        ]
        run_pipelines(
            make_command("flite", "-voice", self.voice, *settings, "-t", text, "-o", output_path)
        )
        speech = np.convolve(
            read_audio(output_path, round(SAMPLE_RATE * self.vocal_tract_scale)), self.channel
        )
        # The noise spectrum differs per recording, so a speaker transform cannot compensate for it.
        noise = np.convolve(rng.standard_normal(len(speech)), rng.uniform(-0.5, 1, 6), "same")
        mixed = speech / speech.std() + noise / noise.std() * 10 ** (-self.snr / 20)
        output_path.write_bytes(
            encode_wav((0.7 * mixed / np.abs(mixed).max()).astype(np.float32), SAMPLE_RATE)
        )
