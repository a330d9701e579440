"""Combines the lattices of several systems by minimum Bayes risk (MBR) decoding."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.progress import log_message
from steps_py.core.text import write_lines
from steps_py.kaldi.archive import read_archive
from steps_py.kaldi.execution.jobs import Jobs
from steps_py.kaldi.execution.pipeline import make_cat_command, make_command
from steps_py.kaldi.objects import read_ints
from steps_py.lang.langdir import read_symbols
from steps_py.scoring.config import CombineConfig
from steps_py.scoring.decode_names import read_step_inputs
from steps_py.scoring.hypotheses import Detokeniser, make_scaled_lattice_pipeline
from steps_py.scoring.layout import ScoringWeights
from steps_py.scoring.references import References

_SYSTEM_WEIGHTS_FILE = "shares"
_PRUNING_BEAM = 6
_SEARCH_FACTORS = (1 / 3, 2 / 3, 1.5, 3)
"""The multiples at which each system's weight is tried, relative to the other systems'."""


def combine_lattices(
    jobs: Jobs,
    config: CombineConfig,
    data_dir: Path,
    graph_dir: Path,
    decode_dirs: Sequence[Path],
    scoring_weights: Sequence[ScoringWeights],
) -> None:
    """Write lat.1.gz with one path for each utterance, and the system weights.

    `scoring_weights` has one entry for each of `decode_dirs`.
    """
    step, system_count = jobs.step, len(decode_dirs)
    _check_decode_directories(graph_dir, decode_dirs)
    scaled_paths = [step.scratch_directory / f"{index}.lat" for index in range(system_count)]
    scaling_pipelines = [
        make_scaled_lattice_pipeline(decode_dir, weights, _PRUNING_BEAM).redirect_to(path)
        for decode_dir, weights, path in zip(
            decode_dirs, scoring_weights, scaled_paths, strict=True
        )
    ]
    jobs.run_jobs("scale", scaling_pipelines)

    def decode_mbr(candidates: list[np.ndarray]) -> list[Path]:
        """Return an archive of word ids for each vector of system weights in `candidates`."""
        paths = [step.scratch_directory / f"words.{index}" for index in range(len(candidates))]
        rspecifiers = [f"ark:{path}" for path in scaled_paths]
        unions = [
            make_command(
                "lattice-combine", *rspecifiers, "ark:-", lat_weights=":".join(map(str, vector))
            )
            for vector in candidates
        ]
        mbr = make_command("lattice-mbr-decode", "ark:-", "ark:-")
        jobs.run_jobs(
            "mbr",
            [(union | mbr).redirect_to(path) for union, path in zip(unions, paths, strict=True)],
        )
        return paths

    system_weights = np.full(system_count, 1 / system_count)
    if config.shares_from:
        require_files(config.shares_from, "the output of combine on dev", _SYSTEM_WEIGHTS_FILE)
        system_weights = np.loadtxt(config.shares_from / _SYSTEM_WEIGHTS_FILE, ndmin=1)
        if len(system_weights) != system_count:
            raise SenoneError(
                f"--shares-from {config.shares_from} has weights for {len(system_weights)} "
                f"systems, but {system_count} decode directories were given"
            )
    else:
        references = References(data_dir, graph_dir, config.word_map)
        detokeniser = Detokeniser(graph_dir, references.vocabulary)

        def count_archive_errors(path: Path) -> int:
            return sum(
                references.count_errors(key, detokeniser.convert_ids(key, word_ids.tolist())).total
                for key, word_ids in read_archive(make_cat_command(path), path, read_ints)
            )

        for system_index in range(1, system_count):
            candidates = [system_weights, *_vary_system_weight(system_weights, system_index)]
            error_counts = list(map(count_archive_errors, decode_mbr(candidates)))
            system_weights = candidates[int(np.argmin(error_counts))]
        log_message(
            f"{step.directory}: the best system weights are {system_weights.round(2).tolist()}"
        )
    write_lines(step.staging_directory / _SYSTEM_WEIGHTS_FILE, system_weights.tolist())
    words = f"ark:{decode_mbr([system_weights])[0]}"
    # A combination has no alignment, so the word ids fill that argument too.
    linear = make_command("linear-to-nbest", words, words, "", "", "ark:-")
    jobs.run_locally("paths", linear.redirect_to(step.staging_directory / "lat.1.gz"))
    write_lines(step.staging_directory / "num_jobs", [1])


def _vary_system_weight(system_weights: np.ndarray, system_index: int) -> Iterator[np.ndarray]:
    for factor in _SEARCH_FACTORS:
        candidate = system_weights.copy()
        candidate[system_index] *= factor
        yield candidate / candidate.sum()


def _check_decode_directories(graph_dir: Path, decode_dirs: Sequence[Path]) -> None:
    if len(decode_dirs) < 2:
        raise SenoneError(f"combine needs at least two decode directories, got {len(decode_dirs)}")
    expected_path = graph_dir / "words.txt"
    expected_symbols = read_symbols(expected_path)
    for decode_dir in decode_dirs:
        for path in filter(Path.exists, read_step_inputs(decode_dir, "score")):
            if path.name == "words.txt" and read_symbols(path) != expected_symbols:
                raise SenoneError(
                    f"{decode_dir} was scored with {path}, whose word ids differ from those of "
                    f"{expected_path}"
                )
