"""The line that a busy replica logs every ten seconds."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from xpuray.metrics.request_log import RequestLog
from xpuray.metrics.snapshot import Snapshot

PERIOD_S = 10.0

logger = logging.getLogger(__name__)


async def log_periodically(read: Callable[[], Sequence[Snapshot]], requests: RequestLog, *, logs_stats: bool) -> None:
    """Runs until it is cancelled."""
    clock = asyncio.get_running_loop().time
    [before], before_s = read(), clock()
    try:
        while True:
            await asyncio.sleep(PERIOD_S)
            requests.end_period()
            [now], now_s = read(), clock()
            if logs_stats and (line := throughput_line(before, now, now_s - before_s)):
                logger.info("%s", line)
            before, before_s = now, now_s
    finally:
        requests.end_period()


def throughput_line(before: Snapshot, now: Snapshot, span_s: float) -> str | None:
    """None if the replica was idle throughout."""
    computed = now.traffic.computed_prompt_tokens - before.traffic.computed_prompt_tokens
    generated = now.traffic.generation_tokens - before.traffic.generation_tokens
    if not (computed or generated or now.num_running or now.num_waiting):
        return None
    parts = [
        f"prompt {computed / span_s:,.1f} tokens/s",
        f"output {generated / span_s:,.1f} tokens/s",
        f"{now.num_running} running",
        f"{now.num_waiting} waiting",
        f"cache {now.cache_usage:.0%} used",
    ]
    if now.prefix_hit_rate is not None:
        parts.append(f"prefix hit rate {now.prefix_hit_rate:.0%}")
    if num_drafts := now.traffic.num_drafts - before.traffic.num_drafts:
        parts.append(f"acceptance length {1 + (now.num_accepted_tokens - before.num_accepted_tokens) / num_drafts:.2f}")
    if now.prefills:
        done, total = sum(each.done for each in now.prefills), sum(each.total for each in now.prefills)
        parts.append(f"prefill at {done:,} of {total:,} tokens")
    return f"Throughput: {', '.join(parts)}."
