"""Starts all subprocesses, and checks the exit status of every process of a pipeline."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import IO, Any, cast

from steps_py.core.errors import LOG_REFERENCE, SenoneError
from steps_py.kaldi.execution.pipeline import Pipeline, ProcessSubstitution, make_command
from steps_py.kaldi.execution.tools import build_search_path, locate_program

_ERROR_LINE = re.compile(r"^(?:ERROR|FATAL|ASSERTION_FAILED|senone [\w-]+:).*", re.MULTILINE)
_PYTHON_EXCEPTION = re.compile(r"^Traceback \(most.*\n(?:[ \t].*\n)*(.+)", re.MULTILINE)
# Progress messages, and the command line that a pipeline or a Kaldi program logs first.
_INFORMATIONAL_LINE = re.compile(r"LOG \(|VLOG\[|# |\S+ .*\b(?:ark|scp)[a-z,]*:|\s*$")


def _build_environment() -> dict[str, str]:
    # Jobs already use all cores; a BLAS thread pool in each would be many times slower.
    thread_limits = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    return {**os.environ, **thread_limits, "PATH": build_search_path()}


@cache
def _get_watchdog_process() -> subprocess.Popen[bytes]:
    """Return the leader of the subprocesses' process group, starting it on first use.

    It kills the group when this process exits, even by SIGKILL, so that orphaned jobs cannot write
    into the files of the next run.
    """
    arguments = ["/bin/sh", "-c", "trap '' INT TSTP; read _; kill -s KILL 0"]
    devnull = subprocess.DEVNULL
    return subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=devnull, stderr=devnull, process_group=0
    )


@contextmanager
def run_on_abort(cleanup_command: Pipeline) -> Iterator[None]:
    """Run `cleanup_command` if the `with` block does not complete, even after SIGKILL."""
    arguments = ["/bin/sh", "-c", f"read _ || {cleanup_command}"]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, env=_build_environment(), process_group=0
    ) as watchdog:
        yield
        watchdog.communicate(b"finished\n")


def forward_suspend_signal() -> None:
    """Install a SIGTSTP handler that also suspends and resumes the subprocesses' group."""

    def suspend_process_group(*_: object) -> None:
        os.killpg(_get_watchdog_process().pid, signal.SIGTSTP)
        signal.raise_signal(signal.SIGSTOP)
        os.killpg(_get_watchdog_process().pid, signal.SIGCONT)

    signal.signal(signal.SIGTSTP, suspend_process_group)


