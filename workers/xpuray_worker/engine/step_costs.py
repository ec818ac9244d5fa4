"""Finds what each kind of `Work` costs on a group, by timing made-up steps before it serves. Pure."""

from collections.abc import Callable
from functools import cache
from itertools import cycle, islice

from msgspec.structs import replace

from xpuray_worker.protocol.messages import Capacity, Ready, Sampling, Speculation, Work
from xpuray_worker.scheduling.budget import DecodeCosts
from xpuray_worker.scheduling.plan import Admission, StepPlan, decode_plan, made_up_pages, prefill_plan

_GROWTH = 4
_CLEARLY_SLOWER = 1.5
_LEAST_SHARE = 0.1  # of a step's time: a smaller difference may be noise, so it counts as this much
MARGIN = 2.0  # the predictor soon lowers a cost that is too high, and is slow to raise one
_FIRST_CHUNK, _FIRST_CONTEXT = 16, 512
_LONG_INPUT = 256


def measure_costs_s(
    capacity: Capacity, time_s: Callable[[StepPlan], float], images_s: tuple[float, float] | None = None
) -> tuple[float, ...]:
    """Seconds for one unit of each kind. The steps grow only until their size shows, so a slow device runs small ones.

    Ranks whose `time_s` agree make the same steps. `images_s` are the vision tower's, which is timed by itself.
    """

    @cache
    def prompt_s(count: int, start: int) -> float:
        return time_s(timed_plan(capacity, [start], count))

    @cache
    def decodes_s(num_rows: int, start: int) -> float:
        return time_s(timed_plan(capacity, [start] * num_rows, 1))

    longest = capacity.max_model_len - 1
    most = min(longest, capacity.max_num_batched_tokens)
    first = min(_FIRST_CHUNK, most)
    decode_s, _ = _slope(lambda rows: decodes_s(rows, 0), 1, _GROWTH, capacity.max_num_seqs)
    token_s, chunk = _slope(lambda count: prompt_s(count, 0), first, _GROWTH * first, most)
    position_s, _ = _slope(lambda start: prompt_s(chunk, start), 0, _FIRST_CONTEXT, longest - chunk)
    context_s, _ = _slope(lambda start: decodes_s(1, start), 0, _GROWTH * _FIRST_CONTEXT, longest - 1)
    step_s = max(decodes_s(1, 0), prompt_s(first, 0) - first * token_s)
    scored_s = decode_s + token_s  # each is a row of logits, as a decode is
    drafts_s = _draft_costs_s(capacity, capacity.speculation, time_s) if capacity.speculation else (decode_s, step_s)
    prompts_s = token_s, position_s / chunk
    costs_s = step_s, decode_s, *prompts_s, context_s, scored_s, *drafts_s, *(images_s or prompts_s)
    return tuple(MARGIN * cost for cost in costs_s)


def measure_encoder_costs_s(capacity: Capacity, time_s: Callable[[tuple[int, ...]], float]) -> tuple[float, ...]:
    """Likewise for an encoder. `time_s` takes the lengths of a step's inputs."""
    time_s = cache(time_s)
    short, long = min(_FIRST_CHUNK, capacity.max_model_len), min(_LONG_INPUT, capacity.max_model_len)
    most = min(capacity.max_num_seqs, capacity.max_num_batched_tokens // short)
    input_s, _ = _slope(lambda count: time_s((short,) * count), 1, _GROWTH, most)
    attention_s = max(time_s((long,)) - time_s((short,) * (long // short)), _LEAST_SHARE * time_s((long,)))
    costs_s = {"steps": time_s((short,)), "prefill_tokens": input_s / short, "attention_pairs": attention_s / long**2}
    return tuple(MARGIN * costs_s.get(kind, 0.0) for kind in Work._fields)


def decode_costs(ready: Ready) -> DecodeCosts | None:
    """Of a pipeline that has been timed."""
    if not (whole_s := sum(stage.decode_s for stage in ready.stages)):
        return None
    costs_s = dict(zip(Work._fields, (cost / MARGIN for cost in ready.costs_s), strict=True))
    shares = tuple(stage.decode_s / whole_s for stage in ready.stages)
    return DecodeCosts(costs_s["steps"], costs_s["decodes"], costs_s["context_tokens"], costs_s["draft_passes"], shares)


def _draft_costs_s(
    capacity: Capacity, speculation: Speculation, time_s: Callable[[StepPlan], float]
) -> tuple[float, float]:
    """Of verifying one more token, and of one pass of the drafter. Both are at their highest in the narrowest step."""
    width, passes = speculation.widths[0], min(speculation.draft_lengths, default=0)
    pages = timed_plan(capacity, [1], max(width, speculation.drafter_reach))
    plain, wide = (decode_plan([0], [1], capacity.graph_buckets, each) for each in (1, width))
    plain, wide = (replace(each, admissions=pages.admissions, new_pages=pages.new_pages) for each in (plain, wide))
    plain_s, wide_s = time_s(plain), time_s(wide)
    drafted_s = time_s(replace(wide, draft_passes=passes)) if passes else wide_s
    least_s = _LEAST_SHARE * plain_s
    return max(wide_s - plain_s, least_s) / (width - 1), max(drafted_s - wide_s, least_s) / max(1, passes)


def _slope(time_s: Callable[[int], float], base: int, size: int, largest: int) -> tuple[float, int]:
    """Seconds for each unit beyond `base`, and the size before the one that showed it."""
    before, size = base, max(base, min(size, largest))
    while size < largest and time_s(size) < _CLEARLY_SLOWER * time_s(base):
        before, size = size, min(_GROWTH * size, largest)
    return max(time_s(size) - time_s(base), _LEAST_SHARE * time_s(size)) / max(1, size - base), before


def timed_plan(capacity: Capacity, starts: list[int], count: int) -> StepPlan:
    """Attention reads whatever the pages hold, which costs the same."""
    rows, length = list(range(len(starts))), starts[0] + count
    sampling = Sampling(max_tokens=1)
    admissions = [
        Admission(row, [*islice(cycle(range(capacity.vocab_size)), row, row + length)], [], sampling, 1 + row)
        for row in rows
    ]
    new_pages = made_up_pages(capacity, rows, length, are_shared=False)
    plan = decode_plan(rows, starts, capacity.graph_buckets) if count == 1 else prefill_plan(0, starts[0], count)
    return replace(plan, admissions=admissions, new_pages=new_pages)
