"""Validates an alignment directory, and its consistency with a data and a lang directory."""

from collections import Counter
from contextlib import suppress

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_number
from steps_py.data.datadir import DataDir
from steps_py.kaldi.alignments import (
    check_same_phones,
    find_alignment_error,
    find_length_mismatches,
)
from steps_py.kaldi.archive import read_archive, read_indexed_matrices
from steps_py.kaldi.execution.jobs import MAX_JOB_COUNT
from steps_py.kaldi.execution.pipeline import make_cat_command
from steps_py.kaldi.objects import read_ints
from steps_py.kaldi.transitions import TransitionModel
from steps_py.lang.graph import read_tree_info
from steps_py.lang.langdir import LangDir
from steps_py.validate.findings import Findings


def check_alignment_dir(findings: Findings, data: DataDir | None, lang: LangDir | None) -> None:
    directory, model = findings.directory, None
    if findings.has_file("final.mdl"):
        with findings.collect_errors():
            model = TransitionModel.from_file(directory / "final.mdl")
    if findings.has_file("tree") and model:
        with findings.collect_errors():
            if (pdf_count := read_tree_info(directory)["num-pdfs"]) != model.num_pdfs:
                findings.add_finding(
                    "error",
                    "tree",
                    f"the tree has {pdf_count} pdfs, and final.mdl {model.num_pdfs}",
                )
    if lang:
        with findings.collect_errors():
            check_same_phones(lang.path, directory)
    lengths = _read_archives(findings, _check_job_count(findings), model)
    if data:
        with findings.collect_errors():
            matrices = read_indexed_matrices(data.path / "feats.scp")
            frame_counts = {name: len(matrix) for name, matrix in matrices if name in data.utt2spk}
            skip_reasons = find_length_mismatches(frame_counts, lengths)
            if message := find_alignment_error(frame_counts, lengths):
                findings.add_finding("error", "", f"does not match {data.path}: {message}")
            else:
                skipped_utterances = [f"{name} {reason}" for name, reason in skip_reasons.items()]
                findings.add_finding(
                    "note", "", f"training will skip utterances of {data.path}", skipped_utterances
                )


def _check_job_count(findings: Findings) -> list[str]:
    """Compare num_jobs with the ali.JOB.gz files. Return the names of the archives to read."""
    names = sorted(path.name for path in findings.directory.glob("ali.*.gz"))
    job_count = 0
    with suppress(OSError, SenoneError):
        job_count = read_number(findings.directory / "num_jobs")
    expected = {
        f"ali.{job}.gz" for job in range(1, min(job_count or len(names), MAX_JOB_COUNT) + 1)
    }
    findings.add_finding("error", "", "archives are missing", sorted(expected - set(names)))
    findings.add_finding(
        "error", "", "archives are not counted in num_jobs", sorted(set(names) - expected)
    )
    if not (job_count or names):
        findings.add_finding("error", "ali.1.gz", "no such file")
    elif not job_count and expected == set(names):
        findings.add_finding("fixable", "num_jobs", f"expected the value {len(names)}")
        findings.repairs["num_jobs"] = [str(len(names))]
    return [name for name in names if name in expected]


def _read_archives(
    findings: Findings, names: list[str], model: TransitionModel | None
) -> dict[str, int]:
    """Validate the archives `names` against `model`. Return each alignment's frame count."""
    lengths, occurrence_counts, invalid_utterances = {}, Counter[str](), []
    is_pdf_seen = np.zeros(model.num_pdfs if model else 0, bool)
    for path in (findings.directory / name for name in names):
        with findings.collect_errors():
            for name, ids in read_archive(make_cat_command(path), path, read_ints):
                lengths[name], occurrence_counts[name] = len(ids), occurrence_counts[name] + 1
                try:
                    if model:
                        model.check_ids(ids, name)
                        is_pdf_seen[model.pdfs[ids]] = True
                except SenoneError:
                    invalid_utterances.append(name)
    duplicates = [name for name, count in occurrence_counts.items() if count > 1]
    findings.add_finding("error", "", "utterances are aligned twice", duplicates)
    findings.add_finding(
        "error", "", "alignments have transition-ids that final.mdl lacks", invalid_utterances
    )
    unseen_pdfs = [str(pdf) for pdf in np.flatnonzero(~is_pdf_seen)]
    findings.add_finding(
        "note", "", "pdfs never occur, and a network will not learn them", unseen_pdfs
    )
    return lengths
