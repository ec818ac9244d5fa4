"""The form of the server's log: every line begins with its level and time, and holds no control character."""

import contextlib
import logging
import re
from collections.abc import Iterator
from contextvars import ContextVar

from xpuray.escaping import harmless

_STAMP = re.compile(r"[A-Z]+ \d{4}-\d\d-\d\d \d\d:\d\d:\d\d")  # ours, and also Serve's
_STYLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_MODEL = ContextVar("model", default="")


class LineFormatter(logging.Formatter):
    def __init__(self, prefix: str = "") -> None:
        super().__init__()
        self._prefix = prefix

    def format(self, record: logging.LogRecord) -> str:
        start = f"{record.levelname} {self.formatTime(record)} {_plain(_MODEL.get() + self._prefix)}"
        return "\n".join(start + _plain(line) for line in super().format(record).split("\n"))


@contextlib.contextmanager
def about_model(name: str) -> Iterator[None]:
    """Lines that are logged within the block begin with this name."""
    token = _MODEL.set(f"{name}: ")
    try:
        yield
    finally:
        _MODEL.reset(token)


def stamped(text: str, source: str = "", level: str = "INFO") -> str:
    """A line that did not come through `logging`. One that has its time already keeps it."""
    if _STAMP.match(plain := _plain(text)):
        return plain
    return LineFormatter(source).format(logging.makeLogRecord({"levelname": level, "msg": text}))


def log_to_stderr(prefix: str = "") -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(prefix))
    logger = logging.getLogger("xpuray")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    return handler


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("xpuray")
    level, handler = logger.level, log_to_stderr()
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _plain(line: str) -> str:
    return harmless(_STYLE.sub("", line).expandtabs())
