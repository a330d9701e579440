"""Pipelines of programs, represented as argument lists that are never parsed by a shell."""

import dataclasses
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class ProcessSubstitution:
    """An argument that expands to `prefix` and the path of a pipe with the output of `source`.

    Kaldi's own `ark:command |` form would not expose the command's exit status.
    """

    prefix: str
    source: "Pipeline"


Command = tuple[str | ProcessSubstitution, ...]


@dataclass(frozen=True)
class Pipeline:
    commands: tuple[Command, ...]
    output: str | None = None
    """The file that receives the last command's standard output."""

    def __or__(self, other: "Pipeline") -> "Pipeline":
        return Pipeline(self.commands + other.commands, other.output)

    def redirect_to(self, path: Path) -> "Pipeline":
        pipeline = self | make_command("gzip", "-1", "-n") if path.suffix == ".gz" else self
        return dataclasses.replace(pipeline, output=str(path))

    def as_rspecifier(self) -> ProcessSubstitution:
        """Return an `ark,s,cs:` argument that reads this pipeline's output."""
        return ProcessSubstitution("ark,s,cs:", self)

    def with_working_directory(self, directory: object) -> "Pipeline":
        """Return this single-command pipeline with `directory` as its working directory."""
        return make_command("bash", "-c", 'cd "$0" && exec "$@"', directory, *self.commands[0])

    def with_all_threads(self) -> "Pipeline":
        """Return this single-command pipeline without the jobs' limit of one BLAS thread."""
        return make_command(
            "env", "-u", "OMP_NUM_THREADS", "-u", "MKL_NUM_THREADS", *self.commands[0]
        )

    def __str__(self) -> str:
        """Return the equivalent bash command line."""
        text = " | ".join(" ".join(map(_quote_argument, command)) for command in self.commands)
        return f"{text} > {shlex.quote(self.output)}" if self.output else text

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Deserialise `content`, the result of `dataclasses.asdict` on a pipeline."""
        commands = tuple(
            tuple(
                argument
                if isinstance(argument, str)
                else ProcessSubstitution(argument["prefix"], cls.from_dict(argument["source"]))
                for argument in command
            )
            for command in content["commands"]
        )
        return cls(commands, content["output"])


def _quote_argument(argument: str | ProcessSubstitution) -> str:
    return (
        f"{argument.prefix}<({argument.source})"
        if isinstance(argument, ProcessSubstitution)
        else shlex.quote(argument)
    )


def format_kaldi_flags(**options: object) -> list[str]:
    """Format `options` as Kaldi's `--name=value` flags, omitting those that are None."""
    return [
        f"--{name.replace('_', '-')}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in options.items()
        if value is not None
    ]


def make_command(name: str, *arguments: object, **options: object) -> Pipeline:
    """Return a pipeline that runs the program `name` with `options` as flags, then `arguments`.

    >>> print(make_command("gmm-est", "a b.mdl", mix_up=9, binary=False) | make_command("cat"))
    gmm-est --mix-up=9 --binary=false 'a b.mdl' | cat
    """
    positional_arguments = (
        argument if isinstance(argument, ProcessSubstitution) else str(argument)
        for argument in arguments
    )
    return Pipeline(((name, *format_kaldi_flags(**options), *positional_arguments),))


def make_senone_command(*arguments: object) -> Pipeline:
    """Return a pipeline that runs senone with `arguments` in the current interpreter."""
    # -P: the user's working directory must not shadow senone's modules.
    return make_command(sys.executable, "-P", "-m", "steps_py", *arguments)


def make_cat_command(*paths: Path) -> Pipeline:
    """Return a pipeline that concatenates `paths`, decompressing those that are gzipped."""
    return make_command("gzip", "-dcf", "--", *paths)
