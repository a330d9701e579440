"""TIMIT as data directories whose words are phones, with the foldings of Lee and Hon (1989)."""

from pathlib import Path

from steps_py.cli.command import run_script
from steps_py.core.errors import SenoneError
from steps_py.core.text import read_numbered_lines, write_lines, write_table
from steps_py.data.corpora.preparation import CorpusConfig, make_audio_location, write_sets
from steps_py.data.datadir import Utterance
from steps_py.lang.phones import SILENCE
from steps_py.records.step import Step, StepSpec, StepStatus, run_step

CORE_TEST_SPEAKERS = """
    fdhc0 felc0 fjlm0 fmgd0 fmld0 fnlp0 fpas0 fpkt0 mbpm0 mcmj0 mdab0 mgrt0 mjdh0 mjln0 mjmp0
    mklt0 mlll0 mlnt0 mnjm0 mpam0 mtas1 mtls0 mwbt0 mwew0"""
# Halberstadt's 50 speakers, who share no sentence with the core test set.
DEV_SPEAKERS = """
    fadg0 faks0 fcal1 fcmh0 fdac1 fdms0 fdrw0 fedw0 fgjd0 fjem0 fjmg0 fjsj0 fkms0 fmah0 fmml0
    fnmr0 frew0 fsem0 majc0 mbdg0 mbns0 mbwm0 mcsh0 mdlf0 mdls0 mdvc0 mers0 mgjf0 mglb0 mgwt0
    mjar0 mjfc0 mjsw0 mmdb1 mmdm2 mmjr0 mmwh0 mpdf0 mrcs0 mreb0 mrjm4 mrjr0 mroa0 mrtk0 mrws1
    mtaa0 mtdt0 mteb0 mthc0 mwjg0"""
UNCHANGED_PHONES = """
    aa ae ah ao aw ax ay b ch d dh dx eh el en epi er ey f g hh ih ix iy jh k l m n ng ow oy p r
    s sh t th uh uw v w y z zh"""
# The glottal stop is deleted.
TO_48 = {phone: phone for phone in UNCHANGED_PHONES.split()} | {
    **dict.fromkeys(("bcl", "dcl", "gcl"), "vcl"),
    **dict.fromkeys(("kcl", "pcl", "tcl"), "cl"),
    **dict.fromkeys(("h#", "pau"), "sil"),
    **{"ax-h": "ax", "axr": "er", "em": "m", "eng": "ng", "hv": "hh", "nx": "n", "ux": "uw"},
    "q": "",
}
TO_39 = {"ao": "aa", "ax": "ah", "el": "l", "en": "n", "ix": "ih", "zh": "sh"}
TO_39 |= dict.fromkeys(("cl", "vcl", "epi"), "sil")


def prepare_data(source: CorpusConfig, data: Path) -> StepStatus:
    """Write DATA/{train,dev,test} and DATA/local."""
    if (corpus := source.corpus) is None:
        raise SenoneError("TIMIT is not free to download; give --corpus, the directory with TRAIN")
    # The discs have upper-case names, and some copies lower-case ones.
    files = {str(path.relative_to(corpus)).lower(): path for path in corpus.glob("*/*/*/*.*")}
    labels = {name: path for name, path in sorted(files.items()) if name.endswith(".phn")}
    if not labels:
        raise SenoneError(f"{corpus} has no files like TRAIN/DR1/FCJF0/SI648.PHN")

    def write_outputs(step: Step) -> None:
        sets: dict[str, list[Utterance]] = {"train": [], "dev": [], "test": []}
        set_by_speaker = dict.fromkeys(DEV_SPEAKERS.split(), "dev") | dict.fromkeys(
            CORE_TEST_SPEAKERS.split(), "test"
        )
        for name, path in labels.items():
            partition, _, speaker, sentence = name.removesuffix(".phn").split("/")
            set_name = "train" if partition == "train" else set_by_speaker.get(speaker)
            # Every speaker reads the two SA sentences, which would bias the models.
            if set_name and not sentence.startswith("sa"):
                audio = files.get(name.removesuffix("phn") + "wav", path.with_suffix(".WAV"))
                sets[set_name].append(
                    Utterance(f"{speaker}-{sentence}", speaker, audio, _read_phones(path))
                )
        write_sets(step, sets)
        phones = sorted(set(TO_48.values()) - {""})
        lexicon = {phone: SILENCE if phone == "sil" else phone for phone in phones}
        write_table(step.staging_directory / "local/lexicon.txt", lexicon)
        write_table(step.staging_directory / "local/48_to_39.txt", TO_39)
        write_lines(
            step.staging_directory / "local/lm_text.txt",
            (utterance.text for utterance in sets["train"]),
        )

    return run_step(
        StepSpec("prepare-data", data, labels.values(), [make_audio_location(corpus)]),
        write_outputs,
    )


def _read_phones(path: Path) -> str:
    phones = []
    for line_number, line in read_numbered_lines(path):
        if (phone := line.split()[-1]) not in TO_48:
            raise SenoneError(
                f"{path}, line {line_number}: {phone} is not one of TIMIT's 61 phones"
            )
        phones.append(TO_48[phone])
    return " ".join(filter(None, phones))


if __name__ == "__main__":
    run_script(prepare_data)
