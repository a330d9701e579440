"""The --overwrite setting, and the backups of files that senone did not write."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from pathlib import Path

from steps_py.core.errors import SenoneError

BACKUP_DIR = ".backup"
OVERWRITE = ContextVar("overwrite", default=False)
"""Whether the current command was given --overwrite true."""
_MAX_LISTED_FILES = 20


@contextmanager
def enable_overwrite(is_enabled: bool = True) -> Iterator[None]:
    """Make steps behave as with --overwrite true inside the `with` block, if `is_enabled`."""
    token = OVERWRITE.set(is_enabled)
    try:
        yield
    finally:
        OVERWRITE.reset(token)


def require_overwrite(directory: Path, names: Collection[str], writer: str) -> None:
    """Raise SenoneError if there are `names` that `writer` may not replace without --overwrite."""
    if names and not OVERWRITE.get():
        raise SenoneError(
            f"{directory} has files that {writer} did not write, or that have changed since it "
            f"did: {format_names(names)}. Choose another output, or add --overwrite true to move "
            f"them to {directory / BACKUP_DIR}"
        )


def format_names(names: Collection[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_FILES
    listed = ", ".join(sorted(names)[:_MAX_LISTED_FILES])
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


class Backup:
    """One numbered subdirectory of `directory`/.backup, created on first use."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.path: Path | None = None

    def copy_file(self, name: str) -> None:
        """Copy the content of `name`, which is relative to the directory. Links are followed."""
        shutil.copy2(self._directory / name, self._prepare_destination(name))

    def move_files(self, names: Collection[str]) -> None:
        """Move `names`. A symbolic link keeps its target, wherever that then is."""
        root = self._directory.resolve()
        targets = {name: (root / name).resolve() for name in names if (root / name).is_symlink()}
        moved_paths = {root / name for name in names}
        for name in names:
            destination = self._prepare_destination(name)
            if (target := targets.get(name)) is None:
                shutil.move(root / name, destination)
                continue
            if target in moved_paths:
                target = self._prepare_destination(str(target.relative_to(root))).resolve()
            destination.symlink_to(os.path.relpath(target, destination.parent.resolve()))
            (root / name).unlink()

    def _prepare_destination(self, name: str) -> Path:
        if self.path is None:
            candidates = (self._directory / BACKUP_DIR / str(number) for number in count(1))
            self.path = next(path for path in candidates if not path.exists())
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name
