"""Follows the replicas from start-up to their end. It imports Ray, so import it only once Ray's switches are set."""

import contextlib
import itertools
import time
from collections.abc import Collection, Mapping
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from xpuray.cli.serve.loading_display import LoadingDisplay
from xpuray.serve.lifecycle import APP_NAME
from xpuray.serve.replicas.messages import StartUp
from xpuray_worker.protocol.messages import Loading

REPLICA_DEADLINE_S = 300.0
START_POLL_S = 0.2
WATCH_POLL_S = 5.0

_NO_ANSWER = (TimeoutError, RayError, RayServeException)  # what a call to a replica may raise


def follow_start_up(replicas: Mapping[str, Any], display: LoadingDisplay, drain_s: float) -> dict[str, StartUp]:
    """Until all serve, or one has failed. `replicas` are handles by model; the only one, or the front, has no name."""
    states: dict[str, StartUp] = {}
    try:
        while True:
            for name, replica in replicas.items():
                states[name] = state = _ask_start_up(replica)
                if state.error:
                    return states
                if state.summary:
                    display.finish(name)
                else:
                    display.show(state.loading, name)
            if all(state.summary for state in states.values()):
                return states
            time.sleep(START_POLL_S)
    except KeyboardInterrupt:
        if states:  # one of several replicas may be serving already
            _drain([replicas[name] for name in states], drain_s)
        raise


def follow_server(replicas: Collection[Any], drain_s: float) -> str:
    """Runs until it is interrupted, or returns what went wrong. While one model has hope, the server stays."""
    try:
        while _is_deployed():
            time.sleep(WATCH_POLL_S)
            causes = list(itertools.takewhile(bool, map(_why_hopeless, replicas)))
            if len(causes) == len(replicas):
                return f"No replica can serve again. {causes[0]}"
    except KeyboardInterrupt:
        _drain(replicas, drain_s)
        raise
    return "The application was removed from Serve."


def _ask_start_up(replica: Any) -> StartUp:
    try:
        state: StartUp = replica.start_up.remote().result(timeout_s=REPLICA_DEADLINE_S)
    except _NO_ANSWER as error:
        return StartUp(Loading("failed"), error=f"The Serve replica did not start: {error}")
    return state


def _is_deployed() -> bool:
    with contextlib.suppress(*_NO_ANSWER):  # Ray starts a controller that died again
        return APP_NAME in serve.status().applications
    return True


def _why_hopeless(replica: Any) -> str | None:
    """Serve replaces a replica that gave up, so hope ends only when all replacements have failed to start."""
    question = replica.start_up.remote()
    try:
        state: StartUp = question.result(timeout_s=2 * WATCH_POLL_S)
    except _NO_ANSWER:
        question.cancel()
        return None
    return state.error if state.is_hopeless else None


def _drain(replicas: Collection[Any], deadline_s: float) -> None:
    """Serve would wait for open requests too, but would cut the late ones off with no error event."""
    end_s = time.monotonic() + deadline_s + WATCH_POLL_S
    with contextlib.suppress(*_NO_ANSWER):
        for answer in [replica.drain.remote() for replica in replicas]:
            with contextlib.suppress(*_NO_ANSWER):
                answer.result(timeout_s=max(end_s - time.monotonic(), 0))
