import os
import sys
from io import BytesIO

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_table
from steps_py.data.audio import read_audio, read_audio_duration
from steps_py.data.datadir import DataDir, Utterance, write_data_dir
from steps_py.data.recordings import read_recording
from steps_py.records.fingerprint import Fingerprinter
from tests.support import call_senone, run_program

RATE = 16000
PCM = (3000 * np.random.default_rng(0).standard_normal(2 * RATE)).astype(np.int16)
NOISE = PCM / 32768
FORMATS = [
    *"WAV WAVEX RF64 W64 AIFF AU CAF NIST FLAC OGG MP3 SVX AVR MAT4 MAT5 MPC2K VOC".split(),  # noqa: SIM905
    *("OGG/OPUS", "WAV/GSM610", "WAV/FLOAT", "NIST/ULAW", "WAV/PCM_16/BIG", "AU/PCM_16/LITTLE"),
]


def encode_audio(samples, container="WAV", subtype=None, endian=None):
    buffer = BytesIO()
    soundfile.write(buffer, samples, RATE, subtype, endian, container)
    return buffer.getvalue()


@pytest.mark.parametrize("audio_format", FORMATS)
def test_truncation_is_detected(tmp_path, audio_format):
    content, path = encode_audio(NOISE, *audio_format.split("/")), tmp_path / "audio"
    path.write_bytes(content)
    assert len(read_audio(path, RATE)) == pytest.approx(len(NOISE), abs=640)
    for fraction in (0.5, 0.8):
        path.write_bytes(content[: int(len(content) * fraction)])
        for check in (read_audio_duration, lambda path: read_audio(path, RATE)):
            with pytest.raises(SenoneError, match=r"truncated|malformed"):
                check(path)


def test_truncation_is_detected_in_the_output_of_a_pipeline():
    with pytest.raises(SenoneError, match="truncated"):
        read_audio(BytesIO(encode_audio(NOISE)[:30000]), RATE)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_streamed_wav_is_read_to_eof(tmp_path, size):
    content = bytearray(encode_audio(PCM))
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(content)
    np.testing.assert_array_equal(read_audio(tmp_path / "a.wav", RATE), NOISE)


@given(
    st.sampled_from(["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST"]),
    st.integers(0, 1500),
    st.dictionaries(st.integers(0, 120), st.integers(0, 255), max_size=4),
)
def test_corrupt_header_raises_only_senone_error(container, length, changes):
    content = bytearray(encode_audio(PCM[:400], container))
    for offset, value in changes.items():
        content[offset] = value
    try:  # noqa: SIM105
        read_audio(BytesIO(content[:length]), RATE)
    except SenoneError:
        pass


@pytest.mark.parametrize("scale", [1, 4, 2**15, 2**23, 2**31])
def test_float_samples_are_not_clipped(scale):
    samples = read_audio(BytesIO(encode_audio(NOISE * scale, "WAV", "FLOAT")), RATE)
    gain = 1 if scale in (1, 2**15) else 1 / np.abs(NOISE).max()
    np.testing.assert_allclose(samples, NOISE * gain, atol=1e-6)


def test_downmix_does_not_cancel_a_polarity_inverted_channel():
    inverted, independent = (np.column_stack([NOISE, other]) for other in (-NOISE, NOISE[::-1]))
    np.testing.assert_allclose(read_audio(BytesIO(encode_audio(inverted)), RATE), NOISE, atol=1e-4)
    mixed = read_audio(BytesIO(encode_audio(independent)), RATE)
    np.testing.assert_allclose(mixed, independent.mean(axis=1), atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["$(touch executed).wav|", "a\nb.wav", "a.wav ", "a.wav:12", os.fsdecode(b"caf\xe9.wav"), "-"],
)
def test_file_name_with_special_characters_is_not_interpreted(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(encode_audio(PCM))
    write_data_dir(tmp_path / "data", [Utterance("a", "a", tmp_path / name, "GO")])
    call_senone("import-dir", "data", "copy")
    np.testing.assert_array_equal(
        read_recording(DataDir(tmp_path / "copy"), RATE, "a", None), NOISE
    )
    call_senone("validate", "copy")
    fingerprinter = Fingerprinter({})
    fingerprinter.compute_digest(tmp_path / "copy/wav.scp")
    assert str(tmp_path / name) in fingerprinter.seen_files
    assert not (tmp_path / "executed").exists()


def test_import_audio_accepts_names_that_are_not_utf8(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.wav")).write_bytes(encode_audio(PCM))
    call_senone("import-audio", tmp_path, tmp_path / "data")
    call_senone("make-feats", tmp_path / "data", tmp_path / "data")
    assert len(read_table(tmp_path / "data/feats.scp")) == 1


def test_audio_reader_does_not_import_kaldiio():
    script = "import sys, steps_py.data.audio; sys.exit('kaldiio' in sys.modules)"
    run_program(sys.executable, "-c", script)
