"""Validates files of `key value` lines against the format that Kaldi's scripts require."""

import codecs
from collections.abc import Mapping

from steps_py.core.text import read_keyed_lines
from steps_py.validate.findings import Findings


def read_checked_table(
    findings: Findings, name: str, is_sorted: bool = True
) -> dict[str, str] | None:
    """Read the table `name`, and record its format errors in `findings`.

    Return None if it is unreadable or has conflicting values for a key. If `is_sorted` is true, its
    keys must be sorted.
    """
    path = findings.directory / name
    table: dict[str, str] = {}
    repeated: list[str] = []
    conflicts: list[str] = []
    with findings.collect_errors():
        for line_number, key, remainder in read_keyed_lines(path):
            # Whitespace is significant in a path or a command.
            value = remainder if name.endswith(".scp") else " ".join(remainder.split())
            if key in table:
                (repeated if table[key] == value else conflicts).append(
                    f"{key} (line {line_number})"
                )
            table.setdefault(key, value)
        findings.add_finding("error", name, "keys appear twice, with different values", conflicts)
        if conflicts:
            return None
        content = path.read_bytes()
        format_checks = {
            "a byte-order mark": content.startswith(codecs.BOM_UTF8),
            "carriage returns": b"\r" in content,
            "blank lines": not all(map(bytes.strip, content.splitlines())),
            "no line break at its end": content[-1:] not in b"\r\n",
            "unsorted keys": is_sorted and list(table) != sorted(table),
            f"repeated lines, such as {''.join(repeated[:1])}": bool(repeated),
        }
        if format_errors := [
            description for description, applies in format_checks.items() if applies
        ]:
            findings.add_finding("fixable", name, f"the file has {', '.join(format_errors)}")
            replace_table(findings, name, table, is_sorted)
        return table
    return None


def replace_table(
    findings: Findings, name: str, table: Mapping[str, str], is_sorted: bool = True
) -> None:
    keys = sorted(table) if is_sorted else table
    findings.repairs[name] = [f"{key} {table[key]}".rstrip() for key in keys]
