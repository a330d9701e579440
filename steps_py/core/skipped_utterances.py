"""Logs the utterances that a step skips, and enforces a limit on their fraction."""

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message

MAX_SKIPPED_FRACTION = 0.1


def check_skipped_utterances(
    skip_reasons: dict[str, str], utterance_count: int, context: str
) -> None:
    """Log the skipped utterances, or raise SenoneError if they exceed 10% of `utterance_count`.

    `skip_reasons` maps an utterance id to a reason, such as "has no alignment". `context` is the
    prefix of the message.
    """
    if len(skip_reasons) > MAX_SKIPPED_FRACTION * utterance_count:
        raise SenoneError(f"{context}: {format_skip_limit_error(skip_reasons, utterance_count)}")
    if skip_reasons:
        log_message(f"{context}: {_format_summary(skip_reasons, utterance_count)}")


def format_skip_limit_error(skip_reasons: dict[str, str], utterance_count: int) -> str:
    summary = _format_summary(skip_reasons, utterance_count)
    return f"{summary}. That is more than {MAX_SKIPPED_FRACTION:.0%}"


def _format_summary(skip_reasons: dict[str, str], utterance_count: int) -> str:
    utterance, reason = next(iter(skip_reasons.items()))
    return f"{len(skip_reasons)} of {utterance_count} utterances are skipped; {utterance} {reason}"
