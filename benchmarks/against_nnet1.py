"""Times senone's steps beside nnet1's programs: whole processes, interleaved on the same cores."""

import dataclasses
import json
import random
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, get_args

from benchmarks.timing import PausableRun, describe_machine, measure_commands, measure_matmul_rate
from benchmarks.workloads import DataSample, Workloads
from steps_py.cli.command import run_script
from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError, require_files
from steps_py.core.machine import count_available_cores
from steps_py.core.progress import log_message
from steps_py.kaldi.alignments import read_alignments
from steps_py.kernels.config import ComputeConfig, Precision
from steps_py.kernels.device import DeviceContext, configure_process
from steps_py.models.model import load_model
from steps_py.records.record import Record

StepName = Literal["rbm", "cross-entropy", "mmi", "smbr", "forward"]

_WORK_PER_FRAME = {"rbm": 1.5, "cross-entropy": 0.25, "forward": 0.12}
"""Relative to MMI, so that starting Python is a small part of each run."""
_VALIDATION_UTTERANCES, _TRIAL_FRACTION = 8, 0.06
_WARM_UP_FRAMES, _WARM_UP_OPTIONS = 30_000, ("--optimiser=adamw", "--step-size=3e-4")
"""From random weights, a deep sigmoid network would learn only the priors in a timed epoch."""


@dataclass(frozen=True)
class BenchmarkConfig:
    steps: tuple[StepName, ...] = define_option(get_args(StepName), "what to time")
    shapes: tuple[str, ...] = define_option(("4x512", "6x1024"), "hidden layers x units")
    precisions: tuple[Precision, ...] = define_option(("auto",), "senone's")
    utterances: int = define_option(400, "for MMI at 4x512; scaled for the other steps", least=1)
    json: Path | None = define_option(None, "also write the figures to this file")

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[1-9]\d*x[1-9]\d*", shape) for shape in self.shapes):
            raise SenoneError("--shapes must be like 4x512,6x1024")


def run_benchmark(config: BenchmarkConfig, work_dir: Path) -> None:
    """Time one epoch of each step, on a work directory that has the system dnn_mmi."""
    require_files(work_dir / "exp/dnn_denlats", "the lattices of the system dnn_mmi", "lat.1.gz")
    print(describe_machine())
    print("Pairs are senone's and nnet1's. `products` is the share of the fp32 or bf16 rate.")
    print(_HEADER)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in _iterate_results(config, work_dir, Path(scratch)):
            rows.append(row)
            print(_LINE.format(**row), flush=True)
            if config.json:
                report = json.dumps({"machine": describe_machine(), "rows": rows}, indent=1)
                config.json.write_text(report, encoding="utf-8")


_HEADER = (
    "shape   step          precision   frames ratio     frames a second  nnet1 threads"
    "   products   megabytes               loss"
)
_LINE = (
    "{shape:8}{step:14}{senone[precision]:9}{frames:9,}{ratio:6.1f}{senone[speed]:10,.0f}"
    "{nnet1[speed]:10,.0f}{nnet1[threads]:15}{senone[of_products]:6.0%}{nnet1[of_products]:5.0%}"
    "{senone[megabytes]:6.0f}{nnet1[megabytes]:6.0f}{senone[loss]:10.4g}{nnet1[loss]:9.4g}"
)


def _iterate_results(
    config: BenchmarkConfig, work_dir: Path, scratch: Path
) -> Iterator[dict[str, Any]]:
    lengths = {utterance: len(ids) for utterance, ids in read_alignments(work_dir / "exp/dnn_ali")}
    shuffled, cores = list(lengths), count_available_cores()
    random.Random(0).shuffle(shuffled)
    held_out, utterances = shuffled[:_VALIDATION_UTTERANCES], shuffled[_VALIDATION_UTTERANCES:]
    validation = DataSample(work_dir, held_out, scratch / "validation")
    single_utterance = DataSample(work_dir, held_out[:1], scratch / "single")

    @cache
    def get_sample(count: int) -> DataSample:
        return DataSample(work_dir, utterances[: max(count, 1)], scratch / f"sample{count}")

    for shape in config.shapes:
        layers, units = map(int, shape.split("x"))
        lang, initial_model = work_dir / "data/lang", scratch / shape
        workloads = Workloads(lang, layers, units, initial_model, single_utterance, validation)
        warm_up = get_sample(round(_WARM_UP_FRAMES / fmean(lengths.values())))
        options = f"--hid-layers={layers}", f"--hid-dim={units}", *_WARM_UP_OPTIONS
        measure_commands([workloads.make_train_command(warm_up, initial_model, *options)], cores)
        weights = [layer.weight.numel() for layer in load_model(initial_model).network.layers]
        for step in config.steps:
            # Larger networks get less data, but more time, since they also take longer to save.
            count = config.utterances * (2e6 / sum(weights)) ** 0.8 / _WORK_PER_FRAME.get(step, 1)
            data, trial = (get_sample(round(count * fraction)) for fraction in (1, _TRIAL_FRACTION))
            compare = partial(_compare_programs, step, weights, workloads, scratch / "out")
            trials = compare(trial, [Program(None, threads) for threads in sorted({1, cores})])
            threads = max(trials, key=lambda result: result["speed"])["threads"]
            programs = [Program(precision, cores) for precision in config.precisions]
            nnet1, *others = compare(data, [Program(None, threads), *programs])
            for senone in others:
                yield {
                    "shape": shape,
                    "step": step,
                    "frames": data.frames,
                    "senone": senone,
                    "nnet1": nnet1,
                    "ratio": senone["speed"] / nnet1["speed"],
                }


