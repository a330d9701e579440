"""Pronunciation lexicons, in Kaldi's or CMUdict's format."""

import re
from pathlib import Path
from typing import NamedTuple

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_numbered_lines, read_table

RESERVED_WORDS = ("<eps>", "<s>", "</s>", "#0")
SILENCE_LEXICON = "lexiconp_silprob.txt"
SILENCE_TABLE = "silprob.txt"
_MAX_PHONE_LENGTH = 5
_VARIANT_SUFFIX = re.compile(r"(?<=.)\(\d+\)$")
_FRACTION = re.compile(r"\d*\.\d+(e-?\d+)?|\d+e-\d+")


class SilenceProbabilities(NamedTuple):
    """The three silence columns of lexiconp_silprob.txt."""

    silence_after: float
    """The probability of silence after the word."""
    factor_after_silence: float = 1
    """The factor on the word's probability when silence precedes it."""
    factor_after_speech: float = 1


class Pronunciation(NamedTuple):
    word: str
    phones: tuple[str, ...]
    probability: float = 1.0
    silence: SilenceProbabilities | None = None


def read_lexicon(path: Path, verbatim: bool = False) -> list[Pronunciation]:
    """Read `word [probability] phones...` lines. Return the entries sorted and deduplicated.

    If `verbatim` is true, comments and variant suffixes such as (2) are not stripped.
    """
    entries: dict[tuple[str, tuple[str, ...]], Pronunciation] = {}
    rows = {
        number: re.split(r"\s#(?:\s|$)", line)[0].split()
        for number, line in read_numbered_lines(path)
        if verbatim or not line.startswith((";;;", "# "))
    }
    # The field "1" may be a phone. It is a probability if every row starts with a probability.
    has_probabilities = all(
        len(row) > 2 and (row[1] == "1" or _FRACTION.fullmatch(row[1])) for row in rows.values()
    )
    for number, (word, *fields) in rows.items():
        word = word if verbatim else _VARIANT_SUFFIX.sub("", word)
        location = f"{path}, line {number}: {word}"
        number_count = _count_numeric_fields(path, fields) or int(has_probabilities)
        phones = tuple(fields[number_count:])
        if not phones:
            raise SenoneError(f"{location} has no phones")
        if any(phone.startswith("#") or phone == "<eps>" for phone in phones):
            raise SenoneError(
                f"{location} has a phone that is <eps> or starts with #; Kaldi reserves these"
            )
        probability, *silence = _parse_positive_numbers(fields[:number_count], location) or [1.0]
        if probability > 1:
            raise SenoneError(
                f"{location}: pronunciation probability must be at most 1, got {probability}"
            )
        if silence and silence[0] >= 1:
            raise SenoneError(
                f"{location}: silence probability must be less than 1, got {silence[0]}"
            )
        if word not in RESERVED_WORDS:
            entry = Pronunciation(
                word, phones, probability, SilenceProbabilities(*silence) if silence else None
            )
            entries.setdefault((word, phones), entry)
    if not entries:
        raise SenoneError(f"{path} has no pronunciations")
    _check_no_header(path, list(entries.values()))
    return [entries[key] for key in sorted(entries)]


def _check_no_header(path: Path, entries: list[Pronunciation]) -> None:
    """Raise SenoneError if the first entry is a header line, whose fields would become phones."""
    first, *other_entries = entries
    is_prose = first.word[0].isalpha() and max(map(len, first.phones)) > _MAX_PHONE_LENGTH
    other_phones = {phone for entry in other_entries for phone in entry.phones}
    is_prose = is_prose and max(map(len, other_phones), default=99) <= _MAX_PHONE_LENGTH
    if (
        (is_prose or first.word.lower() == "word")
        and other_phones
        and not other_phones & {*first.phones}
    ):
        raise SenoneError(
            f"{path} starts with '{first.word} {' '.join(first.phones)}', which appears to be "
            "a header; remove it, or move it to a later line if it is a word"
        )


def read_sentence_silence(lexicon: Path) -> SilenceProbabilities | None:
    """Return the sentence-boundary values of silprob.txt, or None for a lexicon without them."""
    if lexicon.name != SILENCE_LEXICON:
        return None
    path = lexicon.with_name(SILENCE_TABLE)
    fields = [read_table(path).get(name, "") for name in ("<s>", "</s>_s", "</s>_n")]
    return SilenceProbabilities(*_parse_positive_numbers(fields, str(path)))


def _count_numeric_fields(path: Path, fields: list[str]) -> int:
    """Return how many of `fields` precede the phones.

    Kaldi's file names determine the count. In other files, an integer may be a phone, and only a
    decimal fraction is a probability.
    """
    counts_by_file_name = {SILENCE_LEXICON: 4, "lexiconp.txt": 1}
    return counts_by_file_name.get(path.name, int(bool(fields and _FRACTION.fullmatch(fields[0]))))


def _parse_positive_numbers(fields: list[str], location: str) -> list[float]:
    try:
        numbers = list(map(float, fields))
    except ValueError:
        numbers = [0]
    if not all(number > 0 for number in numbers):
        raise SenoneError(
            f"{location} needs probabilities and factors greater than 0, got '{' '.join(fields)}'"
        )
    return numbers
