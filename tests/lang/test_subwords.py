import pytest
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.text import read_table, write_lines, write_table
from steps_py.lang.langdir import LangDir
from steps_py.lang.subwords import SubwordTokeniser
from steps_py.scoring.hypotheses import Detokeniser
from tests.support import call_senone, run_kaldi, run_senone

TEXTS = ["walking talked don't", "talking walker <noise>", "дым дымы 世界", "jumped jump f(1) #"]


@pytest.fixture(scope="module")
def lang(tmp_path_factory):
    directory = tmp_path_factory.mktemp("subwords")
    write_table(directory / "text", dict(enumerate(TEXTS)))
    write_lines(directory / "lm_text", [*TEXTS, "xylophones have letters that nobody said"])
    call_senone("make-subwords", directory, directory / "lm_text", directory / "pieces")
    call_senone("train-lm", "--order=2", directory / "pieces/lm_text.txt", directory / "lm")
    call_senone(
        "prepare-lang",
        directory / "pieces/lexicon.txt",
        directory / "lm/lm.arpa",
        directory / "lang",
    )
    return LangDir(directory / "lang")


@given(st.text("walkingtedдым世'é", min_size=1))
def test_tokenised_word_concatenates_to_original(lang, word):
    assert "".join(SubwordTokeniser(lang.path / "pieces.model")(word)).replace("@@", "") == word


def test_tokenise_and_detokenise_round_trip(lang):
    tokenise, detokeniser = SubwordTokeniser(lang.path / "pieces.model"), Detokeniser(lang.path)
    assert any(len(tokenise(text)) > len(text.split()) for text in TEXTS)
    for text in TEXTS:
        word_ids = [lang.words[piece] for piece in tokenise(text)]
        assert detokeniser.convert_ids("u", word_ids) == tuple(text.split())
    assert "x_B" not in read_table(lang.path / "phones.txt")


def test_grammar_accepts_unseen_word_as_letter_pieces(lang):
    pieces = ["j@@", "a@@", "d@@", "e"]
    arcs = [f"{n} {n + 1} {lang.words[p]} {lang.words[p]}\n" for n, p in enumerate(pieces)]
    word = run_kaldi("fstcompile", stdin="".join([*arcs, "4\n"]).encode())
    assert run_kaldi(
        "fstprint", stdin=run_kaldi("fstcompose", lang.path / "G.fst", "-", stdin=word)
    )
    assert Detokeniser(lang.path).convert_ids("u", map(lang.words.get, pieces)) == ("jade",)


def test_pieces_are_independent_of_lm_text_letter_case(tmp_path):
    write_table(tmp_path / "text", dict(enumerate(map(str.upper, TEXTS))))
    for case in (str.upper, str.lower):
        write_lines(tmp_path / "lm", map(case, map(str.upper, TEXTS)))
        call_senone("make-subwords", tmp_path, tmp_path / "lm", tmp_path / case.__name__)
    assert len({(tmp_path / case / "lm_text.txt").read_text() for case in ("upper", "lower")}) == 1


def test_lexicon_fst_has_no_word_internal_silence(work_directory):
    lang = LangDir(work_directory / "data/lang_subwords")
    word_by_id = {number: word for word, number in lang.words.items()}
    lexicon = run_kaldi("fstprint", lang.path / "L.fst").decode().splitlines()
    rows = [line.split() for line in lexicon if len(line.split()) > 3]
    silence_states = {row[1] for row in rows if row[0] == "0"} - {"1"}
    successors = {}
    for row in rows:
        successors.setdefault(row[0], []).append(row[1])
    checked_pieces = set()
    for row in rows:
        if int(row[3]) and (word := word_by_id[int(row[3])]).endswith("@@"):
            state = row[1]
            while state != "1":
                assert state not in silence_states
                (state,) = successors[state]
            checked_pieces.add(word)
    assert len(checked_pieces) > 10


def test_hypotheses_and_ctm_contain_detokenised_words(work_directory):
    model = work_directory / "exp/subword"
    assert "@@" not in (model / "decode_dev/hyp.txt").read_text()
    result = run_senone("ctm", work_directory / "data/dev", model / "graph", model / "decode_dev")
    ctm_words = [line.split()[4] for line in result.stdout.decode().splitlines()]
    assert ctm_words == [
        w for text in read_table(model / "decode_dev/hyp.txt").values() for w in text.split()
    ]


def test_new_words_counts_recognised_oov_words(tmp_path):
    for name in ("dev", "test"):
        decode = tmp_path / f"model/decode_{name}"
        write_table(decode / "scoring_kaldi/test_filt.txt", {"u": "old new newer"})
        write_table(decode / "hyp.txt", {"u": "old new knew her"})
        write_lines(decode / "wer_10_0.0", [])
    write_lines(tmp_path / "known", ["u1 old knew"])
    call_senone("new-words", tmp_path / "known", tmp_path / "model", tmp_path / "out")
    assert "dev: 1 of 2, such as new\n" in (tmp_path / "out/summary.txt").read_text()
