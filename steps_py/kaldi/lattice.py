"""Kaldi's binary CompactLattice as flat arrays, with arcs in topological order."""

from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from steps_py.core.errors import require_files
from steps_py.kaldi.archive import read_archive
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import make_cat_command, make_command
from steps_py.kaldi.fst import FST_MAGIC
from steps_py.kaldi.objects import Doubles, Floats, Ints, Longs
from steps_py.kaldi.stream import FormatError, read_exactly, read_struct

_INFINITY_BITS = int(np.float32(np.inf).view(np.int32))
_STATE_WORDS = 5
"""A state with no arcs and no transition-ids: two costs, a length and a 64-bit arc count."""
_ARC_WORDS = 6


class Lattice(NamedTuple):
    """State 0 is the start. Final weights are arcs into the last state, the only final one.

    Arc `a` covers the frames from `times[a]`, with the transition-ids
    `ids[id_starts[a]:id_starts[a + 1]]`. An empty lattice has no arcs.
    """

    num_states: int
    num_frames: int
    sources: Ints
    targets: Ints
    words: Ints
    graph_costs: Floats | Doubles
    acoustic_costs: Floats
    times: Ints
    id_starts: Ints
    ids: Ints

    def sum_per_arc(self, values: np.ndarray) -> Doubles:
        """Sum `values`, which has one element for each of `ids`, over each arc."""
        cumulative_sums = np.zeros(len(values) + 1)
        np.cumsum(values, dtype=np.float64, out=cumulative_sums[1:])
        return np.diff(cumulative_sums[self.id_starts])

    def select_arcs(self, arcs: Longs) -> "Lattice":
        """Return a lattice with the same states and only the arcs at the indices `arcs`."""
        lengths = np.diff(self.id_starts)[arcs]
        starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        indices = np.repeat(self.id_starts[arcs] - starts[:-1], lengths) + np.arange(starts[-1])
        names = ("sources", "targets", "words", "graph_costs", "acoustic_costs", "times")
        selected_fields = {name: getattr(self, name)[arcs] for name in names}
        return self._replace(**selected_fields, id_starts=starts, ids=self.ids[indices])


def read_lattices(directory: Path) -> Iterator[tuple[str, Lattice]]:
    """Yield each utterance id and lattice of `directory`, from lat.JOB.gz or else lat.scp."""
    index = directory / "lat.scp"
    if index.exists() and not (directory / "lat.1.gz").exists():
        sources = {index: make_command("lattice-copy", f"scp:{index}", "ark:-")}
    else:
        require_files(directory, "a directory of lattices", "lat.1.gz")
        copy = make_command("lattice-copy", "ark:-", "ark:-")
        sources = {
            path: make_cat_command(path) | copy for path in list_job_files(directory, "lat.{}.gz")
        }
    for path, source in sources.items():
        yield from read_archive(source, path, read_lattice)


def read_lattice(stream: BufferedReader) -> Lattice:
    if read_struct(stream, "i")[0] != FST_MAGIC:
        raise FormatError("not a binary lattice: the FST magic number is wrong")
    type_names = [read_exactly(stream, read_struct(stream, "i")[0]) for _ in range(2)]
    _version, symbol_tables, _properties, start, num_states, _arcs = read_struct(stream, "iiQqqq")
    if type_names != [b"vector", b"compactlattice44"] or symbol_tables:
        raise FormatError("the FST is not a compact lattice without symbol tables")
    if not -1 <= start < num_states < 2**28:
        raise FormatError(f"corrupt lattice header: start state {start}, {num_states} states")

    # The header has no byte count, and the next key must remain in the stream, so each
    # iteration reads only the minimum size of the rest of the lattice.
    body = bytearray()
    cursor = np.array([0, num_states, -1, 0])
    while missing_count := _count_missing_words(np.frombuffer(body, np.int32), cursor):
        if missing_count < 0:
            raise FormatError("corrupt lattice state: invalid arc count or transition-id count")
        body += read_exactly(stream, 4 * missing_count)
    error_code, *fields = _parse_lattice_body(
        np.frombuffer(body, np.int32), start, num_states, cursor[3]
    )
    if error_code:
        raise FormatError(f"the lattice has {_ERROR_DESCRIPTIONS[error_code]}")
    lattice = Lattice(*fields)
    if not all(
        costs.min(initial=0) > -np.inf for costs in (lattice.graph_costs, lattice.acoustic_costs)
    ):
        raise FormatError("the lattice has a cost that is NaN or minus infinity")
    return lattice


