from pathlib import Path

import pytest
import soundfile
import soxr

from steps_py.core.text import read_table, write_table
from steps_py.data.datadir import Utterance, write_data_dir
from tests.support import call_senone, run_failing_command


@pytest.fixture
def recordings(work_directory):
    """Return the audio paths of eight utterances of one speaker."""
    return list(map(Path, read_table(work_directory / "data/train/wav.scp").values()))[:8]


def write_sets(directory, train, test):
    """Write `train` and `test`, lists of (audio, interval). Return the arguments of check-leaks."""
    for name, rows in {"train": train, "test": test}.items():
        utterances = [
            Utterance(f"{name}{index}", name, audio, "", interval)
            for index, (audio, interval) in enumerate(rows)
        ]
        write_data_dir(directory / name, utterances)
    return "check-leaks", directory / "train", directory / "test", directory / "check"


@pytest.mark.parametrize(
    ("suffix", "rate", "gain", "trimmed_samples"),
    [("flac", 16000, 1, 0), ("mp3", 44100, 1, 0), ("ogg", 16000, 1, 0), ("wav", 8000, -0.3, 3001)],
)
def test_copy_of_training_audio_is_rejected(
    recordings, tmp_path, capsys, suffix, rate, gain, trimmed_samples
):
    samples = gain * soundfile.read(recordings[1])[0][trimmed_samples:]
    soundfile.write(copy := tmp_path / f"copy.{suffix}", soxr.resample(samples, 16000, rate), rate)
    rows = [(path, None) for path in [*recordings, copy]]
    message = run_failing_command(capsys, *write_sets(tmp_path, rows[:4], rows[4:]))
    assert "1 of 5 utterances" in message
    assert f"test4 ({copy}) = train1" in message


def test_dev_and_test_share_audio_only_as_one_set(recordings, tmp_path, capsys):
    rows = [(path, None) for path in recordings]
    command, train, test, output = write_sets(tmp_path, rows[:4], rows[4:])
    call_senone(command, train, test, test, output)
    dev = write_sets(tmp_path / "other", rows[4:], rows[:1])[1]
    message = run_failing_command(capsys, command, train, dev, test, output)
    assert f"4 of 4 utterances of {test} have the same audio as utterances of {dev}" in message


def test_distinct_audio_passes_and_is_checked_once(recordings, tmp_path, capsys):
    rows = [(path, None) for path in recordings]
    arguments = write_sets(tmp_path, rows[:4], rows[4:])
    call_senone(*arguments)
    call_senone(*arguments)
    assert "check-leaks is up to date" in capsys.readouterr().err
    assert "4 of 4" in run_failing_command(
        capsys, "check-leaks", *[tmp_path / "train"] * 2, tmp_path / "check"
    )


@pytest.mark.parametrize("has_audio", [True, False])
def test_overlapping_segments_are_rejected(recordings, tmp_path, capsys, has_audio):
    joined = [sample for path in recordings[:4] for sample in soundfile.read(path)[0]]
    soundfile.write(audio := tmp_path / "long.wav", joined, 16000)
    test = [(audio, (1.9, 3)), (audio, (4.3, 7))]  # The first overlaps only by its padding.
    arguments = write_sets(tmp_path, [(audio, (0, 2)), (audio, (3, 5))], test)
    for name in () if has_audio else ("train", "test"):
        call_senone("make-feats", tmp_path / name, tmp_path / name)
        (tmp_path / name / "wav.scp").unlink()
    message = run_failing_command(capsys, *arguments)
    assert "1 of 2 utterances" in message
    assert "test1" in message


def test_features_are_compared_when_the_audio_is_missing(recordings, tmp_path, capsys):
    rows = [(path, None) for path in recordings]
    arguments = write_sets(tmp_path, rows[:4], rows[:2:-1])
    for name in ("train", "test"):  # Dither and compression make the two copies differ.
        call_senone("make-feats", "--nj=1", tmp_path / name, tmp_path / name)
        paths = read_table(tmp_path / name / "wav.scp")
        write_table(tmp_path / name / "wav.scp", {key: f"/missing/{key}.wav" for key in paths})
    assert "1 of 5 utterances" in run_failing_command(capsys, *arguments)
