"""Writes the lat.scp through which nnet1's sequence training reads lat.JOB.gz."""

import gzip
import shlex

from steps_py.core.text import read_table, write_table
from steps_py.kaldi.archive import make_ark_scp_wspecifier
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import make_cat_command, make_command
from steps_py.kaldi.execution.process import run_pipelines
from steps_py.records.step import Step


def index_lattices(step: Step) -> None:
    """Recompress each staged lattice as a separate gzip member, and index it in lat.scp."""
    uncompressed_path, offsets_path, commands = (
        step.scratch_directory / "lat.ark",
        step.scratch_directory / "lat.scp",
        {},
    )
    for path in list_job_files(step.staging_directory, "lat.{}.gz"):
        run_pipelines(
            make_cat_command(path)
            | make_command(
                "lattice-copy", "ark:-", make_ark_scp_wspecifier(uncompressed_path, offsets_path)
            )
        )
        starts = {
            key: int(target.rpartition(":")[2]) for key, target in read_table(offsets_path).items()
        }
        keys = sorted(starts, key=starts.__getitem__)
        ends = [starts[key] - len(f"{key} ".encode()) for key in keys[1:]] + [
            uncompressed_path.stat().st_size
        ]
        final_path = shlex.quote(str((step.directory / path.name).absolute()))
        with uncompressed_path.open("rb") as source, path.open("wb") as destination:
            for key, end in zip(keys, ends, strict=True):
                destination.write(_compress_member(source.read(starts[key] - source.tell())))
                first_byte, size = (
                    destination.tell() + 1,
                    destination.write(_compress_member(source.read(end - starts[key]))),
                )
                commands[key] = f"tail -c +{first_byte} {final_path} | head -c {size} | gzip -dc |"
    write_table(step.staging_directory / "lat.scp", commands)


def _compress_member(content: bytes) -> bytes:
    return gzip.compress(content, compresslevel=1, mtime=0)
