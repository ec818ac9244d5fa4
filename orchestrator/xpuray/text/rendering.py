"""Runs a chat template as transformers does, at under half the cost for each message.

A template may word any turn by the ones after it, so the whole history is rendered every time.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))
_MOST_VERDICTS = 1024


class _Sandbox(ImmutableSandboxedEnvironment):
    """Allows and refuses the same as its base class."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is not dict or attribute in _DICT_ATTRIBUTES:
            return super().getattr(obj, attribute)
        return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja judges by the type and the name alone, in a dozen slow tests."""
        if (type(obj), attr) in self._safe:
            return True
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and len(self._safe) < _MOST_VERDICTS:
            self._safe.add((type(obj), attr))
        return is_safe


@lru_cache
def _compile(source: str) -> Template:
    """With the tags, filters and functions that transformers gives a template."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    model = _compile_jinja_template(source).environment
    extensions = [type(extension) for extension in model.extensions.values()]
    sandbox = _Sandbox(trim_blocks=model.trim_blocks, lstrip_blocks=model.lstrip_blocks, extensions=extensions)
    sandbox.filters, sandbox.globals = model.filters, model.globals
    return sandbox.from_string(source)


def render(source: str, messages: Sequence[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    """The messages must be plain JSON with no null field. transformers would copy each twice to make sure."""
    aliased = [
        {"thinking": each["reasoning_content"], **each} if "reasoning_content" in each else each for each in messages
    ]
    plain = msgspec.to_builtins(variables, enc_hook=lambda value: f"<{type(value).__name__}>")
    return _compile(source).render(plain, messages=aliased, documents=None)
