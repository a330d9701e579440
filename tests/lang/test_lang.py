import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.errors import SenoneError
from steps_py.core.text import write_lines
from steps_py.lang.langdir import read_symbols
from steps_py.lang.lexicon import Pronunciation, read_lexicon
from steps_py.lang.ngram import estimate_arpa
from steps_py.lang.spelling import WordNormaliser
from tests.support import call_senone, run_failing_command, run_kaldi

LEXICON = "TO T UW1\nTWO T UW1\nTOOT T UW1 T\nA AH0\nA EY1\n"
SENTENCES = [["TO", "A", "TOOT"], ["TWO", "TO"], ["A", "A"]]


def test_cmudict_format_parses_like_kaldi_format(tmp_path):
    (tmp_path / "clean").write_text(LEXICON)
    cmudict_text = "\ufeff;;; title\r\n\r\nA(2)\tEY1 # letter\r\n" + LEXICON.replace(
        "A EY1\n", "A  AH0"
    )
    (tmp_path / "messy").write_text(cmudict_text)
    assert read_lexicon(tmp_path / "messy") == read_lexicon(tmp_path / "clean")


def test_lexicon_header_line_is_rejected(tmp_path):
    (tmp_path / "lexicon").write_text("word pronunciation\n" + LEXICON)
    with pytest.raises(SenoneError, match="appears to be a header"):
        read_lexicon(tmp_path / "lexicon")


def test_pronunciation_probabilities_are_read(tmp_path):
    (tmp_path / "lexiconp.txt").write_text("A 1 AH\nA 0.25 EY\n")
    expected = [Pronunciation("A", ("AH",), 1), Pronunciation("A", ("EY",), 0.25)]
    assert read_lexicon(tmp_path / "lexiconp.txt") == expected


def test_error_names_entry_without_phones(tmp_path):
    (tmp_path / "lexicon").write_text("A AH\nB\n")
    with pytest.raises(SenoneError, match="lexicon, line 2: B has no phones"):
        read_lexicon(tmp_path / "lexicon")


def compute_log10_probability(arpa, history, word):
    rows = {tuple(row[1].split()): row for line in arpa if len(row := line.split("\t")) > 1}
    if (*history, word) in rows:
        return float(rows[(*history, word)][0])
    backoff = rows.get(history, ())[2:]
    return sum(map(float, backoff)) + compute_log10_probability(arpa, history[1:], word)


words = st.lists(st.sampled_from("abcd"), max_size=5)


@given(st.lists(words, min_size=1, max_size=9), st.integers(1, 4), words)
def test_ngram_probabilities_sum_to_one_after_any_history(sentences, order, history):
    arpa = list(estimate_arpa(sentences, order))
    vocabulary = {word for sentence in sentences for word in sentence} | {"</s>"}
    total = sum(
        10 ** compute_log10_probability(arpa, ("<s>", *history), word) for word in vocabulary
    )
    assert total == pytest.approx(1, abs=1e-4)


def test_lg_path_cost_equals_lm_cost_plus_optional_silence_cost(tmp_path):
    arpa, lang = list(estimate_arpa(SENTENCES, 2)), tmp_path / "lang"
    (tmp_path / "lexicon").write_text(LEXICON)
    write_lines(tmp_path / "arpa", ["A title that mentions \\1-grams:", *arpa])
    call_senone("prepare-lang", tmp_path / "lexicon", tmp_path / "arpa", lang)

    phones = read_symbols(lang / "phones.txt")
    phone_sequence = ["T_B", "UW1_E", "SIL", "EY1_S", "T_B", "UW1_I", "T_E"]
    text = (
        "".join(f"{n} {n + 1} {phones[p]} {phones[p]}\n" for n, p in enumerate(phone_sequence))
        + "7\n"
    )
    fst = run_kaldi("fstcompile", stdin=text.encode())
    for name in ("L.fst", "G.fst"):
        fst = run_kaldi("fsttablecompose", "-", lang / name, stdin=fst)
    best = run_kaldi("fsttopsort", stdin=run_kaldi("fstshortestpath", stdin=fst))
    rows = [
        line.split()
        for line in run_kaldi("fstprint", f"--osymbols={lang}/words.txt", stdin=best).splitlines()
    ]
    assert [row[3].decode() for row in rows if len(row) > 3 and row[3] != b"<eps>"] == SENTENCES[0]
    pairs = zip(["<s>", *SENTENCES[0]], [*SENTENCES[0], "</s>"], strict=True)
    lm_cost = -math.log(10) * sum(
        compute_log10_probability(arpa, (previous_word,), word) for previous_word, word in pairs
    )
    cost = sum(float(row[-1]) for row in rows if len(row) in (2, 5))
    assert cost == pytest.approx(lm_cost + 4 * math.log(2), abs=1e-3)


def test_grammar_is_independent_of_lexicon_letter_case(tmp_path):
    write_lines(tmp_path / "arpa", estimate_arpa(SENTENCES, 2))
    for name, lexicon in {"upper": LEXICON, "lower": LEXICON.lower()}.items():
        (tmp_path / "lexicon").write_text(lexicon)
        call_senone("prepare-lang", tmp_path / "lexicon", tmp_path / "arpa", tmp_path / name)

    def read_arc_costs(name):
        lines = run_kaldi("fstprint", tmp_path / name / "G.fst").splitlines()
        return sorted(line.split()[-1] for line in lines)

    assert read_arc_costs("lower") == read_arc_costs("upper")


def test_mixed_case_lm_is_rejected_for_single_case_lexicon(tmp_path, capsys):
    (tmp_path / "lexicon").write_text(LEXICON)
    mixed_case_sentences = [
        list(map(case, words)) for words in SENTENCES for case in (str.lower, str.title)
    ]
    write_lines(tmp_path / "arpa", estimate_arpa(mixed_case_sentences, 2))
    paths = [tmp_path / name for name in ("lexicon", "arpa", "lang")]
    assert "differ in letter case" in run_failing_command(capsys, "prepare-lang", *paths)
    write_lines(tmp_path / "text", map(" ".join, mixed_case_sentences))
    call_senone("train-lm", "--order=2", "--lexicon", paths[0], tmp_path / "text", tmp_path / "lm")
    assert (tmp_path / "lm/lm.arpa").read_text().splitlines() == [*estimate_arpa(2 * SENTENCES, 2)]


@pytest.mark.parametrize(
    ("vocabulary", "word", "expected"),
    [
        (["<unk>", "CAF\u00c9"], "cafe\u0301", "CAF\u00c9"),
        (["cafe\u0301"], "Caf\u00e9", "cafe\u0301"),
        (["<unk>", "A"], "<unk>", "<unk>"),
        (["Essen", "gehen"], "essen", "essen"),
        (["\u4e2d", "\u6587"], "Ok", "Ok"),
    ],
)
def test_normaliser_matches_vocabulary_case_and_unicode_form(vocabulary, word, expected):
    assert WordNormaliser(vocabulary)(word) == expected
