"""Rescoring requires the lang directory that produced the lattices, and preserves all of them."""

import shutil

import pytest

from steps_py.core.text import read_table, write_lines
from steps_py.decode.lattices import list_decoded_utterances
from steps_py.lang import arpa
from steps_py.lang.ngram import estimate_arpa
from tests.support import call_senone, read_wer, run_failing_command


@pytest.fixture(scope="module")
def const_arpa_dir(work_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("const_arpa")
    call_senone(
        "const-arpa",
        work_directory / "data/local/lm/lm.arpa",
        work_directory / "data/lang",
        directory,
    )
    return directory


@pytest.fixture(scope="module")
def retrained_lang(work_directory, tmp_path_factory):
    """Return a lang directory with the demo's words, and a bigram of part of its LM text."""
    directory = tmp_path_factory.mktemp("retrained_lang")
    sentences = (work_directory / "data/local/lm_text.txt").read_text().splitlines()[:200]
    write_lines(directory / "arpa", estimate_arpa(map(str.split, sentences), 2))
    lexicon = work_directory / "data/local/lexicon.txt"
    call_senone("prepare-lang", lexicon, directory / "arpa", directory / "lang")
    return directory / "lang"


def copy_without_records(model_dir, destination):
    """Copy `model_dir` to `destination` without step records, and return its decode_dev."""
    ignore = shutil.ignore_patterns(".senone", "graph", "decode_test")
    return shutil.copytree(model_dir, destination, ignore=ignore) / "decode_dev"


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("model", ["tri1", "dnn_joint", "dnn_crf"])
def test_only_the_lang_of_the_lattices_is_accepted(
    work_directory, tmp_path, capsys, const_arpa_dir, retrained_lang, model, has_records
):
    own_lang, other_lang = work_directory / "data/lang", work_directory / "exp/dnn_joint/lang"
    if model == "dnn_joint":
        own_lang, other_lang = other_lang, own_lang
    decode_dir = work_directory / "exp" / model / "decode_dev"
    if not has_records:
        # Only costs are compared, and joint training on the small demo may not change them.
        other_lang = retrained_lang
        decode_dir = copy_without_records(decode_dir.parent, tmp_path / "model")
    paths = (const_arpa_dir, decode_dir, tmp_path / "rescored")
    assert "is not the lang directory that made" in run_failing_command(
        capsys, "rescore", other_lang, *paths
    )
    call_senone("rescore", own_lang, *paths)
    message = run_failing_command(
        capsys, "rescore", own_lang, const_arpa_dir, paths[-1], tmp_path / "twice"
    )
    assert "rescored already" in message


def test_arpa_without_some_lexicon_words_keeps_all_lattices(
    work_directory, tmp_path, capsys, monkeypatch
):
    lang, decode_dir, removed = (
        work_directory / "data/lang",
        work_directory / "exp/dnn/decode_dev",
        {"red", "for", "john"},
    )
    assert removed <= {*" ".join(read_table(work_directory / "data/dev/text").values()).split()}
    sentences = map(str.split, (work_directory / "data/local/lm_text.txt").read_text().splitlines())
    filtered = ([word for word in words if word not in removed] for words in sentences)
    write_lines(tmp_path / "arpa", estimate_arpa(filter(None, filtered), 3))
    call_senone("const-arpa", tmp_path / "arpa", lang, tmp_path / "lm")
    call_senone("rescore", lang, tmp_path / "lm", decode_dir, tmp_path / "rescored")
    call_senone("score", work_directory / "data/dev", lang, tmp_path / "rescored")
    assert list_decoded_utterances(tmp_path / "rescored") == list_decoded_utterances(decode_dir)
    assert removed <= {*" ".join(read_table(tmp_path / "rescored/hyp.txt").values()).split()}
    assert read_wer(tmp_path / "rescored") < read_wer(decode_dir) + 5

    # As Kaldi's build_const_arpa_lm.sh and release 0.4.0 convert it.
    monkeypatch.setattr(arpa, "_make_missing_unigrams", lambda *_: [])
    call_senone("const-arpa", tmp_path / "arpa", lang, tmp_path / "incomplete")
    message = run_failing_command(
        capsys, "rescore", lang, tmp_path / "incomplete", decode_dir, tmp_path / "x"
    )
    assert "of 48 lattices" in message
