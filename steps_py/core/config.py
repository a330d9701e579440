"""Typed settings. A default is written once, in a dataclass; config files and flags override it."""

import dataclasses
import math
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypedDict, Union, get_args, get_origin

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_lines, read_numbered_lines

CONFIG_ROOTS_VARIABLE = "SENONE_CONFIG_ROOTS"


def define_option[Value](
    default: Value,
    description: str,
    *,
    least: float = 0,
    below: float = math.inf,
    positive: bool = False,
) -> Value:
    """Return a config dataclass field with `default` and the help text `description`.

    A numeric value must lie in [`least`, `below`), and be greater than 0 if `positive` is true.
    """
    metadata = {"help": description, "least": least, "below": below, "positive": positive}
    return dataclasses.field(default=default, metadata=metadata)


def define_switch(description: str) -> bool:
    """Return a boolean config field whose flag takes no value."""
    return dataclasses.field(default=False, metadata={"help": description, "switch": True})


def define_nested_options(description: str) -> str:
    """Return a config field, such as --scoring-opts, whose value is parsed as further flags."""
    return dataclasses.field(default="", metadata={"help": description, "nested": True})


def format_value(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def format_flags(*configs: Any) -> list[str]:
    """Return the command-line flags for the non-default fields of `configs`."""
    flags = []
    for config in configs:
        for field in dataclasses.fields(config):
            if dataclasses.is_dataclass(value := getattr(config, field.name)):
                flags += format_flags(value)
            elif value != field.default:
                flags.append(f"{format_flag(field.name)}={format_value(value)}")
    return flags


class Setting(NamedTuple):
    """An unparsed value, and its flag or file location for error messages."""

    text: str
    origin: str


def build_config[Value](config_class: type[Value], settings: Mapping[str, Setting]) -> Value:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(config_class):  # type: ignore[arg-type]
        if dataclasses.is_dataclass(field.default):
            values[field.name] = build_config(type(field.default), settings)
        elif field.name in settings:
            text, origin = settings[field.name]
            try:
                values[field.name] = _parse_value(text, field.type, field.metadata)
            except ValueError as error:
                raise SenoneError(f"{origin} must be {error}, not '{text}'") from None
    return config_class(**values)


def _parse_value(text: str, value_type: Any, limits: Mapping[str, Any]) -> Any:
    """Parse `text` as `value_type`, or raise a ValueError that describes the expected value."""
    type_arguments = get_args(value_type)
    if get_origin(value_type) in (Union, UnionType) and NoneType in type_arguments:
        return None if text in ("", "null", "~") else _parse_value(text, type_arguments[0], limits)
    if get_origin(value_type) is tuple:
        return tuple(
            _parse_value(item, type_arguments[0], limits) for item in text.replace(",", " ").split()
        )
    if get_origin(value_type) is Literal:
        if text not in type_arguments:
            raise ValueError("one of " + ", ".join(type_arguments))
        return text
    if value_type is bool:
        if text.lower() not in ("true", "false"):
            raise ValueError("true or false")
        return text.lower() == "true"
    return (
        _parse_number(text, value_type, limits) if value_type in (int, float) else value_type(text)
    )


def _parse_number(text: str, value_type: type[float], limits: Mapping[str, Any]) -> float:
    try:
        number = value_type(text)
    except ValueError:
        raise ValueError("an integer" if value_type is int else "a number") from None
    if limits["positive"] and number <= 0:
        raise ValueError("greater than 0")
    if not limits["least"] <= number < limits["below"]:
        raise ValueError(f"at least {limits['least']:g} and below {limits['below']:g}")
    return number


def _list_layer_candidates(path: Path) -> list[Path]:
    roots = os.environ.get(CONFIG_ROOTS_VARIABLE, "").splitlines()
    return list(dict.fromkeys([*(Path(root) / path for root in roots), path]))


def list_config_layers(path: Path) -> list[Path]:
    """Return the existing config files for `path`, in increasing order of precedence.

    In a recipe, a relative `path` is resolved against the shared directory, the recipe directory
    and the work directory. Each layer overrides the keys of the previous ones.
    """
    layers = [candidate for candidate in _list_layer_candidates(path) if candidate.exists()]
    if not layers:
        raise SenoneError(f"the config file {path} does not exist")
    return layers


def read_config(path: Path) -> dict[str, Setting]:
    """Merge the layers of `path`, parsed as YAML or, for other suffixes, as `name=value` lines."""
    return {
        name: setting
        for layer in list_config_layers(path)
        for name, setting in _read_layer(layer).items()
    }


def _read_layer(path: Path) -> dict[str, Setting]:
    status = path.stat()
    return _parse_layer(path, os.path.abspath(path), status.st_size, status.st_mtime_ns)


@cache
def _parse_layer(path: Path, *_cache_key: object) -> dict[str, Setting]:
    read_entries = (
        _iterate_yaml_entries
        if path.suffix.lower() in (".yaml", ".yml")
        else _iterate_kaldi_entries
    )
    settings: dict[str, Setting] = {}
    for line, key, text in read_entries(path):
        name = key.lstrip("-").replace("-", "_")
        origin = f"{path}, line {line}: {key}"
        if name in settings and settings[name].text != text:
            raise SenoneError(f"{origin} is set twice, to different values")
        settings[name] = Setting(text, origin)
    return settings


class ConfigLayer(TypedDict):
    path: str
    values: dict[str, str]
    is_override: bool
    """Whether it is a work directory's layer, whose deletion changes the settings."""


class ConfigSource(TypedDict):
    """The config files behind one set of settings, as a step record stores them."""

    layers: list[ConfigLayer]
    ignored: list[str]
    """Keys that do not affect the step's result, or that a flag overrides."""


def describe_config_source(paths: Iterable[Path], ignored: Iterable[str] = ()) -> ConfigSource:
    """Return the present values of each layer of `paths`, including layers that do not exist."""
    layers = [
        ConfigLayer(
            path=str(layer),
            values=_read_layer_values(layer) if layer.exists() else {},
            is_override=index > 0 and layer == path,
        )
        for path in paths
        for index, layer in enumerate(_list_layer_candidates(path))
    ]
    return ConfigSource(layers=layers, ignored=sorted(ignored))


def find_changed_config(
    sources: Iterable[ConfigSource], step_settings: Mapping[str, Any], cwd: Path
) -> Path | None:
    """Return a config file whose effective values differ from those recorded in `sources`."""
    for source in sources:
        old_values: dict[str, str] = {}
        new_values: dict[str, str] = {}
        edited_path: dict[str, Path] = {}
        for layer in source["layers"]:
            path, recorded = cwd / layer["path"], layer["values"]
            try:
                current = _read_layer_values(path)
            except FileNotFoundError:
                current = {} if layer["is_override"] else recorded
            except SenoneError:
                return path
            old_values, new_values = old_values | recorded, new_values | current
            edited_path |= dict.fromkeys(
                (key for key, _ in recorded.items() ^ current.items()), path
            )
        for key in sorted(edited_path.keys() - {*source["ignored"]}):
            used_values = [old_values.get(key), step_settings.get(key)]
            if not any(_is_same_value(new_values.get(key), used) for used in used_values):
                return edited_path[key]
    return None


def _read_layer_values(path: Path) -> dict[str, str]:
    return {name: setting.text for name, setting in _read_layer(path).items()}


def _is_same_value(text: str | None, value: object) -> bool:
    if text is None or value is None:
        return False
    other = " ".join(map(str, value)) if isinstance(value, list) else format_value(value)
    try:
        return list(map(float, text.split())) == list(map(float, other.split()))
    except ValueError:
        return text == other


def _iterate_yaml_entries(path: Path) -> Iterator[tuple[int, str, str]]:
    import yaml

    try:
        # Values are parsed later, by field type, because YAML parses 1e-5 as a string.
        root = yaml.compose("".join(read_lines(path)), Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise SenoneError(f"{path} is not valid YAML: {cause}") from None
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise SenoneError(f"{path} must be a YAML mapping of `name: value` lines")
    for key, value in root.value:
        line = key.start_mark.line + 1
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in [key, *items]):
            raise SenoneError(f"{path}, line {line}: settings cannot be nested")
        yield line, key.value, " ".join(item.value for item in items)


def _iterate_kaldi_entries(path: Path) -> Iterator[tuple[int, str, str]]:
    for line_number, line in read_numbered_lines(path):
        try:
            tokens = shlex.split(line, comments=True)
        except ValueError as error:
            raise SenoneError(f"{path}, line {line_number}: {error}") from None
        for token in tokens:
            key, equals, text = token.partition("=")
            if not (key and equals):
                raise SenoneError(f"{path}, line {line_number}: expected name=value, got '{token}'")
            yield line_number, key, text
