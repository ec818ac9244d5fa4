"""What the kernel has lately said of Intel cards and of killed ranks, where its log may be read."""

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence

RECENT_S = 120.0
MAX_LINES = 20
MAX_RECORDS = 200_000

_RECORD = re.compile(r"\d+,\d+,(?P<microseconds>\d+),[^;]*;(?P<text>.*)")
_RESET = re.compile(r"\b(xe|i915)\b.*(reset|\bhang\b|wedged|timed ?out)", re.IGNORECASE)


def recent_gpu_trouble(pids: Sequence[int], born_s: float) -> tuple[str, ...]:
    """Nothing from before `born_s`, or the reset that ended one group would be held against a card of the next."""
    return find_trouble(_records(), max(born_s, time.monotonic() - RECENT_S), pids)


def find_trouble(records: Iterable[str], since_s: float, pids: Sequence[int]) -> tuple[str, ...]:
    """`records` are in the format of /dev/kmsg, whose times count from boot."""
    kills = tuple(f"Killed process {pid} " for pid in pids)
    matches = filter(None, map(_RECORD.match, records))
    recent = [match["text"] for match in matches if int(match["microseconds"]) >= since_s * 1e6]
    return tuple([text for text in recent if _RESET.search(text) or any(kill in text for kill in kills)][-MAX_LINES:])


def _records() -> Iterator[str]:
    try:
        log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:  # most systems keep it from ordinary users
        return
    try:
        for _ in range(MAX_RECORDS):
            try:
                record = os.read(log, 8192)
            except BrokenPipeError:  # that record was overwritten meanwhile
                continue
            except OSError:
                return
            if not record:
                return
            yield record.decode(errors="replace")
    finally:
        os.close(log)
