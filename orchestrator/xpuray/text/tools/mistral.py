"""Mistral: `[TOOL_CALLS][{"name": ..., "arguments": {...}}]`, or in later models `[TOOL_CALLS]name[ARGS]{...}`."""

import hashlib
import json
import re
import secrets
import string
from collections.abc import Mapping, Sequence

from xpuray.text.conversation import Tool
from xpuray.text.cursor import Cursor, Markers, Reading
from xpuray.text.tools.call_format import BARE_NAME, Call, CallFormat, skip_stray_tag
from xpuray.text.tools.json_calls import call_rule, copy_value, read_call, write_call
from xpuray.text.tools.lark import Lark, arguments_schema, literal, repeated
from xpuray.text.transcript import Transcript

CALLS, ARGUMENTS, _CALL_ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
_OPENING = Markers(CALLS)
_ALPHANUMERICS = string.ascii_letters + string.digits
_ID_LENGTH = 9
_ID = f"[a-zA-Z0-9]{{{_ID_LENGTH}}}"
_BETWEEN_CALLS = re.compile(r"[\s,]*")


class Mistral(CallFormat):
    """Reads both spellings, and writes the one that the template has."""

    markers = (CALLS, ARGUMENTS, _CALL_ID)

    def __init__(self, template: str) -> None:
        self._is_list = ARGUMENTS not in template
        self._has_ids = _CALL_ID in template

    def read(self, cursor: Cursor, out: Transcript, tools: Mapping[str, Tool], *, forced: bool) -> Reading[None]:
        while (yield from cursor.copy_until(_OPENING, out.prose)):
            cursor.mark()
            cursor.take(len(CALLS))
            yield from cursor.run()
            if (yield from cursor.sees(CALLS, "[", "{")) in ("[", "{"):
                yield from _read_list(cursor, out)
            else:
                yield from _read_named(cursor, out)

    def after_marker(self, lark: Lark, tools: Sequence[Tool], *, parallel: bool) -> str:
        if self._is_list:
            calls = repeated(call_rule(lark, tools), '", "', parallel=parallel)
            return f'("[" | " [") {calls} "]"'
        call_id = f"({lark.token(_CALL_ID)} /{_ID}/)? " if self._has_ids else ""
        between = call_id + lark.token(ARGUMENTS)
        call = lark.either(f"{literal(tool.name)} {between} {lark.json(arguments_schema(tool))}" for tool in tools)
        return repeated(call, lark.token(CALLS), parallel=parallel)

    def write(self, calls: Sequence[Call]) -> str:
        if self._is_list:
            return f"{CALLS}[{', '.join(write_call(call, 'arguments') for call in calls)}]"
        return "".join(f"{CALLS}{name}{ARGUMENTS}{json.dumps(values, ensure_ascii=False)}" for name, values in calls)

    def new_call_id(self) -> str:
        return "".join(secrets.choice(_ALPHANUMERICS) for _ in range(_ID_LENGTH))


def short_id(call_id: str) -> str:
    """An id that Mistral's templates accept. It is the same in every turn, so the prefix cache still hits."""
    if re.fullmatch(_ID, call_id):
        return call_id
    digest = hashlib.sha256(call_id.encode(errors="replace")).digest()
    return "".join(_ALPHANUMERICS[byte % len(_ALPHANUMERICS)] for byte in digest[:_ID_LENGTH])


def _read_list(cursor: Cursor, out: Transcript) -> Reading[None]:
    yield from cursor.skip("[")
    while (yield from read_call(cursor, out)):
        yield from cursor.run(_BETWEEN_CALLS)
        if (yield from cursor.skip("]")) or (yield from cursor.peek()) in ("", "["):
            yield from skip_stray_tag(cursor, out)
            return


def _read_named(cursor: Cursor, out: Transcript) -> Reading[None]:
    name = (yield from cursor.run(BARE_NAME)).rstrip(" ")
    if (yield from cursor.skip(_CALL_ID)):
        yield from cursor.run(BARE_NAME)
    yield from cursor.skip(ARGUMENTS)
    yield from cursor.run()
    if name and (yield from cursor.peek()) == "{":
        out.call(name)
        yield from copy_value(cursor, out.arguments)
        yield from skip_stray_tag(cursor, out)
    else:
        out.prose(cursor.since_mark())
