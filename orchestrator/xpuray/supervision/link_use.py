"""Estimates the share of a group's steps that goes to collectives. Pure.

No timer on the host sees into a graph. So each step is charged its calls and bytes, at the link's measured rates.
"""

from typing import Any

import msgspec

from xpuray_worker.protocol.messages import Ready, Timing, Work

_SAMPLER_CALLS = 1
_DRAFT_PASS_CALLS = 4  # of a drafter with one layer: its embedding, its two blocks and its pick
_MEMORY_S = 60.0  # of steps of one kind, after which an earlier step counts half


class _Share:
    def __init__(self) -> None:
        self._link_s = self._took_s = 0.0

    def add(self, link_s: float, took_s: float) -> None:
        fading = 0.5 ** (took_s / _MEMORY_S)
        self._link_s = fading * self._link_s + min(link_s, took_s)
        self._took_s = fading * self._took_s + took_s

    def read(self) -> float | None:
        return round(self._link_s / self._took_s, 3) if self._took_s else None


class LinkUse:
    def __init__(self) -> None:
        self._shares = {"decode": _Share(), "prefill": _Share()}

    def note(self, ready: Ready, timing: Timing) -> None:
        if ready.link is None:
            return
        work = Work(*timing.work)
        calls = ready.sums.count + _SAMPLER_CALLS + _DRAFT_PASS_CALLS * work.draft_passes
        num_bytes = ready.sums.count * ready.sums.token_bytes * (work.decodes + work.drafts + work.prefill_tokens)
        at_once = min(ready.capacity.num_stages, timing.num_in_flight)  # stages that are busy sum side by side
        share = self._shares["prefill" if work.prefill_tokens else "decode"]
        share.add(ready.link.time_s(calls, num_bytes) / at_once, timing.took_s)

    def describe(self, ready: Ready | None) -> dict[str, Any]:
        """For `/status`. A share is None until there has been such a step."""
        link = handoff = None
        if ready and ready.link:
            link = msgspec.to_builtins(ready.link) | {
                "estimated_share": {kind: share.read() for kind, share in self._shares.items()},
                "overlap": msgspec.to_builtins(ready.overlap),
            }
        if ready and ready.handoff:
            handoff = msgspec.to_builtins(ready.handoff)
        return {"link": link, "handoff": handoff}
