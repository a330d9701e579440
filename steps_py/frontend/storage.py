"""The Storage stage, with the index of the archive that it writes."""

from pathlib import Path

from steps_py.core.text import read_table, write_table
from steps_py.frontend.stages import Storage
from steps_py.kaldi.archive import make_ark_scp_wspecifier
from steps_py.kaldi.execution.pipeline import Pipeline


def make_storage_command(archive: Path, index: Path) -> Pipeline:
    """Return the command that compresses its input into `archive`, and writes `index`."""
    frame_counts = f"ark,t:{index.with_suffix('.frames')}"
    outputs = make_ark_scp_wspecifier(archive, index)
    return Storage().make_command(outputs, write_num_frames=frame_counts)


def drop_empty_matrices(index: Path) -> dict[str, int]:
    """Remove utterances without frames from `index`, and return the others' frame counts.

    Audio shorter than one frame yields an empty matrix, on which Kaldi's programs fail.
    """
    counts, entries = read_table(index.with_suffix(".frames")), read_table(index)
    frame_counts = {name: int(counts[name]) for name in entries if counts[name] != "0"}
    write_table(index, {name: entries[name] for name in frame_counts})
    return frame_counts