class PipelineProcess:
    """A running pipeline. Exiting its `with` block kills its remaining processes."""

    def __init__(
        self, pipeline: Pipeline, log: Path, stdin: int = subprocess.DEVNULL, stdout: Any = None
    ) -> None:
        self.log = log
        self._processes: list[subprocess.Popen[bytes]] = []
        log.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            log_file = files.enter_context(log.open("ab"))
            log_file.write(os.fsencode(f"# {pipeline}\n"))
            log_file.flush()
            self._log_start = log_file.tell()
            if pipeline.output:
                stdout = files.enter_context(open(pipeline.output, "wb"))
            try:
                self.last_process = self._start_processes(
                    pipeline, stdin, stdout or log_file, log_file
                )
            except BaseException:
                self.kill_processes()
                raise

    def _start_processes(
        self, pipeline: Pipeline, stdin: Any, stdout: Any, log: IO[bytes]
    ) -> subprocess.Popen[bytes]:
        for position, command in enumerate(pipeline.commands, 1):
            # The parent must close its pipe ends, or a writer would never receive SIGPIPE.
            with ExitStack() as parent_pipe_ends:
                arguments, descriptors = [], []
                for argument in command:
                    if isinstance(argument, ProcessSubstitution):
                        writer = self._start_processes(
                            argument.source, subprocess.DEVNULL, subprocess.PIPE, log
                        )
                        descriptors.append(
                            parent_pipe_ends.enter_context(_get_stdout(writer)).fileno()
                        )
                        arguments.append(f"{argument.prefix}/dev/fd/{descriptors[-1]}")
                    else:
                        arguments.append(argument)
                if position > 1:
                    parent_pipe_ends.enter_context(stdin)
                child = subprocess.Popen(
                    arguments,
                    executable=locate_program(arguments[0]),
                    stdin=stdin,
                    stdout=stdout if position == len(pipeline.commands) else subprocess.PIPE,
                    stderr=log,
                    pass_fds=descriptors,
                    env=_build_environment(),
                    process_group=_get_watchdog_process().pid,
                )
            self._processes.append(child)
            stdin = child.stdout
        return child

    def is_finished(self) -> bool:
        return all(child.poll() is not None for child in self._processes)

    def is_intact(self) -> bool:
        """Return whether every process is still running, and the log still exists."""
        return self.log.exists() and all(child.poll() is None for child in self._processes)

    def truncate_log(self) -> None:
        """Discard the messages so far, so that a long-lived pipeline's log does not grow."""
        os.truncate(self.log, self._log_start)

    def check_exit_status(self) -> None:
        """Wait for all processes, and raise SenoneError for the first one that failed."""
        for child in self._processes:
            status = child.wait()
            # SIGPIPE in a writer means that its reader exited early; the reader is checked too.
            if status != 0 and (status != -signal.SIGPIPE or child is self.last_process):
                name = _get_program_name(cast(list[str], child.args))
                outcome = f"was killed ({signal.strsignal(-status)})" if status < 0 else "failed"
                outcome += ", perhaps for lack of memory" * (status == -signal.SIGKILL)
                cause = explain_failure(self.log, self._log_start, name, was_killed=status < 0)
                raise SenoneError(f"{name} {outcome}: {cause}")

    def kill_processes(self) -> None:
        for child in self._processes:
            child.kill()
            child.wait()

    def __enter__(self) -> "PipelineProcess":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill_processes()


def _get_stdout(process: subprocess.Popen[bytes]) -> BufferedReader:
    return cast(BufferedReader, process.stdout)


def _get_program_name(arguments: Sequence[str]) -> str:
    return arguments[4] if arguments[1:4] == ["-P", "-m", "steps_py"] else Path(arguments[0]).name


def explain_failure(log: Path, start: int = 0, name: str = "", was_killed: bool = False) -> str:
    """Return the line of `log` after byte `start` that gives the cause, and the log's path.

    `name` is the program that failed first. The processes of a pipeline share the log, and the
    downstream ones only report that their input was empty or truncated.
    """
    text = log.read_bytes()[start:].decode(errors="replace")
    cause = _find_cause(text, name, was_killed)
    return cause if log.suffix == ".tmp" else f"{cause}{LOG_REFERENCE}{log}"


def _find_cause(text: str, name: str, was_killed: bool) -> str:
    lines, errors = text.splitlines(), _ERROR_LINE.findall(text)
    program_prefix = re.compile(rf"\w+ \({re.escape(name)}[\[:]|senone {re.escape(name)}:")
    warnings = [line for line in lines if line.startswith("WARNING")]
    other_lines = [
        line
        for line in lines
        if not _INFORMATIONAL_LINE.match(line) and not line.startswith(("WARNING", "ERROR"))
    ]
    candidates = [*filter(program_prefix.match, errors), *_PYTHON_EXCEPTION.findall(text)]
    if was_killed:  # The other processes' messages are consequences.
        candidates += [line for line in lines if "what():" in line or "ASSERTION_FAILED" in line]
        return str(next(iter(candidates), "it logged no error"))
    candidates += [
        *errors,
        # A usage message ends in the rejected command line.
        *(line for line in lines if line.startswith("Command line was:")),
        # A Kaldi program that skips every utterance gives its reasons as warnings.
        *filter(program_prefix.match, warnings),
        *reversed(other_lines),
        *warnings,
    ]
    return str(next(iter(candidates), "it logged no error; its input may have been empty"))


