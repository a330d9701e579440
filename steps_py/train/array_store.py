"""A key-value store of arrays in one file, with random access."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ALIGNMENT = 8


class DiskArrayStore:
    def __init__(self, path: Path) -> None:
        self._file = path.open("w+b")
        self._entries: dict[str, tuple[int, int, list[tuple[int, Any, tuple[int, ...]]]]] = {}

    def iterate_shapes(self) -> Iterator[tuple[str, list[tuple[int, ...]]]]:
        """Yield each key, with the shapes of its arrays."""
        for key, (_, _, layout) in self._entries.items():
            yield key, [shape for _, _, shape in layout]

    def put_arrays(self, key: str, values: Iterable[ArrayLike]) -> None:
        start, layout = self._file.tell(), []
        for array in map(np.asarray, values):
            layout.append((self._file.tell() - start, array.dtype, array.shape))
            self._file.write(array.tobytes() + bytes(-array.nbytes % _ALIGNMENT))
        self._file.flush()
        self._entries[key] = (start, self._file.tell() - start, layout)

    def get_arrays(self, key: str) -> list[NDArray[Any]]:
        start, size, layout = self._entries[key]
        # Not mmap, whose pages would count towards the resident set size until reclaimed.
        content = np.empty(size, np.uint8)
        os.preadv(self._file.fileno(), [content.data], start)
        return [np.ndarray(shape, dtype, content, offset) for offset, dtype, shape in layout]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


@contextmanager
def open_array_stores(directory: Path) -> Iterator[Callable[[str], DiskArrayStore]]:
    """Yield a function that creates a named store in `directory`. Close all stores on exit."""
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(DiskArrayStore(directory / name))
