"""Measures the recall of words that are in no training text and no lexicon."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import kaldialign

from steps_py.core.text import read_numbered_lines, read_table
from steps_py.scoring.decode_names import find_decodes
from steps_py.scoring.layout import REFERENCE
from steps_py.scoring.weights import choose_weights

_EXAMPLE_COUNT = 8


def format_recall_lines(text_paths: Sequence[Path], model_dir: Path) -> Iterator[str]:
    """Yield a title and, for each set, the recall of the words that `text_paths` lack."""
    known_words = {
        word.casefold()
        for path in text_paths
        for _, line in read_numbered_lines(path)
        for word in line.split()
    }
    yield f"Words that are in no training text and no lexicon, as {model_dir} recognises them"
    yield ""
    for set_name, decode_dir in find_decodes(model_dir)[""].items():
        weights = choose_weights(decode_dir).source_weights
        path = decode_dir / (weights.hypothesis_file if weights else "hyp.txt")
        hypotheses = read_table(path if path.exists() else decode_dir / "hyp.txt")
        pairs = [
            (reference_word, hypothesis_word)
            for utterance, text in read_table(decode_dir / REFERENCE).items()
            for reference_word, hypothesis_word in kaldialign.align(
                text.split(), hypotheses[utterance].split(), ""
            )
            if reference_word and reference_word.casefold() not in known_words
        ]
        correct_words = [pair[0] for pair in pairs if pair[0] == pair[1]]
        examples = ", ".join(list(dict.fromkeys(correct_words))[:_EXAMPLE_COUNT])
        suffix = f", such as {examples}" if examples else ""
        yield f"{set_name}: {len(correct_words)} of {len(pairs)}{suffix}"
