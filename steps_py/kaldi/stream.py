"""Reads Kaldi's basic types from a stream that may be truncated or in another format."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import Any

from steps_py.core.errors import SenoneError

BINARY_MARK = b"\0B"
MAX_OBJECT_BYTES = 2**31
_MAX_TOKEN_BYTES = 4096
_CHUNK_BYTES = 2**24


class FormatError(Exception):
    """A malformed Kaldi object. `add_error_context` adds its location to the message."""


@contextmanager
def add_error_context(location: object) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise SenoneError(f"{location}: {error}") from None


def read_exactly(stream: BufferedReader, size: int) -> bytes:
    if not 0 <= size <= MAX_OBJECT_BYTES:
        raise FormatError(f"the header declares {size} bytes; the limit is {MAX_OBJECT_BYTES}")
    chunks = []
    while size:  # In chunks, so that a corrupt header cannot cause a large allocation.
        chunks.append(stream.read(min(size, _CHUNK_BYTES)))
        if not chunks[-1]:
            raise FormatError(
                f"unexpected EOF with {size} bytes left to read; the file is truncated"
            )
        size -= len(chunks[-1])
    return b"".join(chunks)


def read_struct(stream: BufferedReader, layout: str) -> tuple[Any, ...]:
    return struct.unpack("<" + layout, read_exactly(stream, struct.calcsize("<" + layout)))


def read_int(stream: BufferedReader) -> int:
    size, value = read_struct(stream, "bi")
    if size != 4:
        raise FormatError(f"expected a 4-byte integer, got the size {size}; the file is corrupt")
    return int(value)


def read_token(stream: BufferedReader) -> str:
    """Read the next token and one delimiter from `stream`. Return an empty string at EOF."""
    token = bytearray()
    while (byte := stream.read(1)) and not (token and byte.isspace()):
        if not byte.isspace():
            token += byte
        if len(token) > _MAX_TOKEN_BYTES:
            raise FormatError(f"a key or tag exceeds {_MAX_TOKEN_BYTES} bytes; the file is corrupt")
    return token.decode(errors="replace")


def consume_binary_marker(stream: BufferedReader) -> bool:
    """Consume BINARY_MARK if `stream` is positioned at it, and return whether it was."""
    if stream.peek(1)[:1] != BINARY_MARK[:1]:
        return False
    if read_exactly(stream, 2) != BINARY_MARK:
        raise FormatError("invalid binary marker: neither a binary nor a text Kaldi object")
    return True
