"""What the layers that answer a request note of it on the way, for the request log."""

import time
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from starlette.types import Scope

KEY = "xpuray.trace"


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass(slots=True)
class Trace:
    started_s: float = field(default_factory=time.monotonic)
    first_token_s: float | None = None  # from the start
    usage: Usage | None = None
    fields: Container[str] = ()  # that the route's body declares; any other name is the caller's text
    failure: tuple[int, str] | None = None  # a status, and a cause in the server's own words
    is_passed_on: bool = False  # by the front of several models, to a replica that records it


def trace_of(scope: Scope) -> Trace:
    trace: Trace = scope.setdefault(KEY, Trace())
    return trace
