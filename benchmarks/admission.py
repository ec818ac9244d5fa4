"""Host time of the scheduler alone where the queue and the prefix cache matter.

    python -m benchmarks.admission

No model runs. A step is the mean of 256, with 248 decodes and free rows. Admitting and releasing are the median of
nine, with the page keys already hashed.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

from xpuray_worker.protocol.messages import CacheGroup, Capacity, Sampling, Submit
from xpuray_worker.scheduling.plan import StepResult
from xpuray_worker.scheduling.scheduler import Scheduler

PAGE, DECODES, STEPS, HIT_PAGES = 64, 248, 256, 3000
HYBRID_PAGES_A_SLAB = 37  # about those of Qwen3.5-27B


def new_scheduler(num_pages: int, per_slab: int = 1) -> Scheduler:
    """With more than one page a slab, the model has states."""
    limits = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "max_model_len": num_pages * PAGE // 2}
    slabs = {"groups": (CacheGroup(None, per_slab),), "num_state_slots": num_pages // per_slab} if per_slab > 1 else {}
    return Scheduler(
        Capacity(block_size=PAGE, num_pages=num_pages, vocab_size=16, **limits, **slabs), prefix_caching=True
    )


def timed_us(call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(*arguments), 1e6 * (time.perf_counter() - start)


def step(scheduler: Scheduler) -> tuple[float, float]:
    plan, plan_us = timed_us(scheduler.plan)
    return plan_us, timed_us(scheduler.retire, StepResult([1] * len(plan.all_sampled)))[1]


def blocked_us(num_waiting: int, length: int) -> dict[str, int]:
    """Half of each of the first eight prompts is cached, and none has room."""
    scheduler = new_scheduler(DECODES * 23 + 900)
    scheduler.submit(Submit(-1, [2] * (length // 2), Sampling(max_tokens=1)))
    for number in range(DECODES):
        scheduler.submit(Submit(number, [number] * (1024 + number % PAGE), Sampling(max_tokens=400)))
    while scheduler.load.num_waiting:
        step(scheduler)
    for number in range(num_waiting):
        prompt = [2] * (length // 2) + [number] * (length // 2) if number < 8 else [number + DECODES] * 1024
        scheduler.submit(Submit(DECODES + number, prompt, Sampling(max_tokens=32, priority=int(number >= 8))))
    for _ in range(4):
        step(scheduler)
    plans, retires = zip(*(step(scheduler) for _ in range(STEPS)), strict=True)
    assert (scheduler.load.num_running, scheduler.load.num_waiting) == (DECODES, num_waiting)
    return {"plan_us": round(statistics.mean(plans)), "retire_us": round(statistics.mean(retires))}


def hit_us(per_slab: int) -> dict[str, int]:
    scheduler, prompt, times = new_scheduler(3 * HIT_PAGES, per_slab), [1] * (HIT_PAGES * PAGE + 16), []
    for number in range(10):
        scheduler.submit(Submit(number, prompt, Sampling(max_tokens=1)))
        next(iter(scheduler._waiting)).page_keys(HIT_PAGES, PAGE)
        while scheduler.busy:
            times.append(step(scheduler))
    assert scheduler.load.num_prefix_hits == 9 * HIT_PAGES * PAGE
    admits, releases = zip(*times[-9:], strict=True)
    return {"admit_us": round(statistics.median(admits)), "release_us": round(statistics.median(releases))}


def main() -> None:
    for num_waiting in (0, 8, 2560):
        print(json.dumps({"waiting_for_memory": num_waiting, **blocked_us(num_waiting, 2 * 65_536)}), flush=True)
    for per_slab in (1, HYBRID_PAGES_A_SLAB):
        print(json.dumps({"hit_pages": HIT_PAGES, "pages_a_slab": per_slab, **hit_us(per_slab)}), flush=True)


if __name__ == "__main__":
    main()
