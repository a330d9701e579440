"""Progress reporting on standard error: a bar on a terminal, and periodic lines otherwise."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self

_LOG_INTERVAL_SECONDS = 30


def log_message(message: str) -> None:
    if sys.stderr.isatty():
        from tqdm import tqdm

        tqdm.write(message, file=sys.stderr)
    else:
        print(message, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, label: str, total: int, unit: str) -> None:
        self._label, self._total, self._unit = label, total, unit
        self.completed_count = 0
        self._last_log_time = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                desc=label, total=total, unit=f" {unit}", unit_scale=total > 9999, leave=False
            )

    def add_completed(self, count: int = 1) -> None:
        self.completed_count += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            log_message(f"{self._label}: {self.completed_count} of {self._total} {self._unit}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()


def track_progress[Item](
    items: Iterable[Item], label: str, total: int, unit: str
) -> Iterator[Item]:
    with Progress(label, total, unit) as progress:
        for item in items:
            yield item
            progress.add_completed()
