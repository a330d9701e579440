"""Finds the sentences of a scored set that occur in the text of a language model."""

import hashlib
import json
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from steps_py.core.machine import get_cache_directory
from steps_py.core.text import read_lines
from steps_py.lang.subwords import CONTINUED
from steps_py.records.record import replace_text

_MIN_CACHED_BYTES = 250_000
_CACHE_FORMAT = 1


def normalise_sentence(text: str) -> str:
    """Remove differences of letter case, Unicode form, subword pieces and sentence markers.

    >>> normalise_sentence("<s> Walk@@ ing  HOME </s>")
    'walking home'
    """
    text = unicodedata.normalize("NFC", text.casefold()).replace(f"{CONTINUED} ", "")
    return " ".join(text.replace("<s>", " ").replace("</s>", " ").split())


def find_sentences_in_text(sentences: Collection[str], text_path: Path, digest: str) -> set[str]:
    """Return those of the normalised `sentences` that are lines of `text_path`.

    For a large text, the result is cached in the user's cache directory under `digest`, the text's
    recorded digest. A text that was deleted before it was searched has no matches.
    """
    key = json.dumps([_CACHE_FORMAT, digest, sorted(sentences)]).encode()
    cache_path = get_cache_directory() / "lm_overlap" / hashlib.sha256(key).hexdigest()
    with suppress(OSError, ValueError, TypeError):
        return set(json.loads(cache_path.read_bytes()))
    if not text_path.is_file():
        return set()
    matches = set()
    for sentence in map(normalise_sentence, read_lines(text_path)):
        first_word, _, remainder = sentence.partition(" ")
        if sentence in sentences:
            matches.add(sentence)
        # A line copied from a data directory's `text` starts with its utterance id.
        elif remainder in sentences and not first_word.replace("'", "").isalpha():
            matches.add(remainder)
    if text_path.stat().st_size >= _MIN_CACHED_BYTES:
        with suppress(OSError):
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            replace_text(cache_path, json.dumps(sorted(matches)))
    return matches
