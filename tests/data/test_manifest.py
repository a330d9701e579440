import numpy as np
import pytest
import soundfile

from steps_py.core.errors import SenoneError
from steps_py.data.corpora.manifest import make_utterances, read_manifest

REFERENCE_MANIFEST = 'audio,text,speaker\na.wav,"YES, PLEASE",Ann Lee\nb.wav,NO,Ann\n'


@pytest.fixture
def parse_manifest(tmp_path):
    def write_and_read_manifest(text):
        (tmp_path / "list.csv").write_text(text, newline="")
        return read_manifest(tmp_path / "list.csv")

    for name in ("a.wav", "b.wav"):
        soundfile.write(tmp_path / name, np.zeros(32000), 8000)
    return write_and_read_manifest


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy corpus\r\n\r\nSpeaker;Transcript;Path\r\n"
        "Ann;NO;b.wav\r\nAnn Lee;YES,  PLEASE;a.wav\r\n;;",
        "a.wav\tYES, PLEASE\tAnn Lee\n\nb.wav\tNO\tAnn\nb.wav\tNO\tAnn\n",
        '"path"\t"text"\t"spk"\n"a.wav"\t"YES, PLEASE"\t"Ann Lee"\n"b.wav"\t"NO"\t"Ann"\n',
        'clip,size,text,speaker\na.wav,9,"YES,\nPLEASE",Ann Lee\nb.wav,9,NO,Ann',
        *(
            REFERENCE_MANIFEST.replace("speaker", name)
            for name in ("Speaker Name", "speaker-id", "SpeakerID")
        ),
        REFERENCE_MANIFEST + REFERENCE_MANIFEST,
    ],
)
def test_equivalent_manifests_give_equal_entries(parse_manifest, text):
    assert parse_manifest(text) == parse_manifest(REFERENCE_MANIFEST)
    assert [entry.text for entry in parse_manifest(text)] == ["YES, PLEASE", "NO"]


def test_column_of_set_names_is_the_split(parse_manifest):
    entries = parse_manifest("audio,text,fold\na.wav,GO,train\nb.wav,NO,test\n")
    assert [entry.split for entry in entries] == ["train", "test"]


@pytest.mark.parametrize("names", ["t_start,t_end", "start_sample,end_sample"])
def test_unknown_time_columns_are_rejected(parse_manifest, names):
    with pytest.raises(SenoneError, match="may contain start times"):
        parse_manifest(f"audio,text,{names}\na.wav,GO,1,2\n")


def test_deepspeech_columns_are_recognised_and_logged(parse_manifest, capsys):
    (entry,) = parse_manifest("wav_filename,wav_filesize,transcript\na.wav,64044,GO\n")
    assert (entry.text, entry.speaker) == ("GO", None)
    expected = "audio = wav_filename, text = transcript; ignored: wav_filesize"
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "times"),
    [
        ("start;end", "1,5;2"),
        ("Start (ms);End (ms)", "1500;2000"),
        ("offset;duration", "1.5;.5"),
        ("start_time;end_time", "00:00:01.500;0:02"),
    ],
)
def test_times_are_converted_to_seconds(parse_manifest, names, times):
    assert parse_manifest(f"audio;text;{names}\na.wav;GO;{times}")[0].interval == (1.5, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REFERENCE_MANIFEST + "b.wav,NO, THANKS,Ann", "line 4 has 4 fields, not 3"),
        (REFERENCE_MANIFEST + "c.wav,NO,Ann", "line 4: there is no audio file"),
        (REFERENCE_MANIFEST + "b.wav,YES,Ann", "line 4: .* appears twice"),
        ('audio,text\na.wav,"YES\nb.wav,NO\n', "line 2 opens a quote"),
        ('audio,text\na.wav,"YES\nb.wav,"NO"\n', "line 2 opens a quote"),
        ('audio,text\na.wav,YES\nb.wav,"NO', "line 3 opens a quote"),
        ("clip,size,words\na.wav,9,GO", "line 1: the header has no column named text"),
        ("a.wav,64044,GO\nb.wav,64044,GO", "column 2 contains only numbers"),
        ("audio,text\n,GO", "line 2: the audio field is empty"),
        ("a.wav\tGO\tAnn\tnote", "line 1 has 4 fields.*Without a header"),
        ("audio,text,text\na.wav,A,B", "two columns named text"),
        ("audio,text,split\na.wav,GO,other", "line 2: split must be train, dev or test"),
        ("audio,text,start\na.wav,GO,1", "no end or duration"),
        ("audio,text,start,end\na.wav,GO,2,1", "line 2: the end, 1 s, must follow"),
        ("audio,text,start,end\na.wav,GO,0,1500", "line 2: the end, 1500 s, exceeds"),
    ],
)
def test_error_names_the_line_and_the_cause(parse_manifest, text, message):
    with pytest.raises(SenoneError, match=message):
        parse_manifest(text)


def test_empty_text_is_logged(parse_manifest, capsys):
    assert len(parse_manifest("audio,text\na.wav,GO\nb.wav,\n")) == 2
    assert "line 3: the text is empty" in capsys.readouterr().err


def test_file_name_may_end_in_a_space(parse_manifest, tmp_path):
    (tmp_path / "a.wav ").touch()
    entries = parse_manifest("audio,text\na.wav ,A\nb.wav ,B\n")
    assert [entry.audio.name for entry in entries] == ["a.wav ", "b.wav"]


def test_speaker_of_a_kaldi_directory_keeps_the_id(parse_manifest):
    utterances = make_utterances(parse_manifest(REFERENCE_MANIFEST), known_ids=["ann"])
    assert utterances[1].speaker == "ann" != utterances[0].speaker
