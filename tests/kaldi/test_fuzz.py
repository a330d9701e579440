"""Parsers return a result or raise SenoneError on corrupt input.

FUZZ_SECONDS sets a minimum fuzzing duration for each parser.
"""

import itertools
import os
import random
import struct
import sys
import time
from contextlib import suppress
from io import BufferedReader, BytesIO

import numpy as np
import pytest

from steps_py.core.errors import SenoneError
from steps_py.kaldi.archive import read_entries
from steps_py.kaldi.best_path import find_best_words
from steps_py.kaldi.lattice import read_lattice
from steps_py.kaldi.nnet1 import write_nnet1
from steps_py.kaldi.objects import read_floats, read_ints
from steps_py.kaldi.transitions import TransitionModel
from steps_py.models.network import Layer, Network
from steps_py.models.nnet1 import import_nnet1, make_layer_components, make_transform_components
from tests.support import encode_lattices, make_random_lattice, run_kaldi, run_program

MIN_FUZZ_SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))
BOUNDARY_VALUES = [
    0,
    1,
    -1,
    2,
    255,
    2**16,
    2**27,
    2**30,
    2**31 - 1,
    -(2**31),
    0x7F800000,
    0x7FC00000,
]
TOPOLOGY = """<Topology> <TopologyEntry> <ForPhones> 1 2 </ForPhones>
<State> 0 <PdfClass> 0 <Transition> 0 0.5 <Transition> 1 0.5 </State>
<State> 1 <PdfClass> 1 <Transition> 1 0.5 <Transition> 2 0.5 </State>
<State> 2 </State> </TopologyEntry> </Topology>"""


def corrupt_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        offset, span, boundary_value = (
            rng.randrange(len(content) + 1),
            rng.randrange(1, 24),
            rng.choice(BOUNDARY_VALUES),
        )
        removed, added = rng.choice(
            [
                (1, rng.randbytes(1)),
                (4, struct.pack("<i", boundary_value)),
                (1, str(boundary_value).encode()),
                (span, b""),
                (0, content[rng.randrange(len(content) + 1) :][:span]),
                (len(content) * (rng.random() < 0.2), b""),
            ]
        )
        content[offset : offset + removed] = added
    return bytes(content)


def parse_entries(content, read_object):
    stream = BufferedReader(BytesIO(content))
    return [entry for _, entry in read_entries(stream, "archive", read_object)]


def make_lattice_target(directory):
    def parse_content(content):
        for lattice in parse_entries(content, read_lattice):
            assert not np.isnan(lattice.graph_costs + 0.0).any()
            find_best_words(lattice, 10, 0)

    return [encode_lattices(make_random_lattice(seed)[0]) for seed in range(8)], parse_content


def make_archive_target(directory):
    text = b"a [\n" + b"1 2.5 -3\n" * 10 + b"]\nb [\n 4 5\n 6 7 ]\n"
    forms = [[], *(["--compress", f"--compression-method={method}"] for method in (2, 3, 5))]
    seeds = [run_kaldi("copy-feats", *form, "ark:-", "ark:-", stdin=text) for form in forms]
    seeds += [
        text,
        b"a 1 2 3\n",
        run_kaldi("copy-int-vector", "ark:-", "ark:-", stdin=b"a 1 2 3\nb 4\n"),
    ]

    def parse_content(content):
        with suppress(SenoneError):
            parse_entries(content, read_ints)
        parse_entries(content, read_floats)

    return seeds, parse_content


def make_transition_model_target(directory):
    (directory / "topo").write_text(TOPOLOGY)
    binary = run_kaldi("gmm-init-mono", directory / "topo", 1, "-", directory / "tree")
    seeds = [
        run_kaldi("copy-transition-model", f"--binary={form}", "-", "-", stdin=binary)
        for form in ("true", "false")
    ]

    def parse_content(content):
        (directory / "final.mdl").write_bytes(content)
        model = TransitionModel.from_file(directory / "final.mdl")
        assert len(model.log_probs) == len(model.pdfs)
        assert model.pdfs.min() >= 0

    return seeds, parse_content


