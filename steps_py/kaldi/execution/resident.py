"""Kaldi pipelines that keep running between requests, so that a graph is read only once."""

import os
import tempfile
import threading
import weakref
from collections import defaultdict
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.core.machine import count_available_cores
from steps_py.kaldi.execution.pipeline import Pipeline
from steps_py.kaldi.execution.process import start_filter
from steps_py.kaldi.objects import Floats, write_floats

_REQUEST_KEY = b"senone-resident-request "
_SENTINEL_KEY = b"senone-resident-sentinel "
_READ_SIZE = 2**16


class ResidentFilter:
    """A pool of running copies of a pipeline from an archive of matrices to any archive.

    Each command must end in the wspecifier `ark:-`, and must write an entry for a matrix of one
    row of zeros. Concurrent requests start further copies, up to one per core.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = Pipeline(tuple((*words[:-1], "ark,f:-") for words in pipeline.commands))
        self._semaphore = threading.Semaphore(count_available_cores())
        # Keyed by process id, because a forked child must not use its parent's pipes.
        self._idle_workers: dict[int, list[_Worker]] = defaultdict(list)
        weakref.finalize(self, _stop_workers, self._idle_workers)

    def process_matrix(self, matrix: Floats) -> bytes:
        """Return the serialised output for `matrix`, or b"" if the pipeline skipped it."""
        with self._semaphore:
            idle_workers = self._idle_workers[os.getpid()]
            worker = _pop_running_worker(idle_workers) or _Worker(self._pipeline)
            try:
                response = worker.send_request(matrix)
            except BaseException:
                worker.stop_processes()
                raise
            idle_workers.append(worker)
            return response

    def stop_processes(self) -> None:
        """Stop the idle copies of the pipeline. The next request starts a new one."""
        _stop_workers(self._idle_workers)


class _Worker:
    """One running pipeline.

    A Kaldi program writes nothing for an utterance that it skips, so each request is followed by
    a sentinel entry, whose key marks the end of the response.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        with ExitStack() as resources:
            self._log = Path(
                resources.enter_context(tempfile.NamedTemporaryFile(suffix=".tmp")).name
            )
            self.process, self._stdin, self._stdout = start_filter(pipeline, self._log)
            resources.enter_context(self._stdout)
            resources.callback(self._close_stdin)
            resources.enter_context(self.process)
            self._resources = resources.pop_all()

    def send_request(self, matrix: Floats) -> bytes:
        self.process.truncate_log()
        # The pipeline may fill its output pipe before it has read the sentinel.
        writer = threading.Thread(target=self._write_request, args=(matrix,), daemon=True)
        writer.start()
        output, search_start = bytearray(), 0
        while (end := output.find(_SENTINEL_KEY, search_start)) < 0:
            search_start = max(len(output) - len(_SENTINEL_KEY), 0)
            if not (block := os.read(self._stdout.fileno(), _READ_SIZE)):
                writer.join()
                self._close_stdin()
                self.process.check_exit_status()
                raise SenoneError("the decoder exited before the end of its input")
            output += block
        writer.join()
        # What precedes the request's key is the remainder of the previous sentinel's entry.
        return bytes(output[:end].partition(_REQUEST_KEY)[2])

    def stop_processes(self) -> None:
        with suppress(FileNotFoundError):  # A cleaner of temporary files removed the log.
            self._resources.close()

    def _write_request(self, matrix: Floats) -> None:
        sentinel = BytesIO()
        write_floats(sentinel, np.zeros((1, matrix.shape[1]), np.float32))
        with suppress(BrokenPipeError, ValueError):  # The reader reports a stopped pipeline.
            self._stdin.write(_REQUEST_KEY)
            write_floats(self._stdin, matrix)
            self._stdin.write(_SENTINEL_KEY + sentinel.getvalue())
            self._stdin.flush()

    def _close_stdin(self) -> None:
        with suppress(BrokenPipeError):
            self._stdin.close()


def _pop_running_worker(idle_workers: list[_Worker]) -> _Worker | None:
    with suppress(IndexError):
        while not (worker := idle_workers.pop()).process.is_intact():
            worker.stop_processes()
        return worker
    return None


def _stop_workers(idle_workers: dict[int, list[_Worker]]) -> None:
    with suppress(IndexError):
        while True:
            idle_workers[os.getpid()].pop().stop_processes()
