"""Measures the time and peak memory of whole processes."""

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from statistics import median

import torch

from steps_py.core.errors import SenoneError
from steps_py.core.machine import count_available_cores
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.execution.tools import build_search_path
from steps_py.kernels.linear import apply_affine


@dataclass
class ResourceUsage:
    seconds: float = 0
    processor_seconds: float = 0
    megabytes: float = 0
    """The peak of resident memory."""
    messages: list[str] = field(default_factory=list)
    """Each command's standard error."""


class PausableRun:
    """Sequential commands that can be paused. senone's runner would limit each to one thread."""

    def __init__(self, commands: Iterable[Pipeline], threads: int) -> None:
        variables = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
        self._environment = {**os.environ, **variables, "PATH": build_search_path()}
        self._pending_commands = deque(commands)
        self._process: subprocess.Popen[str] | None = None
        self.usage = ResourceUsage()

    @property
    def is_finished(self) -> bool:
        return not self._pending_commands

    def run_time_slice(self, seconds: float) -> None:
        start = time.perf_counter()
        while not self.is_finished:
            process = self._process = self._process or self._start_process()
            os.killpg(process.pid, signal.SIGCONT)
            try:
                _, stderr = process.communicate(timeout=start + seconds - time.perf_counter())
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGSTOP)
                break
            self._process, command = None, self._pending_commands.popleft()
            if process.returncode:
                raise SenoneError(f"{command} failed:\n{stderr}")
            user, system, kilobytes = map(float, stderr.split()[-3:])
            self.usage.processor_seconds += user + system
            self.usage.megabytes = max(self.usage.megabytes, kilobytes / 1024)
            self.usage.messages.append(stderr)
        self.usage.seconds += time.perf_counter() - start

    def close(self) -> None:
        if self._process and self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _start_process(self) -> subprocess.Popen[str]:
        # GNU time is needed because a forked child's peak memory would include its parent's.
        (arguments,) = make_command(
            "time", "-f", r"\n%U %S %M", *self._pending_commands[0].commands[0]
        ).commands
        return subprocess.Popen(
            list(map(str, arguments)),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )


def measure_commands(commands: Iterable[Pipeline], threads: int) -> ResourceUsage:
    with closing(PausableRun(commands, threads)) as run:
        while not run.is_finished:
            run.run_time_slice(3600)
    return run.usage


def describe_machine() -> str:
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {count_available_cores()} cores"


def measure_matmul_rate(size: int, dtype: torch.dtype) -> float:
    """Return the GFLOP/s of a 256-frame product with a square layer of `size`, in cache."""
    frames, weights = torch.randn(256, size, dtype=dtype), torch.randn(size, size, dtype=dtype)
    times: list[float] = []
    while sum(times) < 0.04:
        start = time.perf_counter()
        apply_affine(frames, weights)
        times.append(time.perf_counter() - start)
    time.sleep(0.01)  # For torch's idle threads to stop spinning.
    return 2 * frames.numel() * size / median(times) / 1e9