class Program(NamedTuple):
    precision: Precision | None
    """senone's, or None for nnet1."""
    threads: int

    @property
    def compute(self) -> DeviceContext:
        return configure_process(ComputeConfig("cpu", self.precision or "fp32"))

    @property
    def slice_seconds(self) -> float:
        """The time slice, longer for slower runs so that all end at about the same time."""
        return {None: 4.5, "fp32": 2.5}.get(self.precision, 1.5)


def _compare_programs(
    step: StepName,
    weights: list[int],
    workloads: Workloads,
    output_dir: Path,
    data: DataSample,
    programs: list[Program],
) -> list[dict[str, Any]]:
    selected, directories = [], [output_dir / str(number) for number in range(len(programs))]
    for program, directory in zip(programs, directories, strict=True):
        directory.mkdir(parents=True)
        configured = dataclasses.replace(
            workloads, compute=("--device=cpu", f"--precision={program.precision}")
        )
        senone, nnet1 = getattr(configured, f"make_{step.replace('-', '_')}_workloads")(
            data, directory
        )
        selected.append(senone if program.precision else nnet1)
    runs = [
        PausableRun(workload.commands, program.threads)
        for workload, program in zip(selected, programs, strict=True)
    ]
    rates = _run_in_time_slices(programs, runs, workloads.units)
    results = []
    for program, directory, workload, run, matmul_rates in zip(
        programs, directories, selected, runs, rates, strict=True
    ):
        if any("restart_counts" in record.facts for record in Record.load_all(directory)):
            log_message(f"{step}: senone restarted training, so its time is of several epochs")
        speed = data.frames / run.usage.seconds
        gigaflops = speed * _count_flops_per_frame(step, weights) / 1e9
        results.append(
            {
                "precision": _read_precision(program, directory),
                "speed": speed,
                "threads": program.threads,
                "product_rate": fmean(matmul_rates),
                "of_products": gigaflops / fmean(matmul_rates),
                "megabytes": run.usage.megabytes,
                "loss": workload.compute_loss(run.usage),
            }
        )
    shutil.rmtree(output_dir)
    return results


def _run_in_time_slices(
    programs: list[Program], runs: list[PausableRun], units: int
) -> list[list[float]]:
    """Interleave `runs`, since a shared CPU's speed varies. Return each slice's matmul rate."""
    rates: list[list[float]] = [[] for _ in programs]
    try:
        while not all(run.is_finished for run in runs):
            for program, run, matmul_rates in zip(programs, runs, rates, strict=True):
                if not run.is_finished:
                    matmul_rates.append(measure_matmul_rate(units, program.compute.dtype))
                    run.run_time_slice(program.slice_seconds)
    finally:
        for run in runs:
            run.close()
    return rates


def _read_precision(program: Program, directory: Path) -> str:
    """Return the precision that `auto` selected, from the trainer's record if there is one."""
    records = [record.facts["compute"].split()[-1] for record in Record.load_all(directory)]
    return records[0] if records else program.compute.precision


def _count_flops_per_frame(step: StepName, weights: list[int]) -> int:
    """Count the FLOPs of the matrix products that `step` requires, for layers of `weights`."""
    if step == "forward":
        return 2 * sum(weights)
    if step == "rbm":
        hidden = weights[:-1]
        return 10 * hidden[0] + sum(
            10 * size + 2 * sum(hidden[:n]) for n, size in enumerate(hidden)
        )
    return 6 * sum(weights) - 2 * weights[0]


if __name__ == "__main__":
    run_script(run_benchmark)
