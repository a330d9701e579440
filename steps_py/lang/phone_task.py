"""Converts word transcripts to phone transcripts, for phone recognition."""

from collections.abc import Mapping
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import write_lines, write_table
from steps_py.data.datadir import DataDir
from steps_py.lang.lexicon import read_lexicon
from steps_py.lang.phones import SILENCE, SPOKEN_NOISE, strip_stress
from steps_py.lang.spelling import WordNormaliser
from steps_py.records.step import Step


def make_phone_task(step: Step, lexicon: Path, sets: Mapping[str, DataDir]) -> None:
    """Replace each word by its most probable (else first) pronunciation, without stress markers."""
    phones_by_word: dict[str, list[str]] = {}
    for entry in sorted(read_lexicon(lexicon), key=lambda entry: -entry.probability):
        phones = [phone for phone in entry.phones if phone not in (SILENCE, SPOKEN_NOISE)]
        phones_by_word.setdefault(entry.word, list(map(strip_stress, phones)))
    normaliser = WordNormaliser(phones_by_word)
    for name, data in sets.items():
        transcripts = data.read_table("text")
        words = {
            utterance: normaliser.normalise_text(transcripts.get(utterance, "")).split()
            for utterance in data.utt2spk
        }
        texts = {
            utterance: " ".join(phone for word in text for phone in phones_by_word[word])
            for utterance, text in words.items()
            if all(word in phones_by_word for word in text)
        }
        if 2 * len(texts) < len(words):
            raise SenoneError(
                f"most utterances of {data.path} have words that {lexicon} lacks: "
                f"{len(words) - len(texts)} of {len(words)}"
            )
        if skipped_count := len(words) - len(texts):
            log_message(
                f"{step.directory / name}: {skipped_count} utterances with OOV words are skipped"
            )
        data.write_subset(texts, step.staging_directory / name, skip=("feats.scp", "cmvn.scp"))
        write_table(step.staging_directory / name / "text", texts)
        if name == "train":
            write_lines(step.staging_directory / "local/lm_text.txt", texts.values())
    inventory = {phone: phone for phones in phones_by_word.values() for phone in phones}
    write_table(step.staging_directory / "local/lexicon.txt", inventory)