def make_nnet1_target(directory):
    layers = [Layer(7, 2, "relu"), Layer(2, 2, "sigmoid"), Layer(2, 3, None)]
    write_nnet1(
        directory / "transform", make_transform_components(Network(2, [-1, 0, 1], ivector_dim=1))
    )
    write_nnet1(directory / "nnet", make_layer_components(layers))
    seeds = [(directory / name).read_bytes() for name in ("transform", "nnet")]
    seeds.append(run_kaldi("nnet-copy", "--binary=false", directory / "nnet", "-"))

    def parse_content(content):
        (directory / "corrupt").write_bytes(content)
        if b"Affine" in content:
            import_nnet1(directory / "transform", directory / "corrupt")
        else:
            import_nnet1(directory / "corrupt", directory / "nnet")

    return seeds, parse_content


@pytest.mark.parametrize(
    ("make_fuzz_target", "count"),
    [
        (make_lattice_target, 5000),
        (make_archive_target, 5000),
        (make_transition_model_target, 60),
        (make_nnet1_target, 200),
    ],
)
def test_corrupt_input_raises_only_senone_error(tmp_path, make_fuzz_target, count):
    (seeds, parse_content), rng = make_fuzz_target(tmp_path), random.Random(0)
    for seed in seeds[:2]:
        parse_content(seed)
    deadline, rejected_count = time.monotonic() + MIN_FUZZ_SECONDS, 0
    for attempt_count in itertools.count():
        if attempt_count >= count and time.monotonic() > deadline:
            break
        content = corrupt_bytes(rng.choice(seeds), rng)
        try:
            parse_content(content)
        except SenoneError:
            rejected_count += 1
        except Exception as error:
            raise AssertionError(content) from error
    print(f"{make_fuzz_target.__name__}: {rejected_count} of {attempt_count} were rejected")
    assert 0 < rejected_count < attempt_count


MEMORY_LIMITED_SCRIPT = """
import resource, sys
from pathlib import Path
from steps_py.core.errors import SenoneError
from steps_py.kaldi import archive, lattice, nnet1, objects, transitions
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
def make_archive_reader(read):
    return lambda path: list(archive.read_entries(path.open("rb"), path, read))
readers = dict(
    matrix=make_archive_reader(objects.read_floats), ints=make_archive_reader(objects.read_ints),
    lattice=make_archive_reader(lattice.read_lattice),
    nnet=nnet1.read_nnet1, model=transitions.TransitionModel.from_file,
)
for path in map(Path, sys.argv[1:]):
    try:
        readers[path.stem](path)
    except SenoneError as error:
        print(str(error).splitlines()[0])
"""


def test_oversized_header_is_rejected_within_memory_limit(tmp_path):
    valid_lattice, files = encode_lattices(make_random_lattice(0)[0]), []
    count_offset = valid_lattice.index(b"compactlattice44") + 16 + 24
    for size in (2**14 * 3 // 2, 2**26, 2**31 - 1):
        encoded_size = struct.pack("<bi", 4, size)
        headers = {
            "matrix": b"a \0BFM " + 2 * encoded_size,
            "ints": b"a \0B" + encoded_size,
            "nnet": b"\0B<Nnet> <AffineTransform> " + 2 * encoded_size + b"FM " + 2 * encoded_size,
            "lattice": valid_lattice[:count_offset]
            + struct.pack("<q", size)
            + valid_lattice[count_offset + 8 :],
            "model": b"\0B<TransitionModel> <Topology> " + encoded_size,
        }
        for name, content in headers.items():
            files.append(tmp_path / f"{name}.{size}")
            files[-1].write_bytes(content)
    messages = (
        run_program(sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *files)
        .stdout.decode()
        .splitlines()
    )
    assert [str(path) in line for path, line in zip(files, messages, strict=True)] == [True] * 15
