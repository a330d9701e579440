"""Normalisation of words to a vocabulary's letter case and Unicode form."""

import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path

from steps_py.core.errors import SenoneError

_MIN_SINGLE_CASE_FRACTION = 0.98


class WordNormaliser:
    """Converts words to the letter case and Unicode normalisation form of `vocabulary`.

    Case is preserved if `vocabulary` is mixed-case.
    """

    def __init__(self, vocabulary: Collection[str]) -> None:
        self._vocabulary = vocabulary
        cased = [word for word in vocabulary if word[:1].isalpha() and word != word.swapcase()]
        self._convert_case: Callable[[str], str] = str
        for convert in (str.upper, str.lower):
            if cased and sum(
                convert(word) == word for word in cased
            ) >= _MIN_SINGLE_CASE_FRACTION * len(cased):
                self._convert_case = convert
        self._is_decomposed = not unicodedata.is_normalized("NFC", " ".join(vocabulary))

    def __call__(self, word: str) -> str:
        if word in self._vocabulary:
            return word
        composed = unicodedata.normalize("NFC", self._convert_case(word))
        if self._is_decomposed and composed not in self._vocabulary:
            return unicodedata.normalize("NFD", composed)
        return composed

    def normalise_text(self, text: str) -> str:
        return " ".join(map(self, text.split()))


def check_letter_case(
    words: Collection[str], vocabulary: Collection[str], source_path: Path, vocabulary_path: Path
) -> None:
    """Raise SenoneError if most of `words` match `vocabulary` only when case-folded."""
    folded = {word.casefold() for word in vocabulary}
    shared = [word for word in words if word.casefold() in folded]
    miscased = [word for word in shared if word not in vocabulary]
    if 2 * len(miscased) > len(shared):
        raise SenoneError(
            f"{source_path} and {vocabulary_path} differ in letter case, as in {min(miscased)}"
        )
