"""The reference as a path of its own lattice, with the graph cost that decoding would give it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import takewhile
from pathlib import Path

import numpy as np

from steps_py.core.text import write_table
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import (
    Pipeline,
    ProcessSubstitution,
    make_cat_command,
    make_command,
)
from steps_py.kaldi.execution.process import open_pipeline_output, run_pipelines
from steps_py.kaldi.lattice import Lattice
from steps_py.kaldi.objects import Ints, Longs
from steps_py.lang.langdir import LangDir
from steps_py.records.step import Step


def compute_word_costs(
    step: Step, lang: LangDir, texts: Mapping[str, Sequence[int]], ali_dir: Path
) -> dict[str, float]:
    """Return each aligned transcript's cost in G and L. Omit transcripts that G does not accept."""
    words, grammar = step.scratch_directory / "text.int", step.scratch_directory / "G_by_output.fst"
    write_table(words, {name: " ".join(map(str, text)) for name, text in texts.items()})
    run_pipelines(
        make_command("fstarcsort", "--sort_type=olabel", lang.path / "G.fst").redirect_to(grammar)
    )
    acceptors = make_command("transcripts-to-fsts", f"ark:{words}", "ark:-")
    phones = (
        make_cat_command(*list_job_files(ali_dir, "ali.{}.gz"))
        | make_command("ali-to-phones", ali_dir / "final.mdl", "ark:-", "ark:-")
        | make_command("transcripts-to-fsts", "ark:-", "ark:-")
    )
    phone_fsts = acceptors | make_command("fsttablecompose", lang.path / "L.fst", "ark:-", "ark:-")
    grammar_costs = dict(
        _iterate_best_path_costs(
            acceptors | make_command("fsttablecompose", grammar, "ark:-", "ark,t:-")
        )
    )
    lexicon_costs = _iterate_best_path_costs(
        phones
        | make_command(
            "fsttablecompose", "ark:-", ProcessSubstitution("ark:", phone_fsts), "ark,t:-"
        )
    )
    return {
        name: grammar_costs[name] + cost for name, cost in lexicon_costs if name in grammar_costs
    }


def _iterate_best_path_costs(source: Pipeline) -> Iterator[tuple[str, float]]:
    """Yield the key and best path cost of each acyclic FST in the text archive `source`."""
    with open_pipeline_output(source) as stream:
        for header in stream:
            rows = [line.split() for line in takewhile(bytes.strip, stream)]
            incoming_arcs: dict[bytes, list[tuple[bytes, float]]] = defaultdict(list)
            for row in rows:
                target = row[1] if len(row) > 2 else b"end"
                incoming_arcs[target].append((row[0], float(row[-1]) if len(row) in (2, 5) else 0))
            best: dict[bytes, float] = {}
            predecessors = {
                state: [arc[0] for arc in arcs] for state, arcs in incoming_arcs.items()
            }
            for state in TopologicalSorter(predecessors).static_order():
                best[state] = min(
                    (best[source_state] + cost for source_state, cost in incoming_arcs[state]),
                    default=0,
                )
            if math.isfinite(best.get(b"end", math.inf)):
                yield header.decode().strip(), best[b"end"]


def find_word_path(lattice: Lattice, words: Sequence[int]) -> Longs | None:
    """Return the arcs of a path with `words`, if any. A determinised lattice has at most one."""
    first_arcs = np.searchsorted(lattice.sources, np.arange(lattice.num_states + 1)).tolist()
    labels, targets = lattice.words.tolist(), lattice.targets.tolist()
    backpointers: dict[tuple[int, int], tuple[int, tuple[int, int]]] = {}
    stack, search_state = [(0, 0)], (lattice.num_states - 1, len(words))
    while stack and search_state not in backpointers:
        node = state, word_count = stack.pop()
        for arc in range(first_arcs[state], first_arcs[state + 1]):
            if not labels[arc] or (word_count < len(words) and labels[arc] == words[word_count]):
                successor = targets[arc], word_count + bool(labels[arc])
                if successor not in backpointers:
                    backpointers[successor] = arc, node
                    stack.append(successor)
    arcs = []
    while search_state in backpointers:
        arc, search_state = backpointers[search_state]
        arcs.append(arc)
    return np.array(arcs[::-1]) if arcs else None


def add_reference_path(
    lattice: Lattice, words: Sequence[int], ids: Ints, graph_cost: float
) -> Lattice:
    """Add a path with an empty arc for each of `words`, then an arc with `ids` and the cost."""
    count, last = len(words), lattice.num_states - 1
    states, zeros = np.arange(count + 1), np.zeros(count)

    def prepend_values(added: Sequence[float] | np.ndarray, old: np.ndarray) -> np.ndarray:
        return np.concatenate([added, old]).astype(old.dtype)

    extended = Lattice(
        lattice.num_states + count,
        lattice.num_frames,
        prepend_values(states, lattice.sources + count * (lattice.sources > 0).astype(np.int32)),
        prepend_values([*states[1:], last + count], lattice.targets + count),
        prepend_values([*words, 0], lattice.words),
        prepend_values([*zeros, graph_cost], lattice.graph_costs),
        prepend_values([*zeros, 0], lattice.acoustic_costs),
        prepend_values([*zeros, 0], lattice.times),
        prepend_values([*zeros, 0], lattice.id_starts + len(ids)),
        prepend_values(ids, lattice.ids),
    )
    return extended.select_arcs(np.argsort(extended.sources, kind="stable"))


def split_by_history(lattice: Lattice, labels: Ints) -> tuple[Lattice, Ints]:
    """Split states by the last non-zero label before them, and also return it for each arc."""
    last = lattice.num_states - 1
    histories: dict[int, set[int]] = defaultdict(set, {0: {0}})
    copies = []
    ends = zip(lattice.sources.tolist(), lattice.targets.tolist(), labels.tolist(), strict=True)
    for arc, (source, target, label) in enumerate(ends):
        for history in histories[source]:
            next_history = 0 if target == last else label or history
            histories[target].add(next_history)
            copies.append((source, history, arc, target, next_history))
    table = np.array(sorted(copies))
    states = np.concatenate([table[:, :2], table[:, 3:]])
    distinct, state_indices = np.unique(states, axis=0, return_inverse=True)
    sources, targets = state_indices.astype(np.int32).reshape(2, -1)
    split = lattice.select_arcs(table[:, 2])
    split = split._replace(num_states=len(distinct), sources=sources, targets=targets)
    return split, table[:, 1].astype(np.int32)
