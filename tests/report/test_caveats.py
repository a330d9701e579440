"""Error rates are marked where speakers, utterances or sentences leak from training."""

import re
import shutil

import pytest

from steps_py.core.text import read_table, write_lines, write_table
from steps_py.data.datadir import DataDir
from steps_py.report import lm_overlap
from tests.support import call_senone


def parse_dev_marks(output):
    return re.search(r"^model +[\d.]+(\S*)", output, re.M)[1]


def decode_subset(work_directory, data_dir, graph_dir, root):
    """Decode six utterances of `data_dir`, as root/data, into root/exp/model/decode_dev."""
    data = DataDir(data_dir)
    data.write_subset(data.utterances_with_features[:6], root / "data")
    decode_dir = root / "exp/model/decode_dev"
    call_senone(
        "decode",
        "--nj=1",
        "--srcdir",
        work_directory / "exp/tri1",
        graph_dir,
        root / "data",
        decode_dir,
    )
    return decode_dir


def test_demo_results_have_no_caveat_marks(work_directory, read_stdout):
    assert not re.search(r"\d[*^!?+=#]", read_stdout("results", work_directory / "exp"))


def test_training_utterances_are_marked_in_every_output(work_directory, tmp_path, read_stdout):
    decode_dir = decode_subset(
        work_directory, work_directory / "data/train", work_directory / "exp/tri1/graph", tmp_path
    )
    output = read_stdout("results", "--write-to", tmp_path, tmp_path / "exp")
    assert parse_dev_marks(output) == "+="
    comparison = read_stdout("compare", decode_dir, decode_dir)
    for text in (output, comparison, (tmp_path / "report.html").read_text()):
        assert re.search(r"\d\.\d\d\+=", text)
        assert "= dev: 6 of 6 utterances are training utterances." in text


def test_shared_and_unknown_speakers_are_marked(work_directory, tmp_path, read_stdout):
    graph_dir, data_dir = work_directory / "exp/tri1/graph", tmp_path / "data"
    decode_dir = decode_subset(work_directory, work_directory / "data/dev", graph_dir, tmp_path)
    assert parse_dev_marks(read_stdout("results", tmp_path / "exp")) == ""

    def score_with_speakers(name, speaker_of):
        write_table(tmp_path / name / "utt2spk", speaker_of)
        shutil.copy(data_dir / "text", tmp_path / name)
        call_senone("score", tmp_path / name, graph_dir, decode_dir)
        return parse_dev_marks(read_stdout("results", tmp_path / "exp"))

    utterances = list(read_table(data_dir / "text"))
    training_speaker = min(read_table(work_directory / "data/train/spk2utt"))
    assert score_with_speakers("shared", dict.fromkeys(utterances, training_speaker)) == "+"
    renumbered_speakers = dict.fromkeys(utterances, f"000007-{training_speaker}")
    assert score_with_speakers("renumbered", renumbered_speakers) == "+"
    assert score_with_speakers("unknown", {name: name for name in utterances}) == "?"


def test_speakers_unknown_file_is_found_through_derived_directories(
    work_directory, tmp_path, read_stdout
):
    data = DataDir(work_directory / "data/dev")
    data.write_subset(data.utterances_with_features[:8], tmp_path / "source")
    (tmp_path / "source/speakers_unknown").touch()
    parts = (tmp_path / "derived", tmp_path / "held_out")
    call_senone("hold-out", "--by=utterance", "--cv-percent=25", tmp_path / "source", *parts)
    (parts[0] / "speakers_unknown").unlink(missing_ok=True)
    model_dir, decode_dir = work_directory / "exp/tri1", tmp_path / "exp/model/decode_dev"
    call_senone(
        "decode", "--nj=1", "--srcdir", model_dir, model_dir / "graph", parts[0], decode_dir
    )
    assert parse_dev_marks(read_stdout("results", tmp_path / "exp")) == "?"


@pytest.mark.parametrize(("set_name", "expected_marks"), [("dev", "#"), ("train", "+=")])
def test_lm_text_is_marked_only_for_sentences_that_training_lacks(
    work_directory, tmp_path, read_stdout, set_name, expected_marks
):
    transcripts = read_table(work_directory / f"data/{set_name}/text").values()
    write_lines(tmp_path / "lm_text", [text.upper() for text in transcripts])
    lexicon = work_directory / "data/local/lexicon.txt"
    call_senone(
        "train-lm", "--order=2", "--lexicon", lexicon, tmp_path / "lm_text", tmp_path / "lm"
    )
    call_senone("prepare-lang", lexicon, tmp_path / "lm/lm.arpa", tmp_path / "lang")
    call_senone("mkgraph", tmp_path / "lang", work_directory / "exp/tri1", tmp_path / "graph")
    decode_subset(work_directory, work_directory / "data" / set_name, tmp_path / "graph", tmp_path)
    assert parse_dev_marks(read_stdout("results", tmp_path / "exp")) == expected_marks


def test_large_lm_text_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SENONE_CACHE", str(tmp_path / "cache"))
    text_path, sentences = tmp_path / "lm_text", {"walking home", "good day", "yes"}
    lines = ["<s> WALK@@ ING HOME </s>", "utt-1 good day", "oh yes", *["filler " * 100] * 400]
    write_lines(text_path, lines)
    expected = {"walking home", "good day"}
    assert lm_overlap.find_sentences_in_text(sentences, text_path, "digest") == expected
    write_lines(text_path, ["yes"])
    assert lm_overlap.find_sentences_in_text(sentences, text_path, "digest") == expected
    assert lm_overlap.find_sentences_in_text(sentences, text_path, "new digest") == {"yes"}
