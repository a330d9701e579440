"""Matrices, vectors and integer vectors. The only module that uses kaldiio.

kaldiio unpickles some entries and does not validate sizes, so it only receives validated bytes.
Its licence is for evaluation only, so it is imported only for what recognition does not need.
"""

import struct
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from steps_py.core.text import write_lines
from steps_py.kaldi.stream import (
    BINARY_MARK,
    FormatError,
    add_error_context,
    consume_binary_marker,
    read_exactly,
    read_int,
    read_token,
)

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]

_ELEMENT_BYTES = {"FM": 4, "DM": 8, "FV": 4, "DV": 8, "CM": 1, "CM2": 2, "CM3": 1}
_SIZED_INT = np.dtype([("size", "i1"), ("value", "<i4")])


def read_floats(stream: BufferedReader) -> Floats:
    """Read a binary or text matrix or vector from `stream`, as float32."""
    return read_binary_floats(stream) if consume_binary_marker(stream) else read_text_floats(stream)


def read_binary_floats(stream: BufferedReader) -> Floats:
    type_token = read_token(stream) if stream.peek(1)[:1].isalpha() else ""
    if type_token not in _ELEMENT_BYTES:
        raise FormatError("the object is not a matrix or a vector of floats")
    if type_token.startswith("CM"):
        header = read_exactly(stream, 16)
        rows, columns = struct.unpack("<8xii", header)
    elif type_token.endswith("M"):
        header = read_exactly(stream, 10)
        rows, columns = struct.unpack("<xixi", header)
    else:
        header = read_exactly(stream, 5)
        rows, columns = 1, struct.unpack("<xi", header)[0]
    if min(rows, columns) < 0 or (not type_token.startswith("CM") and set(header[::5]) != {4}):
        raise FormatError(f"corrupt matrix header: {rows} rows, {columns} columns")
    size = rows * columns * _ELEMENT_BYTES[type_token] + (8 * columns if type_token == "CM" else 0)
    content = read_exactly(stream, size)
    with np.errstate(all="ignore"):  # Callers name the utterance whose values are not finite.
        if not type_token.startswith("CM"):
            values = np.frombuffer(content, f"<f{_ELEMENT_BYTES[type_token]}").astype(np.float32)
            return values.reshape(rows, columns) if type_token.endswith("M") else values
        from kaldiio import matio

        entry = b"".join([BINARY_MARK, type_token.encode(), b" ", header, content])
        return np.array(matio.read_matrix_or_vector(BytesIO(entry)), np.float32, order="C")


def read_text_floats(stream: BufferedReader) -> Floats:
    while (line := stream.readline()).isspace():
        pass
    if not line.lstrip().startswith(b"["):
        raise FormatError("the object is not a matrix or a vector of floats")
    lines = [line.lstrip()[1:]]
    while b"]" not in lines[-1]:
        lines.append(stream.readline())
        if not lines[-1]:
            raise FormatError("the matrix has no closing bracket; the file is truncated")
    rows = [row for line in lines if (row := line.partition(b"]")[0].split())]
    try:
        values = np.array(rows, np.float32)
    except ValueError:
        raise FormatError("the matrix has rows of unequal length, or a non-numeric value") from None
    return values.ravel() if len(lines) == 1 else values


def write_floats(stream: IO[bytes], values: NDArray[np.floating], binary: bool = True) -> None:
    if binary and values.ndim == 2 and values.dtype == np.float32 and values.size:
        # Scores are large, and kaldiio would copy them first.
        stream.write(
            BINARY_MARK + b"FM " + struct.pack("<bibi", 4, len(values), 4, values.shape[1])
        )
        stream.write(np.ascontiguousarray(values).data)
        return
    from kaldiio import matio

    if binary:
        matio.write_array(stream, values)
    else:
        matio.write_array_ascii(stream, values, ".9g")


def read_ints(stream: BufferedReader) -> Ints:
    """Read an archive's binary or text integer vector from `stream`."""
    message = "the object is not a vector of integers, such as an alignment"
    if not consume_binary_marker(stream):
        try:
            return np.array(stream.readline().split(), np.int32)
        except (ValueError, OverflowError):
            raise FormatError(message) from None
    if stream.peek(1)[:1].isalpha():
        raise FormatError(message)
    items = np.frombuffer(read_exactly(stream, 5 * read_int(stream)), _SIZED_INT)
    # A posterior starts like an integer vector, but has more data before the next key.
    if (items["size"] != 4).any() or stream.peek(1)[:1] == b"\4":
        raise FormatError(message)
    return items["value"].astype(np.int32)


def write_ints(stream: IO[bytes], values: NDArray[np.integer]) -> None:
    items = np.empty(len(values) + 1, _SIZED_INT)
    items["size"], items["value"][0], items["value"][1:] = 4, len(values), values
    stream.write(BINARY_MARK + items.tobytes())


def load_floats(path: Path) -> Floats:
    """Read the single matrix or vector in the file `path`."""
    with path.open("rb") as stream, add_error_context(path):
        return read_floats(stream)


def save_text_vector(path: Path, values: NDArray[np.floating]) -> None:
    write_lines(path, [f" [ {' '.join(f'{value:.9g}' for value in values)} ]"])
