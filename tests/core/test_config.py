from dataclasses import dataclass
from pathlib import Path

import pytest

from steps_py.cli.command import run_command
from steps_py.core.config import CONFIG_ROOTS_VARIABLE, define_nested_options, define_option


@dataclass(frozen=True)
class ExampleConfig:
    learn_rate: float = define_option(0.5, "rate", below=1)
    layers: tuple[int, ...] = define_option((1,), "sizes")
    cmvn_opts: str | None = define_option(None, "options")
    more_opts: str = define_nested_options("more")


def parse_arguments(*arguments):
    parsed_configs = []

    def record_config(config: ExampleConfig) -> None:
        parsed_configs.append(config)

    run_command(record_config, "example", list(map(str, arguments)))
    return parsed_configs[0] if parsed_configs else None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", b"learn_rate: 1e-5\nlayers: [2, 3]\n"),
        ("a.yaml", b"\xef\xbb\xbf# title\r\n\r\nlearn-rate: 1e-5  # note\r\nlayers: 2,3\r\n"),
        ("a.config", b"learn_rate=1e-5 # note\n--layers='2 3'\n"),
    ],
)
def test_yaml_and_kaldi_config_variants_parse_equally(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert parse_arguments("--config", tmp_path / name) == ExampleConfig(1e-5, (2, 3))


def test_flags_override_files_in_any_order_and_may_start_with_dashes(tmp_path):
    (tmp_path / "a.yaml").write_text("learn_rate: 0.1\nlayers: 7\n")
    parsed = parse_arguments(
        "--learn_rate=0.2", "--config", tmp_path / "a.yaml", "--cmvn-opts", "--x=1"
    )
    assert parsed == ExampleConfig(0.2, (7,), "--x=1")


def test_nested_options_override_config_files(tmp_path):
    (tmp_path / "a.yaml").write_text("learn_rate: 0.1\n")
    parsed = parse_arguments(
        "--more-opts", "--learn-rate 0.3 --layers=4", "--config", tmp_path / "a.yaml"
    )
    assert parsed == ExampleConfig(0.3, (4,))


def test_later_layers_override_earlier_ones(tmp_path, monkeypatch):
    for directory, text in {"shared": "learn_rate: 0.1\nlayers: 2", "work": "layers: 3"}.items():
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "a.yaml").write_text(text)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv(CONFIG_ROOTS_VARIABLE, str(tmp_path / "shared"))
    assert parse_arguments("--config", "a.yaml") == ExampleConfig(0.1, (3,))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layers: 1\nlearn_rte: 0.1", "line 2: learn_rte is not an option"),
        ("learn_rte: 0.1", "did you mean --learn-rate?"),
        ("learn_rate: fast", "line 1: learn_rate must be a number, not 'fast'"),
        ("learn_rate: nan", "at least 0 and below 1"),
        ("layers: 1\nlayers: 2", "line 2: layers is set twice"),
        ("a:\n  b: 1", "cannot be nested"),
    ],
)
def test_invalid_setting_error_names_line_and_key(tmp_path, capsys, text, message):
    (tmp_path / "a.yaml").write_text(text)
    assert parse_arguments("--config", tmp_path / "a.yaml") is None
    assert message in capsys.readouterr().err


def test_kaldi_config_is_not_evaluated_by_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.conf").write_text('cmvn_opts="$(touch made)"\n')
    assert parse_arguments("--config", "a.conf").cmvn_opts == "$(touch made)"
    assert not Path("made").exists()
