"""CPU count, allocator settings and installation paths."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
RESOURCE_ROOT = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent
"""The directory of conf/, egs/ and local/: inside the package in a wheel, and else beside it."""

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def count_available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def disable_heap_trimming() -> None:
    """Configure glibc's malloc to retain freed memory instead of returning it to the system.

    Otherwise the page faults on each batch's tensors take a quarter of the training time.
    """
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def get_cache_directory() -> Path:
    """Return the per-user cache directory for installed programs and downloaded corpora."""
    if configured_path := os.environ.get("SENONE_CACHE"):
        return Path(configured_path).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "senone"
