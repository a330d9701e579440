"""Synthesises a corpus with flite: short commands of acoustically confusable words."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from steps_py.cli.command import run_script
from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.core.machine import count_available_cores
from steps_py.core.progress import track_progress
from steps_py.core.text import write_lines
from steps_py.data.corpora.preparation import CorpusConfig, write_sets
from steps_py.data.datadir import Utterance
from steps_py.kaldi.execution import tools
from steps_py.records.step import Step, StepSpec, StepStatus, run_step

SLOTS = [
    "take make bake bring ring drop stop hold fold sell tell pick kick pack move lose find bind",
    "two three four five six seven eight nine ten twenty thirty forty fifty fifteen sixty sixteen",
    "red dead green clean black blank white wide light bright cold gold old big pink thin tall",
    "cats caps cups cubs bats bags pens pins pans fans vans boats coats goats keys bells balls",
    "near by from for with under over behind beside",
    "ben ken dan sam pam tim jim kim joan john jane june may ray kate nate",
]
LM_SENTENCE_COUNT = 2000


@dataclass(frozen=True)
class CorpusSizeConfig:
    train_speakers: int = define_option(64, "number of training speakers", least=2)
    held_out_speakers: int = define_option(
        16, "number of speakers in each of dev and test", least=1
    )
    utterances: int = define_option(12, "number of utterances per speaker", least=1)
    seed: int = define_option(0, "random seed")


def prepare_data(source: CorpusConfig, size: CorpusSizeConfig, data: Path) -> StepStatus:
    """Write DATA/{train,dev,test}, DATA/audio and DATA/local."""
    if source.corpus:
        raise SenoneError("the demo synthesises its corpus, and takes no --corpus")

    def write_outputs(step: Step) -> None:
        from steps_py.data.corpora.synthesis import get_pronunciation

        tools.ensure_installed(tools.FLITE)
        rng = random.Random(size.seed)
        counts = {"train": size.train_speakers} | dict.fromkeys(
            ("dev", "test"), size.held_out_speakers
        )
        write_sets(
            step,
            {
                name: _synthesise_set(step, name, speaker_count, size, rng)
                for name, speaker_count in counts.items()
            },
        )
        words = " ".join(SLOTS).split()
        write_lines(
            step.staging_directory / "local/lexicon.txt",
            (f"{word} {get_pronunciation(word)}" for word in words),
        )
        write_lines(
            step.staging_directory / "local/lm_text.txt",
            (_sample_sentence(rng) for _ in range(LM_SENTENCE_COUNT)),
        )

    return run_step(StepSpec("prepare-data", data, [], [size]), write_outputs)


def _sample_sentence(rng: random.Random) -> str:
    return " ".join(rng.choice(slot.split()) for slot in SLOTS if rng.random() < 0.9) or "stop"


def _synthesise_set(
    step: Step, name: str, speaker_count: int, size: CorpusSizeConfig, rng: random.Random
) -> list[Utterance]:
    from steps_py.data.corpora.synthesis import Speaker

    (step.staging_directory / "audio").mkdir(exist_ok=True)
    utterances, futures = [], []
    with ThreadPoolExecutor(count_available_cores()) as pool:
        for speaker_index in range(speaker_count):
            speaker, speaker_id = (
                Speaker.sample_speaker(speaker_index, rng),
                f"{name}{speaker_index:03d}",
            )
            for index in range(size.utterances):
                key, text = f"{speaker_id}-{index:03d}", _sample_sentence(rng)
                audio = Path("audio", f"{key}.wav")
                utterances.append(Utterance(key, speaker_id, step.directory / audio, text))
                futures.append(
                    pool.submit(
                        speaker.synthesise_speech,
                        text,
                        step.staging_directory / audio,
                        rng.getrandbits(32),
                    )
                )
        try:
            for future in track_progress(
                futures, f"synthesising {name}", len(futures), "utterances"
            ):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return utterances


if __name__ == "__main__":
    run_script(prepare_data)
