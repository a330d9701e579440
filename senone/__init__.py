"""Speech recognition with a model that senone trained or imported.

recognizer = senone.load_model("bundle")
result = recognizer.transcribe_file("call.wav")
print(result.text, result.words[0].start_time, result.words[0].confidence)
"""

from typing import TYPE_CHECKING

from steps_py.api.errors import AudioError, ModelError, RecognitionError
from steps_py.api.results import Transcription, Word
from steps_py.core.errors import SenoneError

__all__ = [
    "AudioError",
    "ModelError",
    "RecognitionError",
    "Recognizer",
    "SenoneError",
    "Transcription",
    "Word",
    "load_model",
]

if TYPE_CHECKING:
    from steps_py.api.recognizer import Recognizer, load_model
else:

    def __getattr__(name: str) -> object:
        """Import the recognizer, and with it NumPy and numba, on first use."""
        if name not in __all__:
            raise AttributeError(f"module 'senone' has no attribute {name!r}")
        from steps_py.api import recognizer

        return getattr(recognizer, name)

    def __dir__() -> list[str]:
        return __all__
