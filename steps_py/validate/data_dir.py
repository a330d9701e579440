"""Validates the tables of a data directory and their mutual consistency."""

import re
from collections import Counter
from collections.abc import Collection

from steps_py.core.skipped_utterances import MAX_SKIPPED_FRACTION
from steps_py.core.text import read_keyed_lines
from steps_py.data.datadir import (
    UTTERANCE_TABLES,
    find_order_error,
    group_by_speaker,
    parse_segment,
)
from steps_py.lang.langdir import LangDir
from steps_py.validate.findings import Findings
from steps_py.validate.signals import check_audio, check_features
from steps_py.validate.tables import read_checked_table, replace_table

_SPEAKER_TABLES = ("spk2utt", "cmvn.scp", "spk2gender")
_WORD_SHAPES = {"a", "0", "a-a"}
"""Results of `_get_id_shape` that also match ordinary transcript words."""

Tables = dict[str, dict[str, str]]


def check_data_dir(findings: Findings, lang: LangDir | None = None, audio: bool = True) -> None:
    names = ("utt2spk", "wav.scp", *UTTERANCE_TABLES, *_SPEAKER_TABLES)
    existing_names = [
        name for name in names if findings.has_file(name, is_required=name == "utt2spk")
    ]
    loaded_tables = {name: read_checked_table(findings, name) for name in existing_names}
    tables = {name: table for name, table in loaded_tables.items() if table is not None}
    if "text" in tables and _has_wrapped_lines(findings, tables):
        # Sorting or filtering the file would separate a transcript from its continuation.
        del tables["text"]
        findings.discard_repair("text")
    if not {"wav.scp", "feats.scp"} & set(existing_names):
        findings.add_finding("error", "", "the directory has neither wav.scp nor feats.scp")
    if {"utt2spk", "spk2utt"} <= tables.keys():
        _restore_speakers(findings, tables)
    if "utt2spk" in tables and _check_utt2spk(findings, tables["utt2spk"]):
        remaining_utterances = _check_keys(
            findings, tables, "segments" in existing_names, is_repairable=tables == loaded_tables
        )
        _check_speakers(
            findings, tables, {name: tables["utt2spk"][name] for name in remaining_utterances}
        )
    texts, segments = tables.get("text", {}), tables.get("segments", {})
    findings.add_finding(
        "note", "text", "transcripts are empty", [name for name in texts if not texts[name]]
    )
    if lang and texts:
        with findings.collect_errors():
            lang.convert_to_word_ids(texts, findings.directory / "text")
    spans = {name: parse_segment(line) for name, line in segments.items()}
    malformed = [name for name, span in spans.items() if not span]
    findings.add_finding(
        "error", "segments", "lines are not `recording start end` with start <= end", malformed
    )
    if audio:
        check_audio(
            findings,
            tables.get("wav.scp", {}),
            {name: span for name, span in spans.items() if span},
        )
    check_features(findings, tables.get("feats.scp", {}), tables.get("cmvn.scp", {}))


def _has_wrapped_lines(findings: Findings, tables: Tables) -> bool:
    """Report the lines of `text` whose first word neither is nor resembles an utterance id."""
    known_ids = {key for name in tables.keys() - {"text", *_SPEAKER_TABLES} for key in tables[name]}
    unknown_keys = tables["text"].keys() - known_ids
    if not (known_ids and unknown_keys):
        return False
    id_shapes = set(map(_get_id_shape, known_ids)) - _WORD_SHAPES
    wrapped_lines = [
        f"line {number} ({key})"
        for number, key, _ in read_keyed_lines(findings.directory / "text")
        if key in unknown_keys and _get_id_shape(key) not in id_shapes
    ]
    message = "lines start with no utterance id; join each to the line above, or delete it"
    findings.add_finding("error", "text", message, wrapped_lines)
    return bool(wrapped_lines)


def _get_id_shape(utterance_id: str) -> str:
    """Return the id with each run of letters as `a`, and each run of digits as `0`.

    >>> _get_id_shape("fash-an251_b")
    'a-a0_a'
    """
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", utterance_id))


def _restore_speakers(findings: Findings, tables: Tables) -> None:
    pairs = [
        (name, speaker) for speaker, names in tables["spk2utt"].items() for name in names.split()
    ]
    occurrence_counts = Counter(name for name, _ in pairs)
    expected_utterances = {
        name for table in ("text", "feats.scp") for name in tables.get(table, ())
    }
    missing_utterances = expected_utterances - tables["utt2spk"].keys()
    if restored := {
        name: speaker
        for name, speaker in pairs
        if name in missing_utterances and occurrence_counts[name] == 1
    }:
        findings.add_finding(
            "fixable", "utt2spk", "utterances are missing, but spk2utt has them", restored
        )
        tables["utt2spk"] |= restored
        replace_table(findings, "utt2spk", tables["utt2spk"])


