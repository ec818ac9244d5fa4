"""Finds a request that takes the group down, without punishing those that were merely there.

Only what was in the failing steps is looked at. A sequence that meets fault after fault without headway is a suspect,
and runs alone until it has made some. The same error twice alone convicts it. Other faults convict nobody, but the
fourth alone ends the request, so that the others can go on.
"""

import hashlib
from collections import deque
from typing import Literal, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from xpuray.supervision.journal import Entry, Journal

HEADWAY_TOKENS = 4  # more than a fault can swallow from the decodes in flight
FAULTS_TO_SUSPECT, ERRORS_TO_SUSPECT = 3, 2
MAX_FAULTS_ALONE = 4
BAN_S = 600.0  # clients retry on an error, and each retry would cost more restarts
MAX_BANS = 256


class Ruling(NamedTuple):
    entry: Entry
    kind: Literal["convicted", "given_up"]


class Quarantine:
    def __init__(self) -> None:
        self._suspects: deque[Entry] = deque()
        self._banned_until_s: dict[bytes, float] = {}

    def judge(
        self, involved: list[Entry], error: str | None, now_s: float, *, had_company: bool = False
    ) -> Ruling | None:
        """Takes the sequences of the failing steps, oldest first, and the error if a rank raised one."""
        is_alone = len(involved) == 1 and not had_company
        for entry in involved:
            if _made_headway(entry):
                entry.num_faults = entry.num_faults_alone = 0
                entry.error_alone = None
            entry.num_faults += 1
            entry.num_faults_alone = entry.num_faults_alone + 1 if is_alone else 0
            entry.position_at_fault = entry.position
        if is_alone:
            [alone] = involved
            if error and error == alone.error_alone:
                self._suspects.clear()
                self._ban(alone, now_s)
                return Ruling(alone, "convicted")
            if alone.num_faults_alone >= MAX_FAULTS_ALONE:
                self._suspects.clear()
                return Ruling(alone, "given_up")
            alone.error_alone = error or alone.error_alone
        least = ERRORS_TO_SUSPECT if error else FAULTS_TO_SUSPECT
        self._suspects += [
            entry
            for entry in involved
            if (entry.num_faults >= least or entry.error_alone) and entry not in self._suspects
        ]
        return None

    def isolated(self, journal: Journal) -> Entry | None:
        """The only sequence that may run now, or None if all may."""
        suspects = self._suspects
        while suspects and (suspects[0] not in journal or _made_headway(suspects[0])):
            suspects.popleft()
        return suspects[0] if suspects else None

    def is_banned(self, entry: Entry, now_s: float) -> bool:
        return bool(self._banned_until_s) and self._banned_until_s.get(_digest(entry), now_s) > now_s

    def _ban(self, entry: Entry, now_s: float) -> None:
        current = [ban for ban in self._banned_until_s.items() if ban[1] > now_s]
        self._banned_until_s = dict(current[1 - MAX_BANS :]) | {_digest(entry): now_s + BAN_S}


def _made_headway(entry: Entry) -> bool:
    return entry.position >= entry.position_at_fault + HEADWAY_TOKENS


def _digest(entry: Entry) -> bytes:
    """The fault may be an adapter's, a grammar's or any option's, and the same prompt without it is not to blame.

    The cache salt counts too, so that one API key neither suffers nor learns of another's ban.
    """
    pooling = entry.sampling.pooling and replace(entry.sampling.pooling, request=0)
    sampling = replace(entry.sampling, seed=0, max_tokens=0, priority=0, pooling=pooling)
    request = msgpack.encode((entry.prompt, sampling))
    return hashlib.blake2b(request, digest_size=16).digest()
