"""The result types of recognition."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    text: str
    start_time: float
    """In seconds from the start of the audio."""
    end_time: float
    confidence: float
    """The word's lattice posterior, from 0 to 1. It is not calibrated."""


@dataclass(frozen=True)
class Transcription:
    words: tuple[Word, ...] = ()

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)
