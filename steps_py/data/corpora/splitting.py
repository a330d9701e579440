"""Divides one source into train, dev and test, without sharing speakers or audio if possible."""

import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.core.scp_paths import decode_scp_path
from steps_py.data.datadir import DataDir

_HELD_OUT_FRACTION = 0.1


def has_speakers(data: DataDir) -> bool:
    """Return whether `data` has speaker ids other than its utterance ids."""
    return any(utterance != speaker for utterance, speaker in data.utt2spk.items())


def split_utterances(
    data: DataDir, utterances: Sequence[str], held_out_sets: Sequence[str], corpus: Path
) -> dict[str, list[str]]:
    """Assign about 10% of `utterances` to each of `held_out_sets`, and the rest to train.

    The unit is the first of speaker, directory, recording and utterance of which there are
    enough. Utterances with the same audio always stay in one set.
    """
    from steps_py.data.corpora.duplicates import Item, find_duplicate_audio

    items = [Item(data, name, index) for index, name in enumerate(utterances)]
    pairs = find_duplicate_audio(items, skip_unreadable=True)
    duplicates = [(utterances[first], utterances[second]) for first, second in sorted(pairs)]
    if duplicates:
        first, second = duplicates[0]
        log_message(
            f"{corpus}: {len(duplicates)} pairs of utterances, such as {first} and {second}, "
            "have the same audio; each pair stays in one set"
        )
    for unit, key_of in _iterate_groupings(data, utterances):
        groups = _merge_groups(key_of, duplicates)
        if len(groups) > len(held_out_sets):
            if unit == "speaker":
                log_message(f"{corpus} is divided by speaker")
            else:
                reason = "has too few speakers" if has_speakers(data) else "names no speakers"
                log_message(
                    f"{corpus} {reason}, so it is divided by {unit}; the sets may share speakers"
                )
            return assign_groups(groups, held_out_sets)
    raise SenoneError(f"{corpus} has too few distinct utterances to divide")


def _iterate_groupings(
    data: DataDir, utterances: Sequence[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each unit's name, and the unit that each utterance belongs to, coarsest first."""
    if has_speakers(data):
        yield "speaker", {name: data.utt2spk[name] for name in utterances}
    recording_of = {name: data.get_segment(name)[0] for name in utterances}
    entries = {name: data.read_table("wav.scp").get(recording_of[name], "") for name in utterances}
    if not any(entry.endswith("|") for entry in entries.values()):
        directory_of = {name: os.path.dirname(decode_scp_path(entries[name])) for name in entries}
        labelled = {(directory_of[name], data.read_table("text").get(name)) for name in utterances}
        # With a directory for each word, test would hold only words that train lacks.
        if len(labelled) > len(set(directory_of.values())):
            yield "directory", directory_of
    if data.has_file("segments"):
        yield "recording", recording_of
    yield "utterance", {name: name for name in utterances}


def _merge_groups(key_of: Mapping[str, str], links: Iterable[tuple[str, str]]) -> list[list[str]]:
    """Group the utterances by key, and unite the groups of each pair of utterances in `links`."""
    parents = {key: key for key in key_of.values()}

    def find_root(key: str) -> str:
        while parents[key] != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    for first, second in links:
        parents[find_root(key_of[first])] = find_root(key_of[second])
    groups = defaultdict(list)
    for name in sorted(key_of):
        groups[find_root(key_of[name])].append(name)
    return list(groups.values())


def assign_groups(
    groups: Iterable[list[str]], held_out_sets: Sequence[str]
) -> dict[str, list[str]]:
    """Assign whole `groups`, of which there must be more than `held_out_sets`."""
    units = sorted(groups)
    random.Random(0).shuffle(units)
    target_size = _HELD_OUT_FRACTION * sum(map(len, units))
    # Groups larger than twice the target size are the last candidates for a held-out set.
    units.sort(key=lambda unit: max(len(unit), 2 * target_size), reverse=True)
    sets: dict[str, list[str]] = {}
    for index, name in enumerate(reversed(held_out_sets)):
        reserved_count = len(held_out_sets) - index
        sets[name] = list(units.pop())
        while len(units) > reserved_count and len(sets[name]) + len(units[-1]) / 2 < target_size:
            sets[name] += units.pop()
    return sets | {"train": [name for unit in units for name in unit]}
