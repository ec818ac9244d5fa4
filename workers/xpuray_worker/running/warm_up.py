"""Made-up steps that take every path once, so that no user's request waits for a compiler or finds memory short."""

from collections.abc import Iterator

from msgspec.structs import replace

from xpuray_worker.protocol.messages import Capacity, Sampling, Submit
from xpuray_worker.scheduling.plan import Admission, PrefixSave, StepPlan, StepResult, made_up_pages, prefill_plan
from xpuray_worker.scheduling.scheduler import Scheduler

_GREEDY = Sampling(max_tokens=2)
_FILTERED = replace(_GREEDY, temperature=0.8, top_p=0.9, top_k=20, min_p=0.01)
_PENALISED = replace(_GREEDY, repetition_penalty=1.1, logit_bias=((0, 1.0),), logprobs=2, prompt_logprobs=2)
_EVERYTHING = replace(_PENALISED, temperature=0.8, top_p=0.9)
_TILE_LENGTHS = 6, 12, 24, 48, 96, 144, 208, 384, 768  # the kernels' tiles vary with a step's tokens
_LONG_CONTEXT = 2048  # over which attention splits a short chunk


def warm_up_plans(capacity: Capacity) -> Iterator[StepPlan]:
    """They follow from the capacity alone, so every rank makes the same ones."""
    longest = max(1, capacity.max_model_len - _GREEDY.max_tokens)
    short = min(3, longest)
    rounds = [[(short, sampling)] for sampling in (_GREEDY, _FILTERED, _PENALISED, _EVERYTHING)]
    rounds += [[(min(length, longest), _GREEDY)] for length in _TILE_LENGTHS]
    rounds.append([(short, _GREEDY), (min(capacity.max_num_batched_tokens + 17, longest), _GREEDY)])
    rounds.append([(min(256, longest), _GREEDY)] * min(32, capacity.max_num_seqs))  # a large step of short prompts
    rounds += [[(1, _GREEDY)] * min(count, capacity.max_num_seqs) for count in (2, 9, 33)]
    rounds.append([(1, _EVERYTHING)] * capacity.max_num_seqs)

    # A pipeline's scheduler would cut these requests into small steps, and only far longer prompts into full ones.
    plain = replace(capacity, speculation=None, token_buckets=(), num_stages=1, pooled_size=0)
    for requests in rounds:
        scheduler = Scheduler(plain, prefix_caching=False)
        for number, (length, sampling) in enumerate(requests):
            scheduler.submit(Submit(number, [token % capacity.vocab_size for token in range(length)], sampling))
        while (plan := scheduler.plan()) is not None:
            yield plan
            if capacity.max_loras:
                yield replace(plan, adapter_slots=[capacity.max_loras] * len(plan.rows))
            scheduler.retire(StepResult([0] * len(plan.all_sampled)))

    length = min(longest, _LONG_CONTEXT)
    if (count := min(short, length - 1, capacity.max_num_batched_tokens)) > 1:
        yield replace(
            prefill_plan(0, length - count, count),
            admissions=[Admission(0, [0] * length, [], _GREEDY, 1)],
            new_pages=made_up_pages(capacity, [0], length),
            prefix_saves=[PrefixSave(0, 1, 2)] if capacity.num_state_slots else [],
        )
