import pytest
from hypothesis import given
from hypothesis import strategies as st

from steps_py.core.errors import SenoneError
from steps_py.kaldi.best_path import find_best_words
from steps_py.kaldi.lattice import read_lattice
from tests.support import (
    encode_lattices,
    make_random_lattice,
    parse_archive,
    parse_lattice,
    run_kaldi,
)

seeds = st.integers(0, 10**6)


def iterate_paths(lattice, state, time):
    if state == lattice.num_states - 1:
        yield (), ()
    for arc in (lattice.sources == state).nonzero()[0]:
        assert lattice.times[arc] == time
        ids = tuple(lattice.ids[lattice.id_starts[arc] : lattice.id_starts[arc + 1]])
        word = (lattice.words[arc],) if lattice.words[arc] else ()
        for later_words, later_ids in iterate_paths(lattice, lattice.targets[arc], time + len(ids)):
            yield word + later_words, ids + later_ids


@given(seeds)
def test_read_lattice_preserves_paths_and_sorts_arcs_topologically(seed):
    text, paths = make_random_lattice(seed)
    first, second = parse_archive(encode_lattices(text + b"next" + text), read_lattice).values()
    assert sorted(iterate_paths(second, 0, 0)) == sorted((words, ids) for words, ids, _, _ in paths)
    assert first.num_frames == len(paths[0][1])
    assert (first.sources < first.targets).all()
    assert list(first.sources) == sorted(first.sources)


@given(seeds, st.integers(1, 20), st.sampled_from([0, 0.5, 1]))
def test_best_path_matches_lattice_best_path(seed, lm_weight, penalty):
    text, _ = make_random_lattice(seed)
    penalised = run_kaldi(
        "lattice-add-penalty", f"--word-ins-penalty={penalty}", "ark:-", "ark:-", stdin=text
    )
    scale = f"--acoustic-scale={1 / lm_weight}"
    expected = run_kaldi("lattice-best-path", scale, "ark:-", "ark,t:-", stdin=penalised).split()[
        1:
    ]
    assert find_best_words(parse_lattice(text), lm_weight, penalty) == tuple(map(int, expected))


@given(seeds, st.floats(0, 0.999, allow_subnormal=False))
def test_truncated_lattice_raises_error(seed, fraction):
    archive = encode_lattices(make_random_lattice(seed)[0])
    with pytest.raises(SenoneError, match=r"utt: .*truncated"):
        parse_archive(archive[: 4 + int(fraction * (len(archive) - 4))], read_lattice)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"utt \n0 1 1 0,0,1\n1 0 1 0,0,1\n1\n\n", "a cycle"),
        (b"utt \n0 1 1 0,0,1\n0 1 2 0,0,1_2\n1\n\n", "paths of different lengths"),
    ],
)
def test_cyclic_or_inconsistent_lattice_is_rejected(text, message):
    with pytest.raises(SenoneError, match=message):
        parse_lattice(text)


@pytest.mark.parametrize("text", [b"utt \n\n", b"utt \n0 1 1 0,0,1\n\n"])
def test_lattice_without_complete_path_is_empty(text):
    lattice = parse_lattice(text)
    assert (lattice.num_frames, find_best_words(lattice, 10, 0)) == (0, ())
