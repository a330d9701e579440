"""Best-path search on a parsed lattice, for any LM weight and word insertion penalty."""

import numpy as np
from numba import njit

from steps_py.kaldi.lattice import Lattice
from steps_py.kaldi.objects import Doubles, Ints, Longs


def compute_arc_costs(lattice: Lattice, lm_weight: float, penalty: float) -> Doubles:
    """Return the total cost of each arc of `lattice`.

    Acoustic costs are divided by `lm_weight`, and `penalty` is added for each word.
    """
    costs = lattice.graph_costs + lattice.acoustic_costs.astype(np.float64) / lm_weight
    costs += penalty * (lattice.words != 0)
    return costs


def find_best_arcs(lattice: Lattice, lm_weight: float, penalty: float) -> Longs:
    """Return the arc indices of the best path of `lattice`, under `compute_arc_costs`."""
    costs = compute_arc_costs(lattice, lm_weight, penalty)
    arcs: Longs = _find_shortest_path(lattice.num_states, lattice.sources, lattice.targets, costs)
    return arcs


def find_best_words(lattice: Lattice, lm_weight: float, penalty: float) -> tuple[int, ...]:
    if not len(lattice.words):
        return ()
    words = lattice.words[find_best_arcs(lattice, lm_weight, penalty)]
    return tuple(words[words != 0].tolist())


@njit(cache=True)
def _find_shortest_path(num_states: int, sources: Ints, targets: Ints, costs: Doubles) -> Longs:
    best_costs = np.full(num_states, np.inf)
    best_costs[0] = 0
    backpointers = np.full(num_states, -1)
    for arc in range(len(costs)):
        cost = best_costs[sources[arc]] + costs[arc]
        if cost < best_costs[targets[arc]]:
            best_costs[targets[arc]], backpointers[targets[arc]] = cost, arc
    path = np.empty(num_states, np.int64)
    state, start_index = num_states - 1, num_states
    while backpointers[state] >= 0:
        start_index -= 1
        path[start_index] = backpointers[state]
        state = sources[backpointers[state]]
    return path[start_index:]
