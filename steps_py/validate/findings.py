"""The validation findings of a directory, and the file contents that repair them."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from steps_py.core.errors import SenoneError
from steps_py.records.backup import Backup
from steps_py.records.record import replace_text

_MAX_EXAMPLE_COUNT = 3

Kind = Literal["error", "fixable", "note"]


class Finding(NamedTuple):
    kind: Kind
    text: str


@dataclass
class Findings:
    directory: Path
    entries: list[Finding] = field(default_factory=list)
    repairs: dict[str, list[str]] = field(default_factory=dict)
    """The repaired lines of each file, by file name."""

    def add_finding(
        self, kind: Kind, name: str, message: str, items: Collection[str] | None = None
    ) -> None:
        """Record `message` for the file `name`, unless `items`, the affected keys, is empty."""
        if items is None:
            self.entries.append(Finding(kind, f"{self.directory / name}: {message}"))
        elif items:
            suffix = f" and {len(items) - _MAX_EXAMPLE_COUNT} more" * (
                len(items) > _MAX_EXAMPLE_COUNT
            )
            self.add_finding(
                kind, name, f"{message}: {', '.join(islice(items, _MAX_EXAMPLE_COUNT))}{suffix}"
            )

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a SenoneError or OSError from the `with` block as a finding, and suppress it."""
        try:
            yield
        except (SenoneError, OSError) as error:
            self.entries.append(Finding("error", str(error)))

    def has_file(self, name: str, is_required: bool = True) -> bool:
        exists = (self.directory / name).is_file()
        if is_required and not exists:
            self.add_finding("error", name, "no such file")
        return exists

    def discard_repair(self, name: str) -> None:
        """Leave the file `name` unchanged, and remove its findings of the kind `fixable`."""
        self.repairs.pop(name, None)
        prefix = f"{self.directory / name}: "
        self.entries = [
            finding
            for finding in self.entries
            if finding.kind != "fixable" or not finding.text.startswith(prefix)
        ]

    def list_messages(self, kind: Kind) -> list[str]:
        return [finding.text for finding in self.entries if finding.kind == kind]

    def apply_repairs(self) -> Path | None:
        """Write the repaired files, and return the backup of the originals, if there are any.

        A symbolic link stays a link, and its target is repaired. File modes are kept.
        """
        backup = Backup(self.directory)
        existing_names = [name for name in self.repairs if (self.directory / name).exists()]
        for name in existing_names:
            backup.copy_file(name)
        for name, lines in self.repairs.items():
            path = (self.directory / name).resolve()
            replace_text(path, "".join(f"{line}\n" for line in lines))
            if backup.path and name in existing_names:
                shutil.copymode(backup.path / name, path)
        return backup.path
