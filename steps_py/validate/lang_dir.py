"""Validates a lang directory's symbol tables, phone lists and FSTs."""

import re
from collections import Counter
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_text
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.execution.process import capture_output, open_pipeline_output
from steps_py.validate.findings import Findings
from steps_py.validate.tables import read_checked_table

_PHONE_LISTS = ("silence.csl", "optional_silence.csl", "disambig.int", "sets.int", "roots.int")


def check_lang_dir(findings: Findings) -> None:
    words, phones = (
        _read_checked_symbols(findings, "words.txt"),
        _read_checked_symbols(findings, "phones.txt"),
    )
    if words:
        with findings.collect_errors():
            _check_oov(findings, words)
    phone_names = {
        symbol_id: name for name, symbol_id in phones.items() if symbol_id and name[0] != "#"
    }
    for name in ("topo", *(f"phones/{file_name}" for file_name in _PHONE_LISTS)):
        if findings.has_file(name) and phones:
            with findings.collect_errors():
                _check_phone_list(findings, name, phone_names, set(phones.values()))
    findings.has_file("phones/extra_questions.int")
    if not findings.has_file("G.fst", is_required=False):
        findings.add_finding(
            "note", "G.fst", "no such file; the directory supports training but not decoding"
        )
    for name, inputs in {"L.fst": phones, "L_disambig.fst": phones, "G.fst": words}.items():
        if findings.has_file(name, is_required=name != "G.fst") and inputs and words:
            with findings.collect_errors():
                _check_fst(findings, name, set(inputs.values()), set(words.values()))


def _read_checked_symbols(findings: Findings, name: str) -> dict[str, int]:
    table = read_checked_table(findings, name, is_sorted=False) if findings.has_file(name) else None
    if table is None:
        return {}
    invalid_symbols = [symbol for symbol, symbol_id in table.items() if not symbol_id.isdecimal()]
    findings.add_finding(
        "error", name, "symbols do not have exactly one integer id", invalid_symbols
    )
    symbols = {
        symbol: int(symbol_id) for symbol, symbol_id in table.items() if symbol_id.isdecimal()
    }
    duplicate_ids = [
        str(symbol_id) for symbol_id, count in Counter(symbols.values()).items() if count > 1
    ]
    findings.add_finding("error", name, "ids are assigned to several symbols", duplicate_ids)
    if symbols.get("<eps>") != 0:
        findings.add_finding("error", name, "<eps> must have the id 0")
    return symbols


def _read_fields(path: Path) -> list[str]:
    return read_text(path).split()


def _check_oov(findings: Findings, words: dict[str, int]) -> None:
    if not findings.has_file("oov.txt"):
        return
    word, path = (
        " ".join(_read_fields(findings.directory / "oov.txt")),
        findings.directory / "oov.int",
    )
    if word not in words:
        findings.add_finding("error", "oov.txt", f"'{word}' is not in words.txt")
    elif not path.exists() or path.read_bytes().split() != [b"%d" % words[word]]:
        findings.add_finding("fixable", "oov.int", f"expected {words[word]}, the id of {word}")
        findings.repairs["oov.int"] = [str(words[word])]


def _check_phone_list(
    findings: Findings, name: str, phone_names: dict[int, str], known_ids: set[int]
) -> None:
    text = " ".join(_read_fields(findings.directory / name))
    if name == "topo":
        text = " ".join(re.findall(r"<ForPhones>(.*?)</ForPhones>", text))
    id_counts = Counter(map(int, re.findall(r"\d+", text)))
    if not id_counts:
        findings.add_finding("error", name, "the file lists no phones")
    unknown_ids = [str(symbol_id) for symbol_id in id_counts if symbol_id not in known_ids]
    findings.add_finding("error", name, "ids are not in phones.txt", unknown_ids)
    if name.endswith(("topo", "sets.int", "roots.int")):
        invalid_phones = [
            phone for symbol_id, phone in phone_names.items() if id_counts[symbol_id] != 1
        ]
        findings.add_finding("error", name, "phones are missing, or listed twice", invalid_phones)


def _check_fst(findings: Findings, name: str, inputs: set[int], outputs: set[int]) -> None:
    path, used_labels = findings.directory / name, (set[bytes](), set[bytes]())
    try:
        report = capture_output(make_command("fstinfo", path))
    except SenoneError as error:
        raise SenoneError(f"{path} is not an FST: {error}") from None
    if re.search(rb"# of (final )?states +0\n", report):
        findings.add_finding("error", name, "the FST has no states or no final state")
    with open_pipeline_output(make_command("fstprint", "--numeric", path)) as lines:
        for fields in map(bytes.split, lines):
            for labels, label in zip(used_labels, fields[2:4], strict=False):
                labels.add(label)
    for side, labels, known_ids in zip(
        ("input", "output"), used_labels, (inputs, outputs), strict=True
    ):
        unknown_ids = [str(label) for label in sorted({*map(int, labels)} - known_ids)]
        findings.add_finding(
            "error", name, f"{side} labels are not in the symbol table", unknown_ids
        )
