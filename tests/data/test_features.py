import shlex
from io import BytesIO

import numpy as np
import pytest
import soundfile

from steps_py.core.text import read_table, write_table
from steps_py.data.datadir import DataDir, write_speakers
from tests.support import call_senone, parse_archive, run_failing_command, run_kaldi, run_senone

RATE = 16000


def make_tones(rate, seconds=1):
    time = np.arange(rate * seconds) / rate
    return (
        sum(np.sin(2 * np.pi * pitch * time * (1 + time / 9)) for pitch in range(90, 6000, 170))
        / 50
    )


def compute_features(tmp_path, wav_scp, utterances=None, option=""):
    (tmp_path / "mfcc.conf").write_text(f"--dither=0\n--high-freq=5000\n{option}\n")
    write_table(tmp_path / "data/wav.scp", wav_scp)
    write_speakers(tmp_path / "data", {name: name for name in utterances or wav_scp})
    call_senone("make-feats", "--feature-config", tmp_path / "mfcc.conf", *[tmp_path / "data"] * 2)
    return parse_archive(run_kaldi("copy-feats", f"scp:{tmp_path / 'data/feats.scp'}", "ark:-"))


def test_features_of_wav_flac_and_pipeline_match_compute_mfcc_feats(tmp_path):
    wav_path = tmp_path / "plain one.wav"
    soundfile.write(wav_path, make_tones(RATE), RATE)
    soundfile.write(tmp_path / "b.flac", np.column_stack([make_tones(44100)] * 2), 44100, "PCM_24")
    matrices = compute_features(
        tmp_path,
        {"a": wav_path, "b": tmp_path / "b.flac", "c": f"cat {shlex.quote(str(wav_path))} |"},
    )
    options = (f"--config={tmp_path / 'mfcc.conf'}", "scp:-", "ark:-")
    expected = parse_archive(
        run_kaldi("compute-mfcc-feats", *options, stdin=f"a {wav_path}\n".encode())
    )["a"]
    for name in "abc":
        assert np.abs(matrices[name] - expected).mean() < 0.01 * np.abs(expected).mean()


def test_segments_select_frame_ranges_of_recording(tmp_path):
    soundfile.write(tmp_path / "r.wav", make_tones(RATE, 2), RATE)
    write_table(tmp_path / "data/segments", {"a": "r 0 2", "b": "r 0.5 1.5"})
    matrices = compute_features(tmp_path, {"r": tmp_path / "r.wav"}, "ab")
    assert (len(matrices["a"]), len(matrices["b"])) == (198, 98)
    np.testing.assert_allclose(matrices["b"], matrices["a"][50:148], atol=0.5)


def test_segment_exceeding_recording_is_rejected(tmp_path, capsys):
    soundfile.write(tmp_path / "r.wav", make_tones(RATE, 2), RATE)
    write_table(tmp_path / "segments", {"a": "r 0 2.4", "b": "r 1 2.6"})
    write_table(tmp_path / "wav.scp", {"r": tmp_path / "r.wav"})
    write_speakers(tmp_path, dict.fromkeys("ab", "speaker"))
    assert "b extends past the end of r" in run_failing_command(
        capsys, "make-feats", tmp_path, tmp_path
    )


@pytest.mark.parametrize(("content", "cause"), [(None, "no such file"), (b"text", "Format not")])
def test_unreadable_audio_error_names_file_and_utterance(tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "x.wav").write_bytes(content)
    write_table(tmp_path / "data/wav.scp", {"utt": tmp_path / "x.wav"})
    write_speakers(tmp_path / "data", {"utt": "speaker"})
    message = run_failing_command(capsys, "make-feats", *[tmp_path / "data"] * 2)
    assert f"x.wav, the audio of utt: {cause}" in message
    assert not (tmp_path / "data/feats.scp").exists()


@pytest.mark.parametrize("jobs", [1, 3, 99])
def test_split_by_speaker_partitions_speakers_and_utterances(work_directory, tmp_path, jobs):
    data = DataDir(work_directory / "data/train")
    job_dirs = data.split_by_speaker(jobs, tmp_path)
    speakers = [speaker for directory in job_dirs for speaker in read_table(directory / "spk2utt")]
    assert speakers == sorted(set(data.utt2spk.values()))
    assert len(job_dirs) == min(jobs, len(speakers))
    assert [
        name for directory in job_dirs for name in read_table(directory / "feats.scp")
    ] == data.utterances_with_features


def test_hold_out_produces_disjoint_speaker_sets(work_directory, tmp_path):
    call_senone(
        "hold-out",
        "--cv-percent",
        25,
        work_directory / "data/train",
        tmp_path / "a",
        tmp_path / "b",
    )
    training_speakers, validation_speakers = (
        set(read_table(tmp_path / directory / "spk2utt")) for directory in "ab"
    )
    assert (
        len(training_speakers),
        len(validation_speakers),
        training_speakers & validation_speakers,
    ) == (12, 4, set())


def test_additive_noise_has_requested_snr(tmp_path):
    tone = 0.2 * np.sin(np.arange(32000) / 5)
    soundfile.write(tmp_path / "a.wav", tone, 16000)
    call_senone("import-audio", tmp_path, tmp_path / "data")
    archive = run_senone("wav-archive", "--snr=10", tmp_path / "data", 16000).stdout
    noisy, _ = soundfile.read(BytesIO(archive.partition(b" ")[2]))
    assert 20 * np.log10(tone.std() / (noisy - tone).std()) == pytest.approx(10, abs=0.1)


def test_channel_is_selected_by_the_feature_config_or_by_segments(tmp_path, capsys):
    right = make_tones(RATE)[::-1]
    soundfile.write(tmp_path / "right.wav", right, RATE)
    soundfile.write(tmp_path / "both.wav", np.column_stack([make_tones(RATE), right]), RATE)
    write_table(tmp_path / "data/segments", {"a": "both 0 1", "b": "right 0 1 0"})
    recordings = {name: tmp_path / f"{name}.wav" for name in ("both", "right")}
    matrices = compute_features(tmp_path, recordings, "ab", "--channel=1")
    np.testing.assert_array_equal(matrices["a"], matrices["b"])
    (tmp_path / "mfcc.conf").write_text("--channel=2\n")
    arguments = ("--feature-config", tmp_path / "mfcc.conf", tmp_path / "data", tmp_path / "new")
    assert "channel 2 was requested, but it has 2" in run_failing_command(
        capsys, "make-feats", *arguments
    )


@pytest.mark.parametrize("sample_count", [0, 96])
def test_audio_shorter_than_a_frame_is_skipped_in_single_utterance_job(
    tmp_path, capsys, sample_count
):
    soundfile.write(tmp_path / "long.wav", make_tones(RATE), RATE)
    soundfile.write(tmp_path / "short.wav", make_tones(RATE)[:sample_count], RATE)
    speaker_of = {f"a{index}": "a" for index in range(10)} | {"b": "b"}
    write_speakers(tmp_path, speaker_of)
    paths = dict.fromkeys(speaker_of, tmp_path / "long.wav") | {"b": tmp_path / "short.wav"}
    write_table(tmp_path / "wav.scp", paths)
    call_senone("make-feats", "--nj", 2, tmp_path, tmp_path)
    assert "b is too short" in capsys.readouterr().err
    assert read_table(tmp_path / "feats.scp").keys() == speaker_of.keys() - {"b"}
