"""Command-line flags, derived from `Settings` and from the table of vLLM's other options.

They take the spellings of vLLM's parser: underscores, abbreviations and dotted JSON keys.
"""

import argparse
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from xpuray.config.models import Model, parse_models
from xpuray.config.setting_errors import nearest
from xpuray.config.settings import OTHER_NAMES, Settings, spell_keys
from xpuray.config.settings_file import read_settings_file
from xpuray.config.speculation import KEY_FLAGS
from xpuray.config.spellings import as_object, flag
from xpuray.config.vllm_options import OPTIONS, SHORT_OPTIONS
from xpuray_worker.config import ConfigError

SHORT_FLAGS = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "speculative_config": "-sc",
}

_ARITIES: dict[str, dict[str, Any]] = {
    "nothing": {"action": argparse.BooleanOptionalAction},
    "value": {},
    "values": {"nargs": "+"},
}
_FLAG = re.compile(r"(--[\w-]+|-[A-Za-z]+)(?:\.([^=\s]+))?(?:=(.*))?", re.DOTALL)
_PAIRS = re.compile(r"\w+=\d+(?:, ?\w+=\d+)*")
_PAIRS_FLAG = "--limit-mm-per-prompt"  # older vLLM took `image=1,video=0` in place of JSON


def add_settings_flags(parser: argparse.ArgumentParser) -> None:
    """Values stay text here, and flags that were not given stay absent: `Settings` converts and fills in."""
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help=Settings.model_fields["model"].description)
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="Settings by name. Flags win over it.")
    for name in Settings.model_fields:
        add_flag(parser, name, default_text(name))
        if name in OTHER_NAMES:
            text = f"Another name for {flag(name)}."
            parser.add_argument(flag(OTHER_NAMES[name]), default=argparse.SUPPRESS, help=text, **_value_options(name))
    for name, option in OPTIONS.items():
        names = filter(None, [flag(name), SHORT_OPTIONS.get(name)])
        parser.add_argument(*names, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **_ARITIES[option.takes])
    for name in KEY_FLAGS:
        parser.add_argument(flag(name), default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    parser.epilog = "vLLM's other flags are accepted with a notice, or refused with the way out. See docs/vllm.md."


def add_flag(parser: argparse._ActionsContainer, name: str, shown_default: str | None) -> None:
    """Adds one setting's flag to a parser, or to a group of one."""
    default = "" if shown_default is None else f" (default: {shown_default})"
    text = f"{Settings.model_fields[name].description}{default}".replace("%", "%%")
    names = filter(None, [flag(name), SHORT_FLAGS.get(name)])
    parser.add_argument(*names, default=argparse.SUPPRESS, help=text, **_value_options(name))


def settings_from(arguments: argparse.Namespace) -> Settings:
    """For a command that takes one model."""
    first, *others = models_from(arguments)
    if others:
        raise ConfigError(f"{arguments.config} lists several models, and this command takes one.")
    return first.settings


def models_from(arguments: argparse.Namespace) -> tuple[Model, ...]:
    named = spell_keys(vars(arguments))
    given = {name: value for name, value in named.items() if name in (*Settings.model_fields, *OPTIONS, *KEY_FLAGS)}
    if (model := arguments.model_argument) is not None and given.setdefault("model", model) != model:
        # The second may be a key that strayed from its flag.
        both = "" if "api_key" in given else f", {model!r} and {given['model']!r}"
        raise ConfigError(f"Two models were named{both}. Give one.")
    filed, places = read_settings_file(arguments.config) if arguments.config else ({}, {})
    return parse_models(filed, places, given)


def choices(name: str) -> list[str]:
    return list(_literals(Settings.model_fields[name].annotation))


def default_text(name: str) -> str | None:
    field = Settings.model_fields[name]
    if (
        field.is_required()
        or field.default_factory
        or field.default in (None, ())
        or isinstance(field.default, BaseModel)
    ):
        return None
    if isinstance(field.default, tuple):
        return " ".join(field.default)
    return str(field.default).lower() if field.annotation is bool else str(field.default)


def _value_options(name: str) -> dict[str, Any]:
    annotation = Settings.model_fields[name].annotation
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    options: dict[str, Any] = {"metavar": "|".join(choices(name)) or "VALUE"}
    return options | {"nargs": "+", "action": "extend"} if get_origin(annotation) is tuple else options


def _literals(annotation: object) -> Iterator[str]:
    for argument in get_args(annotation):
        yield from [str(argument)] if get_origin(annotation) is Literal else _literals(argument)


def parse_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    actions = {option: action for action in parser._actions for option in action.option_strings}
    plain: list[str] = []
    dotted: list[tuple[str, str, str]] = []
    rest = iter(words)
    name = ""
    for word in rest:
        if word == "--":
            plain += [word, *rest]
        elif match := _FLAG.fullmatch(word):
            name, keys, value = match.groups()
            name = _in_full(name.replace("_", "-"), actions)
            if keys and name in actions:
                if actions[name].type is not None:
                    raise ConfigError(f"{name} takes no JSON, so it has no key {keys!r}.")
                dotted.append((name, keys, _next_value(f"{name}.{keys}", rest) if value is None else value))
            elif name == _PAIRS_FLAG and name in actions and value and _PAIRS.fullmatch(value):
                dotted += _as_keys(value)
            else:
                plain.append(name if value is None else f"{name}={value}")
        elif name == _PAIRS_FLAG and name in actions and _PAIRS.fullmatch(word):
            if plain[-1:] == [name]:
                plain.pop()
            dotted += _as_keys(word)
        else:
            plain.append(word)
    arguments, unknown = parser.parse_known_args(plain)
    if unknown:
        raise ConfigError(_explain_unknown(unknown, actions, parser.prog, has_key=bool(vars(arguments).get("api_key"))))
    for name, keys, value in dotted:
        try:
            whole = as_object(getattr(arguments, actions[name].dest, None))
            setattr(arguments, actions[name].dest, _with_key(whole, keys.split("."), value))
        except ValueError as error:
            raise ConfigError(f"{name}.{keys} cannot be added to {name}: {error}.") from None
    return arguments


def _in_full(name: str, actions: Mapping[str, argparse.Action]) -> str:
    if name in actions or not name.startswith("--"):
        return name
    candidates = [option for option in actions if option.startswith(name)]
    if len(candidates) > 1:
        raise ConfigError(f"{name} could be {' or '.join(candidates)}. Write it in full.")
    return candidates[0] if candidates else name


def _as_keys(pairs: str) -> list[tuple[str, str, str]]:
    return [(_PAIRS_FLAG, key, count) for key, count in re.findall(r"(\w+)=(\d+)", pairs)]


def _next_value(name: str, rest: Iterator[str]) -> str:
    if (value := next(rest, "--")).startswith("--"):
        raise ConfigError(f"{name} needs a value.")
    return value


def _with_key(whole: object, keys: Sequence[str], text: str) -> dict[str, Any]:
    """A last key that ends in + adds to a list, from values between commas."""
    if not isinstance(whole, dict):
        raise ValueError("it already has a value that is not a JSON object")
    key, *deeper = keys
    if deeper:
        return whole | {key: _with_key(whole.get(key, {}), deeper, text)}
    if not key.endswith("+"):
        return whole | {key: _json_or_text(text)}
    if not isinstance(items := whole.get(key[:-1], []), list):
        raise ValueError("it already has a value that is not a list")
    return whole | {key[:-1]: [*items, *map(_json_or_text, text.split(","))]}


def _json_or_text(text: str) -> object:
    try:
        # As text, `False` would be true to a chat template.
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _explain_unknown(words: list[str], actions: Mapping[str, argparse.Action], command: str, *, has_key: bool) -> str:
    """Beside --api-key, a stray word may be part of a key, and is not repeated."""
    name = next((word.partition("=")[0].split()[0] for word in words if word.startswith("-")), None)
    if has_key and not (name or "").startswith("--"):
        return f"There is an unexpected argument, not shown as it may be a key. See `{command} --help`."
    if name is None:
        return f"Unexpected argument {words[0]!r}. See `{command} --help`."
    shown = [option for option, action in actions.items() if action.help != argparse.SUPPRESS]
    return f"`{command}` has no flag {name}. Did you mean {nearest(name, shown, list(actions))}?"
