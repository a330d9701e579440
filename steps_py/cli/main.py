"""The `senone` command."""

import atexit
import gc
import inspect
import os
import signal
import sys

from steps_py.cli.command import run_command
from steps_py.cli.registry import COMMAND_GROUPS, COMMANDS, PUBLIC_COMMANDS, load_entry
from steps_py.cli.stage_check import print_first_unfinished_stage
from steps_py.core.errors import format_suggestion
from steps_py.core.progress import log_message
from steps_py.kaldi.execution.process import forward_suspend_signal


def main() -> int:
    # torch's idle threads spin for milliseconds by default, which makes training
    # thirty times slower as soon as another program competes for a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Garbage collection over the objects of torch and numba takes a third of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    forward_suspend_signal()
    return dispatch_command(sys.argv[1:])


def dispatch_command(words: list[str]) -> int:
    """Run the command line `words`, without the program's name, and return the exit status."""
    name, *arguments = words or ["--help"]
    if name in ("-h", "--help"):
        return run_command(_print_overview, "senone", [])
    if name == "--version":
        from importlib.metadata import version

        print(version("senone"))
    elif name == "find-unfinished-stage":
        return run_command(print_first_unfinished_stage, f"senone {name}", arguments)
    elif name == "run":
        return _run_recipe_command(arguments)
    elif name in COMMANDS:
        return run_command(load_entry(name), f"senone {name}", arguments)
    else:
        hint = format_suggestion(name, PUBLIC_COMMANDS)
        log_message(f"senone: there is no command {name}; {hint}")
        return 2
    return 0


def _print_overview() -> None:
    print("usage: senone COMMAND [options] ARGUMENTS")
    for title, commands in COMMAND_GROUPS.items():
        print(f"\n{title}:")
        for name in commands:
            print(f"  {name:19}{(inspect.getdoc(load_entry(name)) or '').splitlines()[0]}")
    print("\nEach command takes --help.", flush=True)


def _run_recipe_command(arguments: list[str]) -> int:
    """Default to the demo, and append the recipe's systems and stages to --help."""
    if not arguments or arguments[0].startswith("-"):
        arguments = ["demo", *arguments]
    try:
        return run_command(load_entry("run"), "senone run", arguments)
    except SystemExit as system_exit:
        if system_exit.code:
            raise
    from steps_py.recipe.definition import print_recipe_help

    return run_command(print_recipe_help, "senone run", ["--", arguments[0]])
