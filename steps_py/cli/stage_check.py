"""Checks a recipe's command lines in one process, where a process for each would take seconds."""

import os
import sys
from contextlib import redirect_stderr, suppress
from io import StringIO
from itertools import islice

from steps_py.cli.command import call_entry
from steps_py.cli.registry import load_entry
from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.records.step import StepStatus, enable_dry_run


def print_first_unfinished_stage() -> None:
    """Print the first out-of-date stage, or nothing if all are up to date.

    Standard input has, for each command, its stage number, its word count and its words. Each of
    these ends in a zero byte.
    """
    fields = map(os.fsdecode, sys.stdin.buffer.read().split(b"\0")[:-1])
    for stage in fields:
        command, *arguments = islice(fields, int(next(fields)))
        if not _is_up_to_date(command, arguments):
            print(stage)
            return
    log_message("The shared stages are up to date")


def _is_up_to_date(command: str, arguments: list[str]) -> bool:
    """Dry-run `command`. An error returns False, and is reported when its stage runs."""
    with suppress(SenoneError, OSError), enable_dry_run(), redirect_stderr(StringIO()):
        return call_entry(load_entry(command), command, arguments) is StepStatus.UP_TO_DATE
    return False
