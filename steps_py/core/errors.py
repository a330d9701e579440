"""The exception that is reported as a message, without a traceback."""

import os
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

LOG_REFERENCE = "\nThe log is "


class SenoneError(Exception):
    """An error in the user's input or environment. The message names its location and cause."""

    def __str__(self) -> str:
        """Return the message, without its log reference if the log file no longer exists."""
        message, separator, log = super().__str__().rpartition(LOG_REFERENCE)
        return message if separator and not os.path.exists(log) else super().__str__()


def require_files(directory: Path, role: str, *names: str) -> None:
    """Raise SenoneError unless `directory` exists and contains all of `names`.

    `role` describes the directory in the message, such as "an alignment directory".
    """
    if not directory.is_dir():
        raise SenoneError(f"{directory} should be {role}, but there is no such directory")
    missing_names = [name for name in names if not (directory / name).exists()]
    if missing_names:
        raise SenoneError(f"{directory} should be {role}, but it has no {', '.join(missing_names)}")


def format_suggestion(invalid_name: str, valid_names: Collection[str]) -> str:
    """Return a hint with the closest match to `invalid_name`, or else all of `valid_names`."""
    close_matches = get_close_matches(invalid_name, valid_names, n=1, cutoff=0.7)
    return (
        f"did you mean {close_matches[0]}?"
        if close_matches
        else f"choose from {', '.join(valid_names)}"
    )
