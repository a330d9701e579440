"""The transcripts that hypotheses are scored against."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.text import read_table
from steps_py.data.datadir import read_transcripts, strip_sentence_markers
from steps_py.lang.spelling import WordNormaliser, check_letter_case
from steps_py.scoring.wer import ErrorCounts


class References:
    """The transcripts of `data_dir`, after `word_map` and in the spelling of `graph_dir`."""

    def __init__(self, data_dir: Path, graph_dir: Path, word_map: Path | None) -> None:
        require_files(graph_dir, "a graph or lang directory", "words.txt")
        graph_words = read_table(graph_dir / "words.txt")
        self._text_path, self._word_map = (
            data_dir / "text",
            read_table(word_map) if word_map else {},
        )
        self._normalise_word = cache(WordNormaliser(graph_words))
        self._word_map = {
            self._normalise_word(word): replacement for word, replacement in self._word_map.items()
        } | self._word_map
        transcripts = read_transcripts(self._text_path)
        self.words = {
            utterance: self.map_words(text.split()) for utterance, text in transcripts.items()
        }
        if not any(self.words.values()):
            raise SenoneError(f"{self._text_path} has no words to score against")
        self.vocabulary = {word for words in self.words.values() for word in words}
        check_letter_case(self.vocabulary, graph_words, self._text_path, graph_dir / "words.txt")
        if unmatched_utterances := self.words.keys() ^ read_table(data_dir / "utt2spk").keys():
            raise SenoneError(
                f"utterance {min(unmatched_utterances)} is in only one of {self._text_path} "
                f"and utt2spk; `senone validate {data_dir}` lists all mismatches"
            )
        self.count_errors = cache(self._count_errors)

    def map_words(self, words: Iterable[str]) -> tuple[str, ...]:
        mapped_words = (
            self._word_map.get(word, self._word_map.get(self._normalise_word(word), word))
            for word in words
        )
        return tuple(
            map(self._normalise_word, strip_sentence_markers(" ".join(mapped_words)).split())
        )

    def _count_errors(self, utterance: str, hypothesis: tuple[str, ...]) -> ErrorCounts:
        if utterance not in self.words:
            raise SenoneError(f"{self._text_path} has no transcript for {utterance}")
        return ErrorCounts.count_edits(self.words[utterance], self.map_words(hypothesis))
