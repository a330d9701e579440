"""Phone recognition. The TIMIT tree is made up, from the demo's synthetic speech."""

import runpy
import shutil

import soundfile

from steps_py.core.text import read_table, write_lines
from steps_py.lang.lexicon import read_lexicon
from tests.support import ROOT, run_senone

TIMIT = runpy.run_path(str(ROOT / "egs/timit/prepare_data.py"))
SMALL_MONO_CONFIG = (
    "gaussians: 400\niterations: 12\ngrowing_iterations: 9\nrealign_at: [1, 2, 3, 4, 6, 8, 10]\n"
)
NARROW_SEARCH_CONFIG = "beam: 10\nlattice_beam: 2\nmax_active: 1000"


def read_error_rates(directory):
    lines = (directory / "RESULTS").read_text().splitlines()
    assert "dev PER" in lines[2]
    return [float(cell) for cell in lines[3].split()[1:3]]


def test_phone_maps_reduce_61_phones_to_48_and_39():
    to_48, to_39 = TIMIT["TO_48"], TIMIT["TO_39"]
    trained = set(to_48.values()) - {""}
    assert (len(to_48), len(trained), len({to_39.get(p, p) for p in trained})) == (61, 48, 39)
    assert [len(set(TIMIT[name].split())) for name in ("DEV_SPEAKERS", "CORE_TEST_SPEAKERS")] == [
        50,
        24,
    ]


def test_timit_recipe_runs_on_synthetic_sphere_corpus(work_directory, tmp_path):
    lexicon = {
        entry.word: entry.phones
        for entry in read_lexicon(work_directory / "data/local/lexicon.txt")
    }
    speakers = {
        "train": [f"TRAIN/DR1/MABC{number}" for number in range(16)],
        "dev": [f"TEST/DR2/{name.upper()}" for name in TIMIT["DEV_SPEAKERS"].split()],
        "test": [
            "TEST/DR3/MXYZ0",
            *(f"TEST/DR3/{n.upper()}" for n in TIMIT["CORE_TEST_SPEAKERS"].split()),
        ],
    }
    for part, directories in speakers.items():
        audio, texts = (
            read_table(work_directory / "data" / part / name) for name in ("wav.scp", "text")
        )
        groups = read_table(work_directory / "data" / part / "spk2utt").values()
        for directory, names in zip(directories, groups, strict=False):
            for number, name in enumerate(names.split()):
                stem = tmp_path / "TIMIT" / directory / (f"SX{number}" if number else "SA1")
                phones = [
                    p.lower().rstrip("012") for word in texts[name].split() for p in lexicon[word]
                ]
                write_lines(
                    stem.with_suffix(".PHN"),
                    (f"0 1 {p}" for p in ["h#", "q", "bcl", *phones, "h#"]),
                )
                soundfile.write(
                    stem.with_suffix(".WAV"), *soundfile.read(audio[name]), format="NIST"
                )
    write_lines(tmp_path / "work/timit/conf/mono.yaml", [SMALL_MONO_CONFIG])
    write_lines(tmp_path / "work/timit/conf/decode_mono.yaml", [NARROW_SEARCH_CONFIG])
    run_senone("run", "timit", "--corpus=TIMIT", "--systems=mono", cwd=tmp_path)
    work_dir = tmp_path / "work/timit"
    texts = read_table(work_dir / "data/test/text")
    assert len(texts) == 3 * 11
    assert all(text.startswith("sil vcl ") for text in texts.values())
    for name in ("hyp.txt", "scoring_kaldi/test_filt.txt"):
        scored = set((work_dir / "exp/mono/decode_test" / name).read_text().split())
        assert not scored & TIMIT["TO_39"].keys()
    assert max(read_error_rates(work_dir)) < 60


def test_phones_option_scores_per(work_directory, tmp_path):
    for name in ("train", "dev", "test", "local"):
        shutil.copytree(work_directory / "data" / name, tmp_path / "data" / name)
    write_lines(tmp_path / "conf/mono.yaml", [SMALL_MONO_CONFIG])
    write_lines(tmp_path / "conf/decode_mono.yaml", [NARROW_SEARCH_CONFIG])
    run_senone("run", "--phones=true", "--systems=mono", "--stage=1", "--work-dir", tmp_path)
    words, phones = (read_table(tmp_path / root / "dev/text") for root in ("data", "data-phones"))
    assert all(len(phones[name].split()) > len(text.split()) for name, text in words.items())
    assert max(read_error_rates(tmp_path)) < 60
