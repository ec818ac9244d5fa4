"""Checks each new grammar in a child process.

llguidance recurses in native code, so a long chain of rules or `$ref`s overflows its stack. In the server that would
end every stream. Nor can a compilation that takes minutes be interrupted, except by ending its process.
"""

import hashlib
import json
import re
import subprocess
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from xpuray.errors import RequestError

CPU_S = 5
MEMORY_BYTES = 2 << 30
DEADLINE_S = 60.0
AT_ONCE = 2
MAX_WAITING = 256
WAIT_FOR_A_TURN_S = 60.0
REMEMBERED = 1024

_PROGRAM = str(Path(__file__).with_name("grammar_compiler.py"))
_deferred: ContextVar[list[Future[str]] | None] = ContextVar("deferred", default=None)
_caller: ContextVar[bytes] = ContextVar("caller", default=b"")


@contextmanager
def checks_for(caller: bytes) -> Iterator[None]:
    """Results are remembered for each `caller` apart, or a quick answer would tell of another's schema."""
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


@contextmanager
def deferred_checks() -> Iterator[list[Future[str]]]:
    """Within it a new grammar passes for now. The caller must wait for the listed checks before it uses any."""
    checks: list[Future[str]] = []
    token = _deferred.set(checks)
    try:
        yield checks
    finally:
        _deferred.reset(token)


class GrammarChecker:
    """Safe to use from several threads. A child's start costs more than most checks, so it lasts while any wait."""

    def __init__(self, num_tokens: int, added_tokens: Mapping[str, int]) -> None:
        self._vocabulary = num_tokens, dict(added_tokens)
        self._lock = threading.Lock()
        self._faults: OrderedDict[bytes, str] = OrderedDict()
        self._unfinished: dict[bytes, Future[str]] = {}
        self._waiting: deque[tuple[bytes, str, float]] = deque()  # each with the time of its arrival
        self._num_threads = 0

    def fault_of(self, grammar: str, *, may_defer: bool = False) -> str:
        """Empty if it has none."""
        digest = hashlib.blake2b(grammar.encode(), key=_caller.get(), digest_size=16).digest()
        with self._lock:
            if digest in self._faults:
                self._faults.move_to_end(digest)
                return self._faults[digest]
            check = self._unfinished.get(digest) or self._enqueue(digest, grammar)
        if not may_defer or (deferred := _deferred.get()) is None:
            return check.result()
        deferred.append(check)
        return ""

    def _enqueue(self, digest: bytes, grammar: str) -> Future[str]:
        if len(self._waiting) >= MAX_WAITING:
            raise _too_many()
        if self._num_threads < AT_ONCE:
            threading.Thread(target=self._work, name="xpuray-grammars", daemon=True).start()
            self._num_threads += 1
        self._waiting.append((digest, grammar, time.monotonic()))
        return self._unfinished.setdefault(digest, Future())

    def _work(self) -> None:
        child = _Child(*self._vocabulary)
        while job := self._next():
            digest, grammar, since_s = job
            try:
                if time.monotonic() - since_s > WAIT_FOR_A_TURN_S:
                    raise _too_many()
                fault = child.fault_of(grammar)
            except Exception as error:
                with self._lock:
                    self._unfinished.pop(digest).set_exception(error)
            else:
                with self._lock:
                    self._faults[digest] = fault
                    if len(self._faults) > REMEMBERED:
                        self._faults.popitem(last=False)
                    self._unfinished.pop(digest).set_result(fault)
        child.close()

    def _next(self) -> tuple[bytes, str, float] | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._num_threads -= 1
            return None


class _Child:
    """The process that compiles. One that a grammar has ended is replaced for the next."""

    def __init__(self, num_tokens: int, added_tokens: dict[str, int]) -> None:
        self._opening = json.dumps([CPU_S, MEMORY_BYTES, num_tokens, added_tokens])
        self._process: subprocess.Popen[str] | None = None

    def fault_of(self, grammar: str) -> str:
        lines = [json.dumps(grammar)] if self._process else [self._opening, json.dumps(grammar)]
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        began_s, timer = time.monotonic(), threading.Timer(DEADLINE_S, process.kill)
        timer.start()
        try:
            with suppress(BrokenPipeError):
                print(*lines, sep="\n", file=process.stdin, flush=True)
            if (answer := process.stdout.readline()).endswith("\n"):
                return _summary(json.loads(answer))
            self._process = None
            _, complaint = process.communicate()
        finally:
            timer.cancel()
        if time.monotonic() - began_s >= DEADLINE_S:
            raise _too_busy()
        if process.returncode < 0:
            return f"it is too deep, or takes more than {CPU_S} s or {MEMORY_BYTES >> 30} GiB to compile. Simplify it"
        raise RuntimeError(f"The check of a grammar failed: {complaint[-500:]}")

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _start() -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    try:  # -P keeps this folder's modules from shadowing others
        command = [sys.executable, "-P", _PROGRAM]
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace")
    except OSError:
        raise _too_busy() from None


def _too_many() -> RequestError:
    return RequestError("Too many new grammars are being compiled. Try again later.", status=429)


def _too_busy() -> RequestError:
    return RequestError("The server is too busy to compile a grammar. Try again later.", status=503)


def _summary(error: str) -> str:
    """Without the lines that quote the grammar, or point into it."""
    lines = [line for line in error.splitlines() if not re.match(r"\s*\d+ \||\s", line)]
    summary = " ".join(line[:300] for line in lines[:3]).rstrip(".")
    summary = re.sub(r"^at \S+ failed to compile JSON schema: ", "", summary)
    return re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf", summary)  # a caller cannot set that option
