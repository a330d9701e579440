"""Advisory locks, which the system releases when their process ends."""

import errno
import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from steps_py.core.errors import SenoneError

_LOCK_TIMEOUT_SECONDS = 2
"""A process that was just killed takes a moment to release its lock."""


@contextmanager
def hold_lock(lock_path: Path, guarded_path: Path) -> Iterator[None]:
    """Hold `lock_path` exclusively, or raise a SenoneError that names `guarded_path`."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with lock_path.open("w") as lock_file:
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while not _try_lock(lock_file):
            if time.monotonic() > deadline:
                raise SenoneError(
                    f"timed out after {_LOCK_TIMEOUT_SECONDS} s waiting for {lock_path}: "
                    f"another senone process is using {guarded_path}"
                )
            time.sleep(0.05)
        yield


def _try_lock(lock_file: IO[str]) -> bool:
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems do not support locks.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return True
