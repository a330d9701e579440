import math

import pytest

from steps_py.core.text import read_table, write_lines
from steps_py.kaldi.lattice import read_lattices
from steps_py.lang.langdir import read_symbols
from steps_py.lang.lexicon import read_lexicon, read_sentence_silence
from steps_py.lang.ngram import estimate_arpa
from tests.support import call_senone, read_wer, run_kaldi


def rescore_and_score(work_directory, tmp_path, arpa):
    call_senone("const-arpa", arpa, work_directory / "data/lang", tmp_path / "big")
    call_senone(
        "rescore",
        work_directory / "data/lang",
        tmp_path / "big",
        work_directory / "exp/tri1/decode_dev",
        tmp_path / "new",
    )
    call_senone(
        "score",
        "--min-lmwt=2",
        work_directory / "data/dev",
        work_directory / "data/lang",
        tmp_path / "new",
    )
    return tmp_path / "new"


def test_rescoring_with_first_pass_lm_preserves_hypotheses(work_directory, tmp_path):
    result = rescore_and_score(work_directory, tmp_path, work_directory / "data/local/lm/lm.arpa")
    assert read_table(result / "hyp.txt") == read_table(
        work_directory / "exp/tri1/decode_dev/hyp.txt"
    )


def test_rescoring_with_oracle_lm_lowers_wer(work_directory, tmp_path):
    sentences = (work_directory / "data/local/lm_text.txt").read_text().splitlines()[:300]
    sentences += [*read_table(work_directory / "data/dev/text").values(), "unlisted word"] * 20
    write_lines(tmp_path / "arpa", estimate_arpa(map(str.split, sentences), 3))
    result = rescore_and_score(work_directory, tmp_path, tmp_path / "arpa")
    assert read_wer(result) < 0.7 * read_wer(work_directory / "exp/tri1/decode_dev")
    assert len(dict(read_lattices(result))) == 48


def test_estimated_probabilities_match_counts_and_lexicon_fst_costs(work_directory, tmp_path):
    lexicon, estimated_lexicon = (
        work_directory / "data/local/lexicon.txt",
        tmp_path / "dict/lexiconp_silprob.txt",
    )
    (tmp_path / "lexicon").write_text(lexicon.read_text() + "red Z Z Z\n")
    input_paths = (
        work_directory / "data/train",
        work_directory / "data/lang",
        work_directory / "exp/tri3_ali",
    )
    call_senone("estimate-prons", tmp_path / "lexicon", *input_paths, estimated_lexicon.parent)
    observed_entry, unobserved_entry = (
        entry for entry in read_lexicon(estimated_lexicon) if entry.word == "red"
    )
    occurrence_count = (work_directory / "data/train/text").read_text().split().count("red")
    assert [observed_entry.probability, unobserved_entry.probability] == pytest.approx(
        [1, 1 / (occurrence_count + 1)], abs=1e-5
    )
    sentence_silence = read_sentence_silence(estimated_lexicon)
    # flite's audio has leading silence, and none between words.
    assert sentence_silence.silence_after > 0.8 > 0.3 > observed_entry.silence.silence_after

    lang = tmp_path / "lang"
    call_senone("prepare-lang", estimated_lexicon, work_directory / "data/local/lm/lm.arpa", lang)
    phones = read_symbols(lang / "phones.txt")
    path = [phones[name] for name in ("SIL", "Z_B", "Z_I", "Z_E")]
    text = "".join(f"{n} {n + 1} {phone} {phone}\n" for n, phone in enumerate(path)) + "4\n"
    fst = run_kaldi(
        "fsttablecompose", "-", lang / "L.fst", stdin=run_kaldi("fstcompile", stdin=text.encode())
    )
    cost = run_kaldi(
        "fstshortestdistance", "--reverse", stdin=run_kaldi("fsttopsort", stdin=fst)
    ).split()[1]
    factors = [
        sentence_silence.silence_after,
        unobserved_entry.silence.factor_after_silence,
        unobserved_entry.probability,
    ]
    factors += [1 - unobserved_entry.silence.silence_after, sentence_silence.factor_after_speech]
    assert float(cost) == pytest.approx(-math.log(math.prod(factors)), abs=1e-3)

    call_senone("mkgraph", lang, work_directory / "exp/tri1", tmp_path / "graph")
    call_senone(
        "decode",
        "--srcdir",
        work_directory / "exp/tri1",
        tmp_path / "graph",
        work_directory / "data/dev",
        tmp_path / "d",
    )
    assert read_wer(tmp_path / "d") < read_wer(work_directory / "exp/tri1/decode_dev") + 3
