"""Samples the arcs of a binary OpenFst file without loading the whole graph."""

from io import BufferedReader
from pathlib import Path

import numpy as np

from steps_py.kaldi.stream import FormatError, add_error_context, read_exactly, read_struct

FST_MAGIC = 2125659606
_ARC = np.dtype([("ilabel", "<i4"), ("olabel", "<i4"), ("cost", "<f4"), ("target", "<i4")])


def sample_arcs(path: Path, max_count: int) -> np.ndarray:
    """Return about the first `max_count` arcs, with the fields ilabel, olabel, cost and target.

    Return an empty array for an FST type other than const or vector, or one with symbol tables.
    """
    with path.open("rb") as stream, add_error_context(path):
        if read_struct(stream, "i")[0] != FST_MAGIC:
            raise FormatError("not a binary FST: the magic number is wrong")
        fst_type, arc_type = (read_exactly(stream, read_struct(stream, "i")[0]) for _ in range(2))
        _version, flags, _properties, _start, state_count, arc_count = read_struct(stream, "iiQqqq")
        has_symbol_tables = flags & 3
        if has_symbol_tables or arc_type != b"standard" or fst_type not in (b"const", b"vector"):
            return np.empty(0, _ARC)
        if fst_type == b"vector":
            return np.frombuffer(_read_vector_arcs(stream, state_count, max_count), _ARC)
        _skip_const_states(stream, state_count, is_aligned=bool(flags & 4))
        return np.frombuffer(read_exactly(stream, min(arc_count, max_count) * _ARC.itemsize), _ARC)


def _skip_const_states(stream: BufferedReader, state_count: int, is_aligned: bool) -> None:
    if state_count < 0:
        raise FormatError(f"the header declares a negative state count, {state_count}")
    alignment, position = 16 if is_aligned else 1, stream.tell()
    position += -position % alignment + 20 * state_count
    stream.seek(position + -position % alignment)


def _read_vector_arcs(stream: BufferedReader, state_count: int, max_count: int) -> bytearray:
    arcs = bytearray()
    for _ in range(state_count):
        _final_cost, arc_count = read_struct(stream, "fq")
        arcs += read_exactly(stream, arc_count * _ARC.itemsize)
        if len(arcs) >= max_count * _ARC.itemsize:
            break
    return arcs
