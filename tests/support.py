"""Helpers that run senone and Kaldi's programs, and build their inputs."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from io import BufferedReader, BytesIO
from pathlib import Path

import numpy as np

from steps_py.cli.main import dispatch_command
from steps_py.core.systems import SYSTEMS
from steps_py.core.text import write_table
from steps_py.data.datadir import DataDir
from steps_py.kaldi.archive import open_matrix_writer, read_entries
from steps_py.kaldi.execution.tools import build_search_path
from steps_py.kaldi.lattice import read_lattice
from steps_py.kaldi.nnet1 import read_nnet1
from steps_py.kaldi.objects import read_floats
from steps_py.kaldi.transitions import TransitionModel
from steps_py.models.model import load_model

ROOT = Path(__file__).parents[1]
ALL_SYSTEMS = ",".join(SYSTEMS)
# Nine transition-ids over five pdfs and three phones, of which the first is silence.
TRANSITIONS = TransitionModel(
    pdfs=np.array([0, 0, 0, 1, 1, 2, 2, 2, 3, 4], np.int32),
    phones=np.array([0, 1, 1, 2, 2, 2, 2, 2, 3, 3], np.int32),
    states=np.array([0, 0, 0, 1, 1, 2, 2, 2, 3, 3], np.int32),
    steps=np.array([0, 0, 1, 0, 1, 0, 1, 2, 1, 0], np.int32),
    log_probs=np.log([1, 0.75, 0.25, 0.6, 0.4, 0.5, 0.3, 0.2, 0.1, 0.9]),
)


def run_program(*arguments, stdin=b"", cwd=None, check=True, **variables):
    environment = {
        **os.environ,
        "PATH": build_search_path(),
        "OPENBLAS_NUM_THREADS": "1",
        **variables,
    }
    arguments = list(map(str, arguments))
    process = subprocess.run(arguments, input=stdin, capture_output=True, env=environment, cwd=cwd)
    assert not check or process.returncode == 0, process.stderr.decode()
    return process


def run_kaldi(*arguments, stdin=b""):
    return run_program(*arguments, stdin=stdin).stdout


def run_senone(*arguments, **options):
    """Run senone with `arguments` in a subprocess, and return the CompletedProcess."""
    return run_program(sys.executable, "-m", "steps_py", *arguments, **options)


def call_senone(*arguments):
    """Run senone with `arguments` in this process, and assert that it succeeds."""
    assert dispatch_command(list(map(str, arguments))) == 0


def run_failing_command(capsys, *arguments):
    """Run senone with `arguments`, assert that it fails, and return its standard error."""
    capsys.readouterr()
    assert dispatch_command(list(map(str, arguments))) != 0
    return capsys.readouterr().err


def read_wer(decode_dir):
    return float((decode_dir / "scoring_kaldi/best_wer").read_text().split()[1])


def parse_archive(archive, read_object=read_floats):
    return dict(read_entries(BufferedReader(BytesIO(archive)), "archive", read_object))


def write_feature_dir(path, matrices):
    write_table(path / "utt2spk", {name: name for name in matrices})
    with open_matrix_writer(f"ark,scp:{path / 'feats.ark'},{path / 'feats.scp'}") as write_matrix:
        for name, matrix in matrices.items():
            write_matrix(name, np.asarray(matrix, np.float32))
    return path


def make_random_lattice(seed, max_id=9):
    """Return a random compact lattice as Kaldi text, and its paths.

    Each path is (words, transition-ids, graph cost, acoustic cost). State ids are shuffled, some
    arcs have no frames, and final weights have transition-ids.
    """
    rng = np.random.default_rng(seed)
    state_count = int(rng.integers(2, 8))
    times = np.sort(rng.integers(0, 6, state_count))
    times[0], frame_count = 0, int(times[-1] + rng.integers(1, 3))
    state_ids = rng.permutation(state_count)

    def sample_weight(length):
        graph, acoustic = np.round(rng.normal(size=2) * 2, 3)
        ids = rng.integers(1, max_id + 1, length).tolist()
        return ids, graph, acoustic, f"{graph},{acoustic},{'_'.join(map(str, ids))}"

    lines, paths, paths_to_state = [], [], {0: [((), (), 0, 0)]}
    for source in range(state_count):
        for target in range(source + 1, state_count):
            for _ in range(int(rng.integers(target == source + 1, 3))):
                word = int(rng.integers(0, 4))
                ids, graph, acoustic, text = sample_weight(times[target] - times[source])
                lines.append(f"{state_ids[source]} {state_ids[target]} {word} {text}")
                paths_to_state.setdefault(target, []).extend(
                    (w + (word,) * (word > 0), (*i, *ids), g + graph, a + acoustic)
                    for w, i, g, a in paths_to_state[source]
                )
        if source == state_count - 1 or (source and rng.random() < 0.3):
            ids, graph, acoustic, text = sample_weight(frame_count - times[source])
            lines.append(f"{state_ids[source]} {text}")
            paths += [
                (w, (*i, *ids), g + graph, a + acoustic) for w, i, g, a in paths_to_state[source]
            ]
    return ("utt \n" + "\n".join(lines) + "\n\n").encode(), paths


def encode_lattices(text):
    return run_kaldi("lattice-copy", "ark:-", "ark:-", stdin=text)


def parse_lattice(text):
    return parse_archive(encode_lattices(text), read_lattice)["utt"]


def write_single_utterance_dir(work_directory, output_directory):
    """Write the first training utterance to `output_directory`. Return it and the frame count."""
    data = DataDir(work_directory / "data-fmllr/train")
    data.write_subset(data.utterances_with_features[:1], output_directory)
    return output_directory, int(
        run_kaldi("feat-to-len", f"scp:{output_directory / 'feats.scp'}", "ark,t:-").split()[1]
    )


def compute_weight_changes(initial_path, senone_dir, kaldi_result):
    """Return senone's and Kaldi's update of each affine parameter of the nnet1 `initial_path`."""
    actual_arrays = [p.detach().numpy() for p in load_model(senone_dir).network.parameters()]
    before, after = (
        [
            array
            for component in read_nnet1(path)
            if component.kind == "AffineTransform"
            for array in component.arrays
        ]
        for path in (initial_path, kaldi_result)
    )
    changes = [
        (actual - initial, expected - initial)
        for actual, initial, expected in zip(actual_arrays, before, after, strict=True)
    ]
    assert all(np.abs(kaldi_change).max() > 1e-4 for _, kaldi_change in changes)
    return changes


@contextmanager
def serve_directory(directory):
    """Serve `directory` over HTTP on the loopback interface, and yield the base URL."""
    handler = partial(SimpleHTTPRequestHandler, directory=str(directory))
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def decode_scores(model_dir, graph_dir, scores, acwt):
    """Decode the archive `scores` with Kaldi's latgen-faster-mapped, and return the lattices."""
    return run_kaldi(
        *("latgen-faster-mapped", f"--acoustic-scale={acwt}", "--beam=14", "--lattice-beam=5"),
        *(model_dir / "final.mdl", graph_dir / "HCLG.fst", f"ark:{scores}", "ark:-"),
    )


def compute_best_path_costs(model_dir, graph_dir, scores, acwt):
    """Return the graph costs of the 5 best paths, keyed by utterance, words and transition-ids."""
    lattices = decode_scores(model_dir, graph_dir, scores, acwt)
    best = run_kaldi(
        "lattice-to-nbest", "--n=5", f"--acoustic-scale={acwt}", "ark:-", "ark:-", stdin=lattices
    )
    return {
        (
            name.rpartition("-")[0],
            tuple(path.words[path.words > 0]),
            tuple(path.ids),
        ): path.graph_costs.sum()
        for name, path in parse_archive(best, read_lattice).items()
    }