def _check_utt2spk(findings: Findings, speaker_of: dict[str, str]) -> bool:
    invalid_utterances = [name for name, speaker in speaker_of.items() if len(speaker.split()) != 1]
    findings.add_finding(
        "error", "utt2spk", "utterances do not have exactly one speaker", invalid_utterances
    )
    if not speaker_of:
        findings.add_finding("error", "utt2spk", "the file lists no utterances")
    if not invalid_utterances and (message := find_order_error(speaker_of, speaker_of)):
        findings.add_finding("error", "utt2spk", message)
    return bool(speaker_of) and not invalid_utterances


def _check_keys(
    findings: Findings, tables: Tables, has_segments: bool, is_repairable: bool
) -> set[str]:
    """Report utterances that some tables lack. Return the ids that remain after the repair.

    Incomplete utterances are removed only if `is_repairable` is true and they do not exceed
    MAX_SKIPPED_FRACTION.
    """
    required_tables = ["utt2spk", "text", "segments" if has_segments else "wav.scp"]
    keys: dict[str, Collection[str]] = {
        name: tables[name] for name in required_tables if name in tables
    }
    all_utterances = set().union(*keys.values(), tables.get("feats.scp", ()))
    if "segments" in tables and "wav.scp" in tables:
        recordings = {name: line.partition(" ")[0] for name, line in tables["segments"].items()}
        keys["wav.scp"] = {name for name in all_utterances if name not in recordings} | {
            name for name, recording in recordings.items() if recording in tables["wav.scp"]
        }
    complete_utterances = all_utterances.intersection(*keys.values())
    is_fixable = is_repairable and len(complete_utterances) >= (1 - MAX_SKIPPED_FRACTION) * len(
        all_utterances
    )
    # Other directories may need the lines of a linked table.
    linked_tables = [
        name
        for name in sorted({*required_tables, *UTTERANCE_TABLES} & tables.keys())
        if is_fixable
        and (findings.directory / name).is_symlink()
        and tables[name].keys() - complete_utterances
    ]
    findings.add_finding(
        "error", "", "--fix removes no utterances from symbolic links", linked_tables
    )
    is_fixable = is_fixable and not linked_tables
    for name, table_keys in keys.items():
        message = "utterances are missing" + (", and --fix drops them from all files" * is_fixable)
        findings.add_finding(
            "fixable" if is_fixable else "error",
            name,
            message,
            sorted(all_utterances - {*table_keys}),
        )
    if not is_fixable:
        return set(tables["utt2spk"])
    for name in {*required_tables, *UTTERANCE_TABLES} & tables.keys():
        if tables[name].keys() - complete_utterances:
            findings.add_finding(
                "fixable",
                name,
                "utterances are unknown",
                sorted(tables[name].keys() - all_utterances),
            )
            replace_table(
                findings,
                name,
                {key: value for key, value in tables[name].items() if key in complete_utterances},
            )
    if "feats.scp" in tables:
        # They are retained, so that scoring counts their words as deleted.
        without_features = sorted(complete_utterances - tables["feats.scp"].keys())
        exceeds_limit = len(without_features) > MAX_SKIPPED_FRACTION * len(complete_utterances)
        findings.add_finding(
            "error" if exceeds_limit else "note",
            "feats.scp",
            "utterances are missing",
            without_features,
        )
    return complete_utterances


def _check_speakers(findings: Findings, tables: Tables, speaker_of: dict[str, str]) -> None:
    groups = group_by_speaker(speaker_of, speaker_of)
    expected = {speaker: " ".join(names) for speaker, names in groups.items()}
    if tables.get("spk2utt") != expected:
        findings.add_finding("fixable", "spk2utt", "the file is missing, or does not match utt2spk")
        replace_table(findings, "spk2utt", expected)
    if "cmvn.scp" in tables:
        speakers_with_features = {
            speaker_of[name] for name in tables.get("feats.scp", ()) if name in speaker_of
        }
        missing = sorted(speakers_with_features - tables["cmvn.scp"].keys())
        findings.add_finding("error", "cmvn.scp", "speakers are missing", missing)
