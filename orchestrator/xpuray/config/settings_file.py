"""Reads a `--config` file, and remembers the line of each setting."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from xpuray.config.models import MODELS, Entry
from xpuray.config.settings import OTHER_NAMES, Settings, spell_keys
from xpuray.config.spellings import field_name, truth_of
from xpuray.config.vllm_options import OPTIONS
from xpuray_worker.config import ConfigError

_STANDARD_TAG = "tag:yaml.org,2002:"
_TRUTH = re.compile("true|false", re.IGNORECASE)
_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?", re.IGNORECASE)
_JSON_VALUED = {name for name, field in Settings.model_fields.items() if field.default_factory is dict}
_NEGATED = {f"no_{name}": name for name, field in Settings.model_fields.items() if field.annotation is bool} | {
    f"no_{name}": name for name, option in OPTIONS.items() if option.takes == "nothing"
}


def read_settings_file(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, and the file and line of each. No error quotes a line, since it may hold a key."""
    try:
        return _read(yaml.SafeLoader(path.expanduser().read_bytes()), path)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1} is not valid YAML: {_cause(error)}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{path} is not text: {error.reason} at position {error.position}. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply, or a value in it contains itself.") from None


def _read(loader: yaml.SafeLoader, path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    root = loader.get_single_node()
    if root is None or root.tag == _STANDARD_TAG + "null":
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{_place(root, path)} should hold settings by name, such as `tensor-parallel-size: 2`.")
    lists = [node for key, node in root.value if key.value == MODELS and isinstance(node, yaml.SequenceNode)]
    holders = [root, *(entry for node in lists for entry in node.value)]
    for node in _walk(root):
        if node.tag not in loader.yaml_constructors and node.tag != _STANDARD_TAG + "merge":
            raise ConfigError(f"{_place(node, path)}: YAML reads this value as a tag. Put it in quotes.")
        if isinstance(node, yaml.MappingNode):
            _check_keys(node, path, holds_settings=node in holders)
    return _settings(loader, root, path)


def _place(node: yaml.Node, path: Path) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _entry(loader: yaml.SafeLoader, node: yaml.Node, path: Path) -> Entry:
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(
            f"{_place(node, path)}: An entry of models should hold settings by name, such as `model: NAME`."
        )
    return Entry(*_settings(loader, node, path), _place(node, path))


def _settings(loader: yaml.SafeLoader, mapping: yaml.MappingNode, path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    loader.flatten_mapping(mapping)
    values: dict[str, Any] = {}
    places = {}
    for key, node in mapping.value:
        name = field_name(key.value)
        if name == MODELS and isinstance(node, yaml.SequenceNode):
            values[name], places[name] = [_entry(loader, item, path) for item in node.value], _place(key, path)
            continue
        try:
            value = _value(loader, name, node)
            if name in _NEGATED:  # as in vLLM, true gives the flag and false leaves it out
                if not truth_of(name, value):
                    continue
                name, value = _NEGATED[name], False
        except ConfigError as error:
            raise ConfigError(f"{_place(key, path)}: {error}") from None
        except (ValueError, LookupError, AttributeError):  # PyYAML's constructors check nothing
            raise ConfigError(
                f"{_place(key, path)}: YAML cannot read a date or number here. Put it in quotes."
            ) from None
        values[name], places[name] = value, _place(key, path)
    for name, other in OTHER_NAMES.items():
        if other in places:
            places.setdefault(name, places[other])
    return spell_keys(values, places), places


def _walk(node: yaml.Node) -> Iterator[yaml.Node]:
    yield node
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            for child in item if isinstance(item, tuple) else [item]:
                yield from _walk(child)


def _check_keys(node: yaml.MappingNode, path: Path, *, holds_settings: bool) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{path}, line {line}: a name should stand before the colon. Put the value in quotes.")
        name = _NEGATED.get(field_name(key.value), field_name(key.value)) if holds_settings else key.value
        if name in lines:
            raise ConfigError(f"{path}, line {line}: {key.value} is already set on line {lines[name]}. Remove one.")
        lines[name] = line


def _value(loader: yaml.SafeLoader, name: str, node: yaml.Node) -> object:
    if name not in _JSON_VALUED:
        return _as_text(loader, node)
    # A template prints its variables, so there the text "3.10" must not become a number.
    return _unquoted(loader.construct_document(node), _TRUTH if name == "default_chat_template_kwargs" else _LITERAL)


def _unquoted(value: object, pattern: re.Pattern[str]) -> object:
    """No field's type reaches inside a JSON value. Besides what was quoted, PyYAML takes 1e6 for text."""
    if isinstance(value, dict):
        return {key: _unquoted(item, pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item, pattern) for item in value]
    return json.loads(value.lower()) if isinstance(value, str) and pattern.fullmatch(value) else value


def _as_text(loader: yaml.SafeLoader, node: yaml.Node) -> object:
    """Scalars stay text, as a flag's do: YAML would read the revision 0123456 as octal, and the name 3.10 as 3.1."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_text(loader, item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        return {key.value: _as_text(loader, item) for key, item in node.value}
    return None if node.tag == _STANDARD_TAG + "null" else node.value


def _cause(error: yaml.MarkedYAMLError) -> str:
    problem = error.problem or ""
    if "'\\t'" in problem:
        return "it has a tab. Use spaces."
    if "another document" in problem:
        return "a second document begins here. Remove this line."
    if "undefined alias" in problem or "tag handle" in problem:
        return "a value that begins with * or ! needs quotes."
    if error.problem_mark and (spot := (text := error.problem_mark.buffer or "").find(":\xa0")) >= 0:
        return f"line {text.count(chr(10), 0, spot) + 1} has a no-break space after its colon. Use a plain space."
    if error.context and error.context_mark:
        return f"{problem} ({error.context} from line {error.context_mark.line + 1})."
    return f"{problem}."
