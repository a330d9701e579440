"""BPE subword units with graphemic pronunciations, for recognition without a lexicon."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from functools import cache
from io import BytesIO
from itertools import chain
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import read_table, write_lines
from steps_py.lang.config import SubwordConfig
from steps_py.lang.ngram import read_sentences
from steps_py.lang.phones import SPOKEN_NOISE
from steps_py.lang.spelling import WordNormaliser, check_letter_case
from steps_py.records.step import Step

_MAX_WORD_LENGTH = 200
_WORDS_PER_PIECE = 2
"""Limits the piece count. With one piece per word, no unseen word could be composed."""
PIECES_MODEL = "pieces.model"
CONTINUED = "@@"
"""The suffix of every piece that is not word-final."""


def extract_letters(word: str) -> list[str]:
    """Return the graphemes that serve as the phones of `word`. A tag such as <noise> has none."""
    letters = [letter for letter in word.lower() if unicodedata.category(letter)[0] in "LMN"]
    return [] if word[0] + word[-1] in ("<>", "[]") else letters


def make_graphemic_entry(word: str) -> str:
    """Return the lexicon line of `word`, with its letters as phones."""
    return " ".join(
        [word, *(extract_letters(word.removesuffix(CONTINUED) or word) or [SPOKEN_NOISE])]
    )


class SubwordTokeniser:
    """Splits text into the pieces of a SentencePiece model."""

    def __init__(self, model: Path) -> None:
        import sentencepiece

        self._model = sentencepiece.SentencePieceProcessor(model_proto=model.read_bytes())
        self.tokenise_word = cache(self._tokenise_word)

    def _tokenise_word(self, word: str) -> list[str]:
        """Return the pieces of `word`. A piece without letters is merged with an adjacent piece."""
        pieces = [""]
        for piece in self._model.encode(word, out_type=str) if extract_letters(word) else [word]:
            if extract_letters(piece) and pieces[-1] and extract_letters(pieces[-1]):
                pieces.append(piece)
            else:
                pieces[-1] += piece
        return [piece + CONTINUED for piece in pieces[:-1]] + pieces[-1:]

    def __call__(self, text: str) -> list[str]:
        return [piece for word in text.split() for piece in self.tokenise_word(word)]


def make_subwords(step: Step, config: SubwordConfig, transcripts: Path, lm_text: Path) -> None:
    """Write the SentencePiece model, the pieces' lexicon.txt, and the tokenised `lm_text`."""
    import sentencepiece

    transcript_counts = Counter(
        word for text in read_table(transcripts).values() for word in text.split()
    )
    trained_letters = {letter for word in transcript_counts for letter in extract_letters(word)}
    normaliser = cache(WordNormaliser(transcript_counts))
    lm_counts = Counter(normaliser(w) for words in read_sentences(lm_text) for w in words)
    check_letter_case(transcript_counts, lm_counts, transcripts, lm_text)
    counts = transcript_counts + lm_counts
    if reserved_words := [word for word in counts if word.endswith(CONTINUED)]:
        raise SenoneError(
            f"the word {reserved_words[0]} ends in {CONTINUED}, the subword continuation suffix"
        )
    if not trained_letters:
        raise SenoneError(f"{transcripts} has no letters")
    model = BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(
            f"{w[:_MAX_WORD_LENGTH]}\t{n}" for w, n in counts.items() if extract_letters(w)
        ),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=len(set().union(*counts))
        + 3
        + min(config.pieces, len(counts) // _WORDS_PER_PIECE),
        hard_vocab_limit=False,
        character_coverage=1,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        split_by_unicode_script=False,
        minloglevel=2,
    )
    (step.staging_directory / PIECES_MODEL).write_bytes(model.getvalue())
    tokenise = SubwordTokeniser(step.staging_directory / PIECES_MODEL)
    # A letter that no transcript has gets no acoustic model.
    pieces = {
        piece
        for word in counts
        for piece in tokenise(word)
        if trained_letters >= set(extract_letters(piece))
    }
    # Single-letter pieces cover any word. They are added to the LM text to get a probability.
    letters = sorted(
        filter(extract_letters, set().union(*filter(extract_letters, transcript_counts)))
    )
    letter_pieces = [[letter + CONTINUED, letter] for letter in letters]
    write_lines(
        step.staging_directory / "lexicon.txt",
        map(make_graphemic_entry, sorted(pieces.union(*letter_pieces))),
    )
    skipped_count = 0

    def tokenise_sentences() -> Iterator[list[str]]:
        nonlocal skipped_count
        for words in read_sentences(lm_text):
            if pieces.issuperset(sentence := tokenise(" ".join(map(normaliser, words)))):
                yield sentence
            else:
                skipped_count += 1

    write_lines(
        step.staging_directory / "lm_text.txt",
        map(" ".join, chain(tokenise_sentences(), letter_pieces)),
    )
    if skipped_count:
        log_message(
            f"{lm_text}: {skipped_count} sentences with letters not in {transcripts} are skipped"
        )
