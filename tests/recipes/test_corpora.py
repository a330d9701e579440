"""Data preparation, on made-up trees in the publishers' layouts."""

import hashlib
import shutil

import pytest

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_table, write_lines
from steps_py.data.corpora.preparation import download_and_extract
from tests.support import run_senone, serve_directory


def test_an4_assigns_every_seventh_speaker_to_dev(tmp_path):
    corpus = tmp_path / "an4"
    for part, speakers in {"train": "abcdefghijkl", "test": "z"}.items():
        ids = [f"{part}/{speaker}/an1-{speaker}-b" for speaker in speakers]
        write_lines(corpus / f"etc/an4_{part}.fileids", ids)
        write_lines(
            corpus / f"etc/an4_{part}.transcription", (f"<s> GO </s> (an1-{s}-b)" for s in speakers)
        )
        for name in [*(f"wav/{name}.wav" for name in ids), "etc/an4.dic", "etc/an4.lm"]:
            write_lines(corpus / name, [])
    run_senone("run", "an4", "--corpus", "an4", "--stop-stage", 0, cwd=tmp_path)
    data = tmp_path / "work/an4/data"
    assert read_table(data / "dev/text") == {"d-an1-d-b": "GO", "k-an1-k-b": "GO"}
    assert read_table(data / "test/wav.scp") == {
        "z-an1-z-b": str(corpus / "wav/test/z/an1-z-b.wav")
    }
    assert len(read_table(data / "train/spk2utt")) == 10


def test_librispeech_joins_the_named_subsets(tmp_path):
    for reader, subset in enumerate(
        ["train-clean-5", "train-clean-100", "dev-clean", "test-clean"]
    ):
        chapter = tmp_path / f"LibriSpeech/{subset}/{reader}/7"
        write_lines(chapter / f"{reader}-7.trans.txt", [f"{reader}-7-0000 HELLO THERE"])
        (chapter / f"{reader}-7-0000.flac").touch()
    (tmp_path / "given").touch()
    arguments = [
        "run",
        "librispeech",
        "--corpus=LibriSpeech",
        "--lexicon=given",
        "--lm=given",
        "--stop-stage=0",
    ]
    run_senone(*arguments, "--train-sets=train-clean-5,train-clean-100", cwd=tmp_path)
    speakers = read_table(tmp_path / "work/librispeech/data/train/utt2spk")
    assert speakers == {"0-7-0000": "0", "1-7-0000": "1"}
    failed = run_senone(*arguments, "--dev-sets=dev-other", cwd=tmp_path, check=False)
    assert b"has no subdirectory dev-other" in failed.stderr


def test_download_verifies_checksum_and_extracts_archive(tmp_path, monkeypatch):
    monkeypatch.setenv("SENONE_CACHE", str(tmp_path / "cache"))
    write_lines(tmp_path / "source/Corpus/README", ["hello"])
    shutil.make_archive(tmp_path / "served/corpus", "gztar", tmp_path / "source", "Corpus")
    md5 = hashlib.md5((tmp_path / "served/corpus.tar.gz").read_bytes()).hexdigest()
    with serve_directory(tmp_path / "served") as url:
        with pytest.raises(SenoneError, match=r"(?s)does not match.*--corpus"):
            download_and_extract(f"{url}/corpus.tar.gz", "corpus", "md5:" + "0" * 32)
        directory = download_and_extract(f"{url}/corpus.tar.gz", "corpus", f"md5:{md5}")
    assert (directory / "README").read_text() == "hello\n"
