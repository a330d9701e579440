"""Runs an entry function as a command.

A parameter whose type is a config class becomes options; any other is a positional argument.
"""

import argparse
import dataclasses
import inspect
import re
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from contextvars import copy_context
from io import TextIOWrapper
from pathlib import Path
from typing import Any, get_args

from steps_py.core.config import (
    build_config,
    define_option,
    describe_config_source,
    format_flag,
    format_value,
)
from steps_py.core.errors import SenoneError
from steps_py.core.options import list_option_fields, parse_options
from steps_py.core.progress import log_message
from steps_py.records.backup import OVERWRITE
from steps_py.records.step import COMMAND_CONFIG, StepStatus

EntryFunction = Callable[..., StepStatus | int | None]
"""An integer result is the exit status."""


@dataclasses.dataclass(frozen=True)
class OverwriteConfig:
    overwrite: bool = define_option(
        False, "true moves files that the command did not write to .backup/, and replaces them"
    )


def run_command(entry: EntryFunction, name: str, arguments: Sequence[str]) -> int:
    """Call `entry` and return the exit status. Expected failures print no traceback."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        result = call_entry(entry, name, arguments)
        return result if isinstance(result, int) else 0
    except BrokenPipeError:
        # The reader has exited and reports the cause. Exit by SIGPIPE, as any filter does.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    except SenoneError as error:
        log_message(f"{name}: {error}")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        log_message(f"{name}: {cause}")
    except (MemoryError, RuntimeError) as error:
        # torch, which may not be loaded, has no single exception type for a failed allocation.
        if isinstance(error, RuntimeError) and not re.search("(of|allocate) memory", str(error)):
            raise
        log_message(f"{name}: out of memory; try a smaller network, minibatch or --randomizer-size")
    except KeyboardInterrupt:
        log_message(f"{name}: interrupted; the same command resumes")
        return 130
    return 1


def run_script(entry: EntryFunction) -> None:
    """Run `entry` with this process's arguments, and exit. For a recipe's Python scripts."""
    sys.exit(run_command(entry, Path(sys.argv[0]).name, sys.argv[1:]))


def call_entry(
    entry: EntryFunction, name: str, arguments: Sequence[str]
) -> StepStatus | int | None:
    """Parse `arguments` for `entry`, call it, and return its result."""
    parameters = inspect.signature(entry).parameters.values()
    configs: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }
    config_classes = [*configs.values(), OverwriteConfig]
    options, fields = parse_options(arguments, config_classes), list_option_fields(config_classes)
    positionals = [parameter for parameter in parameters if parameter.name not in configs]
    parsed = _make_parser(entry, name, positionals, fields.values()).parse_args(
        options.other_arguments
    )
    keywords = {parameter.name: getattr(parsed, parameter.name) for parameter in positionals}
    keywords |= {key: build_config(kind, options.settings) for key, kind in configs.items()}
    context = copy_context()
    context.run(OVERWRITE.set, build_config(OverwriteConfig, options.settings).overwrite)
    source = describe_config_source(options.config_paths, ignored=options.flag_settings)
    names = {key for key, field in fields.items() if not field.metadata.get("nested")}
    context.run(COMMAND_CONFIG.set, (source, names) if options.config_paths else None)
    return context.run(entry, **keywords)


def _make_parser(
    entry: EntryFunction,
    name: str,
    positionals: list[inspect.Parameter],
    fields: Collection[dataclasses.Field[Any]],
) -> argparse.ArgumentParser:
    """Return a parser of the positional arguments. It has `fields` only to list them in --help."""
    names = [p.name.upper() + ("..." if get_args(p.annotation) else "") for p in positionals]
    parser = argparse.ArgumentParser(
        prog=name,
        usage=" ".join([name, "[options]", *names]),
        description=inspect.getdoc(entry),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for parameter in positionals:
        item_types = get_args(parameter.annotation)
        kind, count = (item_types[0], "+") if item_types else (parameter.annotation, None)
        parser.add_argument(parameter.name, type=kind, nargs=count, help=argparse.SUPPRESS)
    if len(fields) > len(dataclasses.fields(OverwriteConfig)):
        parser.add_argument("--config", metavar="FILE", help="YAML, or Kaldi's name=value lines")
    for field in fields:
        default = format_value(field.default)
        description = field.metadata["help"] + (f" (default: {default})" if default else "")
        parser.add_argument(
            format_flag(field.name),
            dest=f"_{field.name}",
            metavar="" if field.metadata.get("switch") else "X",
            help=description.replace("%", "%%"),
        )
    return parser
