"""A user's corpus as data directories, with a text for the LM and a lexicon of spellings."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from steps_py.cli.command import run_script
from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.text import read_numbered_lines, read_table, write_lines, write_table
from steps_py.data.corpora.manifest import Entry, make_utterances, read_manifest
from steps_py.data.corpora.preparation import CorpusConfig, make_audio_location
from steps_py.data.corpora.splitting import has_speakers, split_utterances
from steps_py.data.datadir import SPEAKERS_UNKNOWN, DataDir, strip_sentence_markers, write_data_dir
from steps_py.data.importing import make_entries_absolute
from steps_py.lang.subwords import make_graphemic_entry
from steps_py.records.step import Step, StepSpec, StepStatus, run_step

SETS = ("train", "dev", "test")

Subset = tuple[DataDir, list[str]]


@dataclass(frozen=True)
class TextConfig:
    lm_text: Path | None = define_option(None, "a text whose words are added to the lexicon")


def prepare_data(source: CorpusConfig, text_config: TextConfig, data: Path) -> StepStatus:
    """Write DATA/{train,dev,test} and DATA/local."""
    if (corpus := source.corpus) is None:
        raise SenoneError("the recipe custom needs --corpus: data directories, or a CSV or TSV")
    sources = _find_sources(corpus)

    def write_outputs(step: Step) -> None:
        sets = _complete_sets(_read_sources(sources, step.scratch_directory), corpus)
        for name, (directory, utterances) in sets.items():
            directory.write_subset(
                utterances, step.staging_directory / name, skip=("feats.scp", "cmvn.scp")
            )
            wav_scp = step.staging_directory / name / "wav.scp"
            write_table(wav_scp, make_entries_absolute(read_table(wav_scp), wav_scp.name))
            if not all(has_speakers(directory) for directory, _ in sets.values()):
                (step.staging_directory / name / SPEAKERS_UNKNOWN).touch()
            log_message(f"{data / name}: {len(utterances)} utterances")

        # Only training transcripts: dev and test text in the LM would bias the WER.
        sentences = list(read_table(step.staging_directory / "train/text").values())
        write_lines(step.staging_directory / "local/lm_text.txt", sentences)
        sentences += (
            [line for _, line in read_numbered_lines(text_config.lm_text)]
            if text_config.lm_text
            else []
        )
        words = sorted(
            {word for sentence in sentences for word in strip_sentence_markers(sentence).split()}
        )
        write_lines(step.staging_directory / "local/lexicon.txt", map(make_graphemic_entry, words))

    return run_step(
        StepSpec(
            "prepare-data", data, sources.values(), [text_config, make_audio_location(corpus)]
        ),
        write_outputs,
    )


def _read_sources(sources: dict[str, Path], scratch_directory: Path) -> dict[str, Subset]:
    """Return the sets that the corpus itself defines. A source with no splits is all train."""
    directories = {
        name: DataDir(path, "wav.scp", "text") for name, path in sources.items() if path.is_dir()
    }
    entries: list[Entry] = []
    for name in filter(lambda name: name not in directories, sources):
        rows = read_manifest(sources[name])
        if len(sources) > 1 and len({row.split for row in rows}) > 1:
            raise SenoneError(
                f"{sources[name]} is the {name} set, but its rows have several splits"
            )
        entries += (
            row if row.split and len(sources) == 1 else row._replace(split=name) for row in rows
        )
    known_ids = [speaker for data in directories.values() for speaker in data.utt2spk.values()]
    by_split = defaultdict(list)
    for entry, utterance in zip(entries, make_utterances(entries, known_ids), strict=True):
        by_split[str(entry.split)].append(utterance)
    for name, utterances in by_split.items():
        write_data_dir(scratch_directory / name, utterances)
        directories[name] = DataDir(scratch_directory / name)
    return {name: (data, list(data.utt2spk)) for name, data in directories.items()}


def _complete_sets(sets: dict[str, Subset], corpus: Path) -> dict[str, Subset]:
    """Split the sets that `sets` lacks off its training set, and return all three."""
    if "train" not in sets:
        raise SenoneError(f"{corpus} has no rows whose split is train, only {', '.join(sets)}")
    if missing := [name for name in SETS if name not in sets]:
        data, utterances = sets["train"]
        splits = split_utterances(data, utterances, missing, corpus)
        sets = sets | {name: (data, split) for name, split in splits.items()}
    return {name: sets[name] for name in SETS}


def _find_sources(corpus: Path) -> dict[str, Path]:
    """Return a source for each set, or only one for train, from which the others come."""
    if corpus.is_file() or (corpus / "wav.scp").exists():
        return {"train": corpus}
    tables = [
        path for path in sorted(corpus.glob("[!.]*")) if path.suffix.lower() in (".csv", ".tsv")
    ]
    candidates = {path.stem: path for path in tables}
    candidates |= {name: corpus / name for name in SETS if (corpus / name / "wav.scp").exists()}
    if candidates.keys() >= set(SETS):
        return {name: candidates[name] for name in SETS}
    if len(candidates) != 1:
        raise SenoneError(
            f"{corpus} must contain one data directory, CSV or TSV, or three named train, dev and "
            f"test; it has {', '.join(candidates) or 'none'}"
        )
    return {"train": candidates.popitem()[1]}


if __name__ == "__main__":
    run_script(prepare_data)
