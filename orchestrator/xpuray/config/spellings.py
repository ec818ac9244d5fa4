"""Names and values as people type them. What an `as_` function does not know, it leaves for pydantic to judge."""

import json
import re
from collections.abc import Mapping
from fractions import Fraction

from xpuray_worker.config import AUTO_LENGTH, MAX_IMAGES, ConfigError

_DTYPES = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_WITH_UNIT = re.compile(r"(\d{1,30}(?:\.\d{1,30})?) ?([kmgt])(i?b|i)?", re.IGNORECASE)
_AUTHORITY = re.compile(r"(?:([\w.-]+?)\.?|\[([\da-f:.]+)\])(?::\d*)?", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_GROUPED_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def field_name(key: object) -> str:
    return str(key).strip().removeprefix("--").replace("-", "_")


def truth_of(name: str, value: object) -> bool:
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise ConfigError(f"{flag(name)} should be true or false.")
    return truth


def as_dtype(value: object) -> object:
    return _DTYPES.get(value, value) if isinstance(value, str) else value


def as_count(value: object) -> object:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    return _as_whole_number(value, may_be_bytes=False)


def as_bytes(value: object) -> object:
    """Also 24GB, in powers of 1,000, and 24GiB, in powers of 1,024."""
    return _as_whole_number(value, may_be_bytes=True)


def as_real(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def as_length(value: object) -> object:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return AUTO_LENGTH
    if (number := as_count(value)) == 0 or (isinstance(number, int) and number < AUTO_LENGTH):
        raise ValueError("it should be greater than 0, or auto")
    return number


def as_names(value: object) -> object:
    return [value] if isinstance(value, str) else value


def as_list(value: object) -> object:
    """One text, or a JSON list as vLLM's CORS flags take it, alone or as the only item."""
    items = as_names(value)
    match items:
        case [str(text)] if text.lstrip().startswith("["):
            return _from_json(text, '["a", "b"]')
    return items


def as_object(value: object) -> object:
    if value is None:
        return {}
    return _from_json(value, '{"name": "value"}') if isinstance(value, str) else value


def as_counts(value: object) -> object:
    """vLLM also takes `{"image": {"count": 2, "width": 512}}`, whose sizes are only hints."""
    if not isinstance(whole := as_object(value), dict):
        return whole
    return {key: each.get("count", MAX_IMAGES) if isinstance(each, dict) else each for key, each in whole.items()}


def as_keys(value: object) -> object:
    """Without the line end that a key brings from a file."""
    keys = as_names(value)
    if not isinstance(keys, list | tuple):
        return keys
    keys = [key.strip() if isinstance(key, str) else key for key in keys]
    if "" in keys:
        raise ValueError("a key is empty, perhaps from a variable that is not set. Give a key, or leave the flag out")
    if any(isinstance(key, str) and not (key.isascii() and key.isprintable()) for key in keys):
        raise ValueError("a key goes in an HTTP header, so use printable ASCII only")
    return keys


def host_name(authority: str) -> str | None:
    """The name in `NAME`, `NAME:PORT` or `[IPv6]:PORT`, in lower case. None if it has none of these forms."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else None


def as_host_names(hosts: tuple[str, ...]) -> tuple[str, ...]:
    names = [host if host == "*" else host_name(host) or host_name(f"[{host}]") for host in hosts]
    if None in names:
        raise ValueError("give whole names such as llm.example, with spaces between them and no http://, or * for any")
    return tuple(filter(None, names))


def as_lora_modules(value: object) -> object:
    if isinstance(value, Mapping):
        if pathless := [name for name, path in value.items() if path is None]:
            raise ValueError(f"{pathless[0]} has no path")
        return [{"name": name, "path": str(path)} for name, path in value.items()]
    modules = as_names(value)
    return list(map(_as_lora_module, modules)) if isinstance(modules, list | tuple) else modules


def _as_lora_module(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return _from_json(value, '{"name": "NAME", "path": "PATH"}')
    name, _, path = value.partition("=")
    if not (name and path):
        raise ValueError("write each as NAME=PATH")
    return {"name": name, "path": path}


def _as_whole_number(value: object, *, may_be_bytes: bool) -> object:
    if not isinstance(value, str):
        return as_real(value)
    text = value.strip()
    if re.fullmatch(r"-?\d{1,30}", text) or _GROUPED.fullmatch(text):
        return int(text.replace(",", ""))
    if re.fullmatch(r"0x[\da-fA-F]{1,30}", text):
        return int(text, 16)
    if _GROUPED_OR_DECIMAL.fullmatch(text):
        raise ValueError("the point may mark thousands or decimals. Write a whole number without it")
    if not (match := _WITH_UNIT.fullmatch(text)):
        return text
    digits, prefix, unit = match.groups("")
    if unit and not may_be_bytes:
        raise ValueError("it is a count and not a size. Write it as 32768, 32K (32,768) or 32k (32,000)")
    is_binary = unit.lower().startswith("i") if unit else prefix.isupper()
    number = Fraction(digits) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    if number.denominator != 1 and not may_be_bytes:
        raise ValueError("that is not a whole number")
    return int(number)


def _from_json(text: str, example: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error}). Write it as '{example}', in single quotes for a shell") from None
