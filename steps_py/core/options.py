"""Parses `--name value` options and `--config` files into settings."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from steps_py.core.config import Setting, format_flag, read_config
from steps_py.core.errors import SenoneError, format_suggestion

Settings = dict[str, Setting]


class ParsedOptions(NamedTuple):
    file_settings: Settings
    flag_settings: Settings
    config_paths: list[Path]
    other_arguments: list[str]

    @property
    def settings(self) -> Settings:
        return self.file_settings | self.flag_settings


def list_option_fields(config_classes: Collection[Any]) -> dict[str, dataclasses.Field[Any]]:
    """Return the options of `config_classes`. A field that is a config contributes its own."""
    fields: dict[str, dataclasses.Field[Any]] = {}
    for field in (field for kind in config_classes for field in dataclasses.fields(kind)):
        is_group = dataclasses.is_dataclass(field.default)
        fields |= list_option_fields([field.default]) if is_group else {field.name: field}
    return fields


def parse_options(arguments: Sequence[str], config_classes: Collection[Any]) -> ParsedOptions:
    """Separate the options of `config_classes` from the other `arguments`.

    Options such as --scheduler-opts are replaced by those that they contain.
    """
    fields = list_option_fields(config_classes)
    switches = {format_flag(name) for name, field in fields.items() if field.metadata.get("switch")}
    nested = {name for name, field in fields.items() if field.metadata.get("nested")}
    parsed = _split_arguments(_add_switch_values(arguments, switches))
    parsed = parsed._replace(
        file_settings=_expand_nested_options(parsed.file_settings, nested),
        flag_settings=_expand_nested_options(parsed.flag_settings, nested),
    )
    for key, setting in parsed.settings.items():
        if key not in fields:
            hint = format_suggestion(format_flag(key), list(map(format_flag, fields)))
            raise SenoneError(f"{setting.origin} is not an option of this command; {hint}")
    return parsed


def _add_switch_values(arguments: Sequence[str], switches: set[str]) -> list[str]:
    return [
        f"{word}=true" if word in switches and following not in ("true", "false") else word
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def _expand_nested_options(settings: Settings, nested: set[str]) -> Settings:
    expanded: Settings = {}
    for name in sorted(nested & settings.keys()):
        text, origin = settings[name]
        inner = _split_arguments(text.split())
        if inner.other_arguments:
            raise SenoneError(
                f"{origin} must contain only options, not '{inner.other_arguments[0]}'"
            )
        for key, setting in inner.settings.items():
            expanded[key] = Setting(setting.text, f"{setting.origin} in {origin}")
    return expanded | {name: setting for name, setting in settings.items() if name not in nested}


def _split_arguments(arguments: Sequence[str]) -> ParsedOptions:
    """As in Kaldi's scripts, every option has a value, which may itself start with dashes."""
    parsed = ParsedOptions({}, {}, [], [])
    words = iter(arguments)
    for word in words:
        if word == "--":
            parsed.other_arguments.extend([word, *words])
        elif word == "--help" or not word.startswith("--"):
            parsed.other_arguments.append(word)
        else:
            flag, equals, inline_value = word.partition("=")
            value = inline_value if equals else next(words, None)
            if value is None:
                raise SenoneError(f"{flag} needs a value")
            if flag != "--config":
                parsed.flag_settings[flag[2:].replace("-", "_")] = Setting(value, flag)
            elif value:
                parsed.config_paths.append(Path(value))
                parsed.file_settings.update(read_config(Path(value)))
    return parsed
