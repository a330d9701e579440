"""The released commands, arguments, flags, defaults and YAML keys, seen from the command line."""

import re
import shlex
from pathlib import Path

import pytest

from steps_py.cli.main import dispatch_command


def read_released_commands():
    """Return, for each command, its positional arguments and each option's default or ""."""
    text = Path(__file__).with_name("released_commands.txt").read_text()
    commands = {}
    for header, body in re.findall(r"^([a-z].*)\n((?:  .*\n)*)", text, re.MULTILINE):
        command, *positionals = header.split()
        commands[command] = positionals, dict(w.partition("=")[::2] for w in shlex.split(body))
    return commands


RELEASED_COMMANDS = read_released_commands()


def run_command(*arguments):
    """Return the exit status."""
    try:
        return dispatch_command(list(map(str, arguments)))
    except SystemExit as system_exit:
        return system_exit.code


def test_overview_lists_every_released_command(capsys):
    assert len(RELEASED_COMMANDS) == 46
    assert run_command("--help") == 0
    listed = re.findall(r"^ +([a-z-]+)  ", capsys.readouterr().out, re.MULTILINE)
    assert RELEASED_COMMANDS.keys() <= {*listed}


@pytest.mark.parametrize("command", RELEASED_COMMANDS)
def test_help_shows_released_arguments_flags_and_defaults(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("NO_COLOR", "1")
    positionals, defaults = RELEASED_COMMANDS[command]
    assert run_command(command, "--help") == 0
    help_text = capsys.readouterr().out
    usage = help_text.partition("\n")[0]
    assert re.findall(r"\b[A-Z_]{2,}\b(?:\.\.\.)?", usage) == positionals
    entries = dict(re.findall(r"^  --([\w-]+)(.*(?:\n {4,}.*)*)", help_text, re.MULTILINE))
    for key, default in defaults.items():
        description = entries[key.replace("_", "-")]
        assert not default or f"(default: {default})" in description, key


@pytest.mark.parametrize("command", [name for name, entry in RELEASED_COMMANDS.items() if entry[1]])
def test_config_file_accepts_released_keys(tmp_path, capsys, command):
    config = tmp_path / "config.yaml"
    text = "".join(f"{key}: '{value}'\n" for key, value in RELEASED_COMMANDS[command][1].items())
    config.write_text(text)
    assert run_command(command, "--config", config, "--help") == 0
    # The keys are validated even with --help, or the assertion above would prove nothing.
    config.write_text(text + "unreleased_key: 1\n")
    assert run_command(command, "--config", config, "--help") != 0
    assert "unreleased_key" in capsys.readouterr().err
