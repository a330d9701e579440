"""Alignment directories, and checks that directories come from the same model."""

import filecmp
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.skipped_utterances import (
    MAX_SKIPPED_FRACTION,
    check_skipped_utterances,
    format_skip_limit_error,
)
from steps_py.core.text import read_table
from steps_py.kaldi.archive import read_archive
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import make_cat_command, make_command
from steps_py.kaldi.execution.process import capture_output, open_pipeline_output
from steps_py.kaldi.objects import Ints, read_ints
from steps_py.kaldi.transitions import TransitionModel

LENGTH_TOLERANCE = 5
"""Features and labels that differ by fewer frames than this are trimmed, as in nnet1."""

Lengths = Mapping[str, int]


def read_alignments(ali_dir: Path) -> Iterator[tuple[str, Ints]]:
    """Yield each utterance id and its per-frame transition-ids, validated against final.mdl."""
    require_files(ali_dir, "an alignment directory", "final.mdl", "ali.1.gz")
    transitions = TransitionModel.from_file(ali_dir / "final.mdl")
    for path in list_job_files(ali_dir, "ali.{}.gz"):
        for utterance, ids in read_archive(make_cat_command(path), path, read_ints):
            transitions.check_ids(ids, f"{path}, {utterance}")
            yield utterance, ids


def read_phone_segments(ali_dir: Path) -> Iterator[tuple[Ints, Ints]]:
    """Yield each alignment's phone ids and their frame counts, in `read_alignments` order."""
    to_phones = make_command(
        "ali-to-phones", ali_dir / "final.mdl", "ark:-", "ark,t:-", write_lengths=True
    )
    with open_pipeline_output(
        make_cat_command(*list_job_files(ali_dir, "ali.{}.gz")) | to_phones
    ) as lines:
        for line in lines:
            numbers = np.array([token for token in line.split()[1:] if token != b";"], np.int32)
            yield numbers[::2], numbers[1::2]


def are_lengths_compatible(frame_count: int, label_count: int) -> bool:
    return min(frame_count, label_count) > 0 and abs(frame_count - label_count) < LENGTH_TOLERANCE


def resize_alignment(ids: Ints, frame_count: int, transitions: TransitionModel) -> Ints:
    """Resize `ids` to `frame_count` by deleting or repeating its last self-loops.

    The result is a valid HMM path, or empty if `ids` has too few self-loops.
    """
    loop_indices, excess_count = np.flatnonzero(transitions.steps[ids] == 0), len(ids) - frame_count
    if len(loop_indices) < max(excess_count, bool(excess_count)):
        return ids[:0]
    if excess_count < 0:
        return np.insert(ids, loop_indices[-1], [ids[loop_indices[-1]]] * -excess_count)
    return np.delete(ids, loop_indices[len(loop_indices) - excess_count :])


def find_length_mismatches(frame_counts: Lengths, label_counts: Lengths) -> dict[str, str]:
    """Return the skip reason of each utterance whose frame and label counts are incompatible."""
    return {
        name: f"has {count} frames but {label_counts[name]} labels"
        if name in label_counts
        else "has no alignment"
        for name, count in frame_counts.items()
        if not are_lengths_compatible(count, label_counts.get(name, 0))
    }


def find_alignment_error(frame_counts: Lengths, label_counts: Lengths) -> str | None:
    """Return an error message if the mismatches exceed MAX_SKIPPED_FRACTION, or else None."""
    skip_reasons = find_length_mismatches(frame_counts, label_counts)
    if len(skip_reasons) <= MAX_SKIPPED_FRACTION * len(frame_counts):
        return None
    if not frame_counts.keys() & label_counts.keys():
        first_aligned_id = next(iter(label_counts), "none")
        return (
            "the alignments and the data have no utterance in common; "
            f"the first ids are {first_aligned_id} (alignments) and {min(frame_counts)} (data)"
        )
    ratios = {
        name: frame_counts[name] / label_counts[name]
        for name in skip_reasons
        if frame_counts[name] and label_counts.get(name)
    }
    ratio = np.median(list(ratios.values())) if 2 * len(ratios) > len(frame_counts) else 1
    if (factor := round(max(ratio, 1 / ratio))) > 1:
        name = next(iter(ratios))
        reason = skip_reasons[name]
        summary = f"{name} {reason}, and {len(ratios)} utterances differ by about {factor}x. "
        return summary + (
            "These look like frame-subsampled (chain) alignments; align with a GMM"
            if ratio > 1
            else "The features have a lower frame rate than those that were aligned"
        )
    return format_skip_limit_error(skip_reasons, len(frame_counts))


def check_alignment_lengths(frame_counts: Lengths, label_counts: Lengths, context: str) -> None:
    if message := find_alignment_error(frame_counts, label_counts):
        raise SenoneError(f"{context}: {message}")
    check_skipped_utterances(
        find_length_mismatches(frame_counts, label_counts), len(frame_counts), context
    )


def check_same_tree(first_dir: Path, second_dir: Path) -> None:
    """Raise SenoneError if the decision trees of `first_dir` and `second_dir` differ."""
    trees = (first_dir / "tree", second_dir / "tree")
    if not all(tree.exists() for tree in trees) or filecmp.cmp(*trees, shallow=False):
        return
    if (
        len({capture_output(make_command("copy-tree", tree, "-", binary=False)) for tree in trees})
        > 1
    ):
        raise SenoneError(f"{first_dir} and {second_dir} come from different trees")


def check_same_phones(first_dir: Path, second_dir: Path) -> None:
    tables = [
        {name: phone_id for name, phone_id in read_table(path).items() if not name.startswith("#")}
        for path in (first_dir / "phones.txt", second_dir / "phones.txt")
        if path.exists()
    ]
    if len(tables) == 2 and tables[0] != tables[1]:
        raise SenoneError(f"{first_dir} and {second_dir} have different phone sets (phones.txt)")
