"""The exceptions that `load_model` and `Recognizer` raise."""

from collections.abc import Iterator
from contextlib import contextmanager

from steps_py.core.errors import SenoneError


class ModelError(SenoneError):
    """A model cannot be loaded: it is incomplete, corrupt, inconsistent or not trusted."""


class AudioError(SenoneError):
    """An audio file or an array of samples is unreadable or invalid."""


class RecognitionError(SenoneError):
    """Feature extraction, the network or the search failed on valid audio."""


@contextmanager
def convert_errors(error_type: type[SenoneError], prefix: str = "") -> Iterator[None]:
    """Reraise a SenoneError or an OSError as `error_type`, with `prefix` before its message."""
    try:
        yield
    except (SenoneError, OSError) as error:
        raise error_type(f"{prefix}{error}") from error