@njit(cache=True)
def _count_missing_words(data: Ints, cursor: Longs) -> int:
    """Advance `cursor` over `data`, and return the minimum number of 32-bit words still to read.

    `cursor` holds the position, the remaining state count, the remaining arc count (-1 between
    states) and the parsed arc count. Return -1 if a state is corrupt.
    """
    position, states_left, arcs_left, arcs_seen = cursor
    missing_count = 0
    while states_left:
        in_state = arcs_left >= 0
        length_index, fixed_size = (
            (position + 4, _ARC_WORDS) if in_state else (position + 2, _STATE_WORDS)
        )
        length = data[length_index] if length_index < len(data) else 0
        if length < 0:
            return -1
        end = position + fixed_size + length
        if end > len(data):
            remaining_size = _ARC_WORDS * max(arcs_left - 1, 0) + _STATE_WORDS * (states_left - 1)
            missing_count = end + remaining_size - len(data)
            break
        if in_state:
            arcs_left -= 1
            arcs_seen += 1
        elif data[end - 2] < 0 or data[end - 1] != 0:
            return -1
        else:
            arcs_left = data[end - 2]
        position = end
        if arcs_left == 0:
            states_left, arcs_left = states_left - 1, -1
    cursor[0], cursor[1], cursor[2], cursor[3] = position, states_left, arcs_left, arcs_seen
    return missing_count


_ERROR_DESCRIPTIONS = {
    1: "an arc to a nonexistent state",
    2: "a cycle",
    3: "paths of different lengths",
}


@njit(cache=True)
def _parse_lattice_body(data: Ints, start: int, num_states: int, num_arcs: int) -> tuple[Any, ...]:
    """Parse `data`. Return a key of _ERROR_DESCRIPTIONS or 0, then the fields of a Lattice."""
    error_code = 0
    weight_offsets = np.empty(num_arcs + num_states, np.int64)
    arc_target = np.empty(num_arcs + num_states, np.int32)
    first_arc = np.zeros(num_states + 2, np.int64)
    position = count = 0
    for state in range(num_states):
        if data[position] != _INFINITY_BITS and data[position + 1] != _INFINITY_BITS:
            weight_offsets[count], arc_target[count] = position, num_states
            count += 1
        position += _STATE_WORDS + data[position + 2]
        for _ in range(data[position - 2]):
            weight_offsets[count] = position + 2
            position += _ARC_WORDS + data[position + 4]
            arc_target[count] = data[position - 1]
            if not 0 <= data[position - 1] < num_states:
                error_code = 1
            count += 1
        first_arc[state + 1] = count
    first_arc[num_states + 1] = count

    order = np.empty(0, np.int32)
    if start >= 0 and not error_code:
        order = _compute_reverse_postorder(first_arc, arc_target, start, num_states)
    rank = np.full(num_states + 1, -1, np.int32)
    rank[order] = np.arange(len(order))
    time = np.full(num_states + 1, -1, np.int32)
    time[start] = 0
    sources, targets, words, times = np.empty((4, count), np.int32)
    cost_bits = np.empty((2, count), np.int32)
    id_starts = np.zeros(count + 1, np.int32)
    ids = np.empty(len(data), np.int32)
    output_count = 0
    for index in range(len(order)):
        state = int(order[index])
        for arc in range(first_arc[state], first_arc[state + 1]):
            weight_offset, target = weight_offsets[arc], arc_target[arc]
            length = data[weight_offset + 2]
            if rank[target] <= index:
                error_code = 2
            elif time[target] >= 0 and time[target] != time[state] + length:
                error_code = error_code or 3
            time[target] = time[state] + length
            sources[output_count], targets[output_count], times[output_count] = (
                index,
                rank[target],
                time[state],
            )
            words[output_count] = 0 if target == num_states else data[weight_offset - 1]
            cost_bits[0, output_count], cost_bits[1, output_count] = (
                data[weight_offset],
                data[weight_offset + 1],
            )
            id_starts[output_count + 1] = id_starts[output_count] + length
            for offset in range(length):
                ids[id_starts[output_count] + offset] = data[weight_offset + 3 + offset]
            output_count += 1
    if time[num_states] < 0:
        output_count = 0
    costs = cost_bits.view(np.float32)
    return (
        error_code,
        len(order),
        max(time[num_states], 0),
        sources[:output_count],
        targets[:output_count],
        words[:output_count],
        costs[0, :output_count],
        costs[1, :output_count],
        times[:output_count],
        id_starts[: output_count + 1],
        ids[: id_starts[output_count]],
    )


@njit(cache=True)
def _compute_reverse_postorder(first_arc: Longs, arc_target: Ints, start: int, final: int) -> Ints:
    """Return the states reachable from `start` in topological order, with `final` last."""
    order, stack = np.empty((2, final + 1), np.int32)
    next_arc = first_arc.copy()
    visited = np.zeros(final + 1, np.bool_)
    visited[start] = visited[final] = True
    order[final], stack[0] = final, start
    start_index, depth = final, 1
    while depth:
        state = stack[depth - 1]
        if next_arc[state] == first_arc[state + 1]:
            start_index, depth = start_index - 1, depth - 1
            order[start_index] = state
            continue
        target = arc_target[next_arc[state]]
        next_arc[state] += 1
        if not visited[target]:
            visited[target], stack[depth] = True, target
            depth += 1
    return order[start_index:]