@contextmanager
def _create_log(log: Path | None) -> Iterator[Path]:
    if log is None:
        with tempfile.NamedTemporaryFile(suffix=".tmp") as file:
            yield Path(file.name)
    else:
        log.unlink(missing_ok=True)
        yield log


def make_bounded_command(name: str, source: Path, *arguments: str) -> Pipeline:
    """Return a command that runs `name` on `source`, with a memory limit based on its size.

    Without the limit, Kaldi allocates whatever size a corrupt header declares.
    """
    kilobytes = 2**18 + source.stat().st_size // 64
    script = f'ulimit -S -d {kilobytes} 2>/dev/null; exec "$0" "$@"'
    return make_command("bash", "-c", script, locate_program(name), *arguments, source, "-")


def run_pipelines(*pipelines: Pipeline, log: Path | None = None) -> None:
    """Run `pipelines` sequentially, with standard error in `log` or a temporary file."""
    with _create_log(log) as path:
        for pipeline in pipelines:
            with PipelineProcess(pipeline, path) as process:
                process.check_exit_status()


@contextmanager
def open_pipeline_output(pipeline: Pipeline, log: Path | None = None) -> Iterator[BufferedReader]:
    """Yield the standard output of `pipeline`. The caller must read it to EOF."""
    with (
        _create_log(log) as path,
        PipelineProcess(pipeline, path, stdout=subprocess.PIPE) as process,
    ):
        with _get_stdout(process.last_process) as stream:
            try:
                yield stream
            except SenoneError:
                if not stream.peek(1):
                    process.check_exit_status()  # A failure explains a truncated stream.
                raise
        process.check_exit_status()


@contextmanager
def open_pipeline_input(command: Pipeline) -> Iterator[BufferedWriter]:
    """Yield the standard input of `command`, which inherits this process's standard output."""
    with (
        _create_log(None) as path,
        PipelineProcess(command, path, subprocess.PIPE, sys.stdout) as process,
    ):
        try:
            with cast(BufferedWriter, process.last_process.stdin) as stream:
                yield stream
        except BrokenPipeError:
            process.check_exit_status()
            raise SenoneError(
                f"`{command}` closed its standard input before the end of the data"
            ) from None
        process.check_exit_status()


def start_filter(pipeline: Pipeline, log: Path) -> tuple[PipelineProcess, IO[bytes], IO[bytes]]:
    """Start `pipeline`, and return it with its standard input and its standard output."""
    input_reader, input_writer = os.pipe()
    with open(input_reader, "rb"), ExitStack() as on_failure:
        stdin = on_failure.enter_context(open(input_writer, "wb", buffering=0))
        process = PipelineProcess(pipeline, log, input_reader, subprocess.PIPE)
        on_failure.pop_all()
    return process, stdin, _get_stdout(process.last_process)


def capture_output(pipeline: Pipeline, log: Path | None = None) -> bytes:
    with open_pipeline_output(pipeline, log) as stream:
        return stream.read()


def run_attached(arguments: Sequence[str], directory: Path) -> int:
    """Run a script in `directory` on the user's terminal, and return its exit status."""
    with ExitStack() as stack:
        # Forward the signals, so that the script can stop its jobs. The handlers are installed
        # before it starts, or it could inherit the ignored SIGINT of a background job.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(
                signal_number, lambda *_: os.killpg(_get_watchdog_process().pid, signal.SIGINT)
            )
            stack.callback(signal.signal, signal_number, previous_handler)
        status = subprocess.Popen(
            arguments,
            cwd=directory,
            env={**os.environ, "PATH": build_search_path()},
            stdin=subprocess.DEVNULL,
            process_group=_get_watchdog_process().pid,
        ).wait()
    return status if status >= 0 else 128 - status
