import runpy

import numpy as np
import pytest
import soundfile
import soxr

from steps_py.cli.command import run_command
from steps_py.core.text import read_table, write_lines
from steps_py.data.corpora.splitting import assign_groups
from tests.support import ROOT, call_senone, run_senone

SETS = ("train", "dev", "test")


def write_clips(directory, names, seconds=0.5):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        rng = np.random.default_rng(list(name.encode()))
        soundfile.write(directory / name, 0.1 * rng.standard_normal(int(8000 * seconds)), 8000)


def prepare_corpus(directory, **manifests):
    """Run stage 0, and return a function that reads one table of each set."""
    for name, lines in manifests.items():
        write_lines(directory / f"{name}.csv", lines)
    prepare = runpy.run_path(ROOT / "egs/custom/prepare_data.py")["prepare_data"]
    assert (
        run_command(prepare, "prepare", ["--corpus", str(directory), str(directory / "data")]) == 0
    )
    return lambda table: [read_table(directory / "data" / name / table) for name in SETS]


def test_largest_speaker_is_assigned_to_train():
    sizes = {"a": 2, "b": 90, "c": 3}
    groups = [[f"{speaker}{index}" for index in range(size)] for speaker, size in sizes.items()]
    sets = assign_groups(groups, ["dev", "test"])
    assert sets["train"] == groups[1]
    assert sorted([sets["dev"], sets["test"]]) == [groups[0], groups[2]]


def test_split_start_and_end_columns_give_the_sets_and_segments(tmp_path):
    write_clips(tmp_path, ["a.wav"], seconds=4)
    rows = ["a.wav,<s> A </s>,p,train,0,1", "a.wav,B,q,Validation,1,2.5", "a.wav,C,r,test,3,4"]
    read_tables = prepare_corpus(tmp_path, all=["audio,text,speaker,split,start,end", *rows])
    assert [list(table.values()) for table in read_tables("text")] == [["A"], ["B"], ["C"]]
    times = [line.split()[1:] for table in read_tables("segments") for line in table.values()]
    assert times == [["0.0", "1.0"], ["1.0", "2.5"], ["3.0", "4.0"]]
    assert not (tmp_path / "data/test/speakers_unknown").exists()
    call_senone("validate", tmp_path / "data/dev")


def test_missing_dev_split_is_taken_from_train(tmp_path):
    write_clips(tmp_path, [f"{index}.wav" for index in range(4)])
    rows = [f"{index}.wav,W{index},s{index},{'train' if index else 'test'}" for index in range(4)]
    train, dev, test = prepare_corpus(tmp_path, all=["audio,text,speaker,split", *rows])("text")
    assert (len(train), len(dev), list(test.values())) == (2, 1, ["W0"])


def test_speaker_has_one_id_across_manifests(tmp_path):
    write_clips(tmp_path, [f"{name}.wav" for name in "abcd"])
    header, prefix = "audio,text,Speaker Name", "x" * 30
    train, dev, test = prepare_corpus(
        tmp_path,
        train=[header, f"a.wav,A,{prefix}1", "b.wav,B,Zoe"],
        dev=[header, f"c.wav,C,{prefix}2"],
        test=[header, "d.wav,D,zoe"],
    )("spk2utt")
    assert test.keys() < train.keys()
    assert not dev.keys() & train.keys()


@pytest.mark.parametrize("unit", ["directory", "recording"])
def test_corpus_without_speakers_is_divided_by_directory_or_recording(tmp_path, unit):
    if unit == "directory":
        rows = [f"{name}/{index}.wav,{name} {index},," for name in "abcd" for index in range(5)]
    else:
        rows = [f"{name}.wav,{name} {i},{i},{i + 1}" for name in "abcd" for i in range(5)]
    write_clips(tmp_path, {row.split(",")[0] for row in rows}, seconds=5)
    read_tables = prepare_corpus(tmp_path, all=["audio,text,start,end", *rows])
    assert [len({text[0] for text in t.values()}) for t in read_tables("text")] == [2, 1, 1]
    assert all(list(table) == list(table.values()) for table in read_tables("utt2spk"))
    assert read_tables("speakers_unknown") == [{}] * 3


def test_directories_that_are_labels_are_not_held_out(tmp_path):
    names = [f"{word}/{index}.wav" for word in "abcd" for index in range(5)]
    write_clips(tmp_path, names)
    train, _, _ = prepare_corpus(tmp_path, all=[f"{name},{name[0]}" for name in names])("text")
    assert set(train.values()) == set("abcd")


def test_duplicate_audio_stays_in_one_set(tmp_path):
    write_clips(tmp_path, [f"{index}.wav" for index in range(10)])
    for index in range(10):
        soundfile.write(tmp_path / f"{index}.flac", *soundfile.read(tmp_path / f"{index}.wav"))
    rows = [f"{i}.{kind},W{i},{kind}{i}" for i in range(10) for kind in ("wav", "flac")]
    texts = prepare_corpus(tmp_path, all=["audio,text,speaker", *rows])("text")
    assert [len(set(table.values())) for table in texts] == [8, 1, 1]


def test_recipe_refuses_training_audio_in_test(tmp_path):
    write_clips(tmp_path, ["train.wav", "dev.wav"])
    (tmp_path / "test.wav").write_bytes((tmp_path / "train.wav").read_bytes())
    for name in SETS:
        write_lines(tmp_path / f"{name}.csv", [f"{name}.wav,go on"])
    arguments = ("run", "custom", "--corpus=.", "--subwords=false", "--stop-stage=2", "--nj=1")
    failed = run_senone(*arguments, cwd=tmp_path, check=False)
    assert failed.returncode
    assert b"1 of 1 utterances of data/test have the same audio" in failed.stderr


def test_tsv_of_resampled_flac_trains_a_recogniser(work_directory, tmp_path):
    texts, speakers = (
        read_table(work_directory / "data/train" / name) for name in ("text", "utt2spk")
    )
    for name, path in read_table(work_directory / "data/train/wav.scp").items():
        samples, rate = soundfile.read(path)
        soundfile.write(tmp_path / f"{name} x.flac", soxr.resample(samples, rate, 22050), 22050)
    write_lines(tmp_path / "list.tsv", (f"{n} x.flac\t{texts[n]}\t{speakers[n]}" for n in texts))
    write_lines(tmp_path / "out/conf/mono.yaml", ["iterations: 12", "growing_iterations: 9"])
    write_lines(tmp_path / "out/conf/decode_mono.yaml", ["max_active: 1000", "lattice_beam: 3"])
    arguments = ("run", "custom", "--corpus=.", "--systems=mono", "--work-dir=out")
    table = run_senone(*arguments, cwd=tmp_path).stdout.decode()
    assert float(table.splitlines()[3].split()[3]) < 75
    speaker_tables = [
        read_table(tmp_path / f"out/data/{name}/spk2utt") for name in ("train", "dev", "test")
    ]
    assert [len(speakers) for speakers in speaker_tables] == [12, 2, 2]
    assert len(set().union(*speaker_tables)) == 16
