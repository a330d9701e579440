import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import soxr

import senone
from steps_py.cli.main import dispatch_command
from tests.support import ROOT, run_program, run_senone

HOST_PROGRAM = """
import os, signal, sys

import senone
assert not {"numpy", "numba", "torch"} & sys.modules.keys()
import torch
import steps_py.core.machine

def get_settings():
    flushes_denormals = (torch.tensor(1e-38) / 100).item() == 0
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    random_state = torch.get_rng_state().tolist()
    return torch.get_num_threads(), flushes_denormals, handlers, random_state, dict(os.environ)

sys.modules["kaldiio"] = None  # Importing it raises ImportError.
steps_py.core.machine.disable_heap_trimming = None  # Calling it raises TypeError.
torch.set_num_threads(3)
settings = get_settings()
for bundle in sys.argv[1:3]:
    results = senone.load_model(bundle).transcribe_files(sys.argv[3:])
    assert all(result.words for result in results)
assert get_settings() == settings
"""


def test_host_process_is_unchanged_and_kaldiio_is_not_imported(get_bundle, speaker_files):
    arguments = (get_bundle("tandem"), get_bundle("tdnn_crf"), *speaker_files[:4])
    process = run_program(sys.executable, "-c", HOST_PROGRAM, *arguments, cwd=ROOT)
    assert (process.stdout, process.stderr) == (b"", b"")


@pytest.mark.parametrize("system", ["dnn_mmi", "tdnn_crf", "subword"])
def test_word_times_and_confidences_agree_with_ctm(
    work_directory, get_bundle, speaker_files, system
):
    bundle, decode_directory = get_bundle(system), work_directory / "exp" / system / "decode_dev"
    ctm = run_senone(
        "ctm", work_directory / "data/dev", bundle / "graph", decode_directory
    ).stdout.decode()
    utterances = {path.stem for path in speaker_files}
    rows = [row for row in map(str.split, ctm.splitlines()) if row[0] in utterances]
    with senone.load_model(bundle) as recognizer:
        results = recognizer.transcribe_files(speaker_files)
    words = [word for result in results for word in result.words]
    assert [word.text for word in words] == [row[4] for row in rows]
    times = [(word.start_time, word.end_time - word.start_time) for word in words]
    # The CTM has the posterior mean of each time, and Word has that of the best path.
    assert np.abs(np.array(times) - np.array([row[2:4] for row in rows], float)).mean() < 0.01
    confidences = np.array([word.confidence for word in words])
    assert np.abs(confidences - [float(row[5]) for row in rows]).mean() < 0.03
    assert 0 < confidences.min() < 0.9 < confidences.max() <= 1
    for result in results:
        assert all(left.end_time <= right.start_time for left, right in pairwise(result.words))


def test_samples_give_the_result_of_the_file(recognizer, speaker_files):
    expected = recognizer.transcribe_file(speaker_files[0])
    floats, rate = soundfile.read(speaker_files[0])
    integers, _ = soundfile.read(speaker_files[0], dtype="int16")
    assert expected.words
    for samples in (floats, integers, integers.tolist(), np.stack([floats, floats], axis=1)):
        assert recognizer.transcribe_samples(samples, rate).text == expected.text
    assert recognizer.transcribe_samples(soxr.resample(floats, rate, 44100), 44100).words
    assert recognizer.transcribe_samples([], rate) == senone.Transcription()


@pytest.mark.parametrize(
    ("samples", "sample_rate", "message"),
    [
        (np.zeros((2, 8000)), 16000, r"got \(2, 8000\)"),
        (np.full(8000, np.nan), 16000, "NaN"),
        (b"RIFF", 16000, "dtype"),
        (np.zeros(8000), 16, "sample_rate"),
    ],
)
def test_invalid_samples_raise_audio_error(recognizer, samples, sample_rate, message):
    with pytest.raises(senone.AudioError, match=message):
        recognizer.transcribe_samples(samples, sample_rate)


def test_missing_inputs_raise_typed_errors(recognizer, tmp_path):
    with pytest.raises(senone.AudioError, match=r"absent\.wav"):
        recognizer.transcribe_file(tmp_path / "absent.wav")
    with pytest.raises(senone.ModelError, match=r"final\.mdl"):
        senone.load_model(tmp_path)


def test_concurrent_calls_match_sequential_calls(recognizer, speaker_files):
    expected_texts = [recognizer.transcribe_file(path).text for path in speaker_files[:6]]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(recognizer.transcribe_file, speaker_files[:6]))
    assert [result.text for result in results] == expected_texts
    assert len(set(expected_texts)) > 1


def test_graph_stays_in_memory_until_close(get_bundle, speaker_files, tmp_path):
    bundle = shutil.copytree(get_bundle("tdnn_crf"), tmp_path / "bundle")
    with senone.load_model(bundle) as recognizer:
        (bundle / "model/model.safetensors").unlink()
        graph = (bundle / "graph/HCLG.fst").rename(tmp_path / "HCLG.fst")
        expected_text = recognizer.transcribe_file(speaker_files[0]).text
    with pytest.raises(senone.RecognitionError, match=r"HCLG\.fst"):
        recognizer.transcribe_file(speaker_files[0])
    graph.rename(bundle / "graph/HCLG.fst")
    assert recognizer.transcribe_file(speaker_files[0]).text == expected_text != ""


@pytest.mark.parametrize("speakers", ["one", "each"])
def test_command_handles_invalid_files_and_unusual_names(
    get_bundle, speaker_files, tmp_path, monkeypatch, capfdbinary, speakers
):
    monkeypatch.chdir(tmp_path)
    names = ["a/same.wav", "b/same.wav", "$(touch executed).wav|", "two\nlines.wav"]
    names.append(os.fsdecode(b"caf\xe9.wav"))
    for name, source in zip(names, speaker_files, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(source, name)
    soundfile.write("short.wav", np.zeros(96), 16000)
    (tmp_path / "text.wav").write_text("not audio")
    command = ["transcribe", "--speakers", speakers, str(get_bundle("tri3"))]
    capfdbinary.readouterr()

    assert dispatch_command([*command, *map(str, speaker_files[:5])]) == 0
    texts = [line.partition(b" ")[2] for line in capfdbinary.readouterr().out.splitlines()]
    assert dispatch_command([*command, "short.wav", "text.wav", *names]) == 1
    output = capfdbinary.readouterr()
    printed_names = [b"a/same.wav", b"b/same.wav", b"$(touch executed)", b"two\\nlines", b"caf\xe9"]
    assert all(texts)
    assert output.out.splitlines() == [
        b"short",
        *(name + b" " + text for name, text in zip(printed_names, texts, strict=True)),
    ]
    assert b"cannot read text.wav" in output.err
    assert not (tmp_path / "executed").exists()
    assert dispatch_command([*command, "short.wav"]) == 0
