"""Stores features in archives, with their indexes and per-speaker CMVN statistics."""

import glob
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from steps_py.core.skipped_utterances import check_skipped_utterances
from steps_py.data.datadir import DataDir, write_speakers
from steps_py.frontend.stages import Cmvn
from steps_py.frontend.storage import drop_empty_matrices, make_storage_command
from steps_py.kaldi.archive import make_ark_scp_wspecifier, publish_index
from steps_py.kaldi.execution.jobs import Jobs
from steps_py.kaldi.execution.pipeline import Pipeline, make_senone_command


def derive_features(
    jobs: Jobs, data: DataDir, make_pipeline: Callable[[Path], Pipeline], feat_dir: Path, kind: str
) -> None:
    """Write a copy of `data` with the features that `make_pipeline` outputs per job directory.

    The archives are stored in `feat_dir`, with names that start with `kind`.
    """
    step, output_directory = jobs.step, jobs.step.directory.resolve()
    name = f"{kind}_{output_directory.name}"
    if not feat_dir.resolve().is_relative_to(output_directory):
        # Data directories of the same base name may share `feat_dir`.
        relative_path = os.path.relpath(output_directory, feat_dir.resolve())
        name += "_" + hashlib.sha256(os.fsencode(relative_path)).hexdigest()[:8]
    patterns = f"{glob.escape(name)}.*.ark", f"cmvn_{glob.escape(name)}.ark"
    staging_directory = step.stage_archives(feat_dir, name, patterns)
    data.write_subset(data.utt2spk, step.staging_directory, skip=("feats.scp", "cmvn.scp"))
    step.copy_files(data.path, "stm", "glm", "frame_shift")
    sources = list(
        map(make_pipeline, data.split_by_speaker(jobs.config.count, step.scratch_directory))
    )
    store_features(jobs, data, sources, staging_directory, feat_dir, name)


def store_features(
    jobs: Jobs,
    data: DataDir,
    sources: Sequence[Pipeline],
    staging_dir: Path,
    final_dir: Path,
    name: str,
) -> None:
    """Write the output of `sources` to archives in `staging_dir`, and compute CMVN statistics.

    The staged feats.scp and cmvn.scp reference the archives in `final_dir`.
    """
    step = jobs.step
    staging_dir.mkdir(parents=True, exist_ok=True)
    indexes = [step.scratch_directory / f"feats.{job}.scp" for job in range(1, len(sources) + 1)]
    # Compression would turn NaN into arbitrary numbers.
    check_command = make_senone_command("check-archive", "--", data.path)
    copies = [
        source | check_command | make_storage_command(archive, index)
        for job, (source, index) in enumerate(zip(sources, indexes, strict=True), 1)
        for archive in [staging_dir / f"{name}.{job}.ark"]
    ]
    jobs.run_jobs(f"make_{name}", copies)
    for index in indexes:
        drop_empty_matrices(index)
    stored_utterances = publish_index(
        indexes, staging_dir, final_dir, step.staging_directory / "feats.scp"
    )
    skip_reasons = dict.fromkeys(
        sorted(data.utt2spk.keys() - stored_utterances), "is too short to have features"
    )
    check_skipped_utterances(skip_reasons, len(data.utt2spk), str(data.path))

    publish_index(indexes, staging_dir, staging_dir, step.scratch_directory / "feats.scp")
    write_speakers(
        step.scratch_directory,
        {utterance: data.utt2spk[utterance] for utterance in stored_utterances},
    )
    statistics = Cmvn.make_statistics_command(
        step.scratch_directory,
        make_ark_scp_wspecifier(
            staging_dir / f"cmvn_{name}.ark", step.scratch_directory / "cmvn.scp"
        ),
    )
    jobs.run_locally(f"cmvn_{name}", statistics)
    publish_index(
        [step.scratch_directory / "cmvn.scp"],
        staging_dir,
        final_dir,
        step.staging_directory / "cmvn.scp",
    )
