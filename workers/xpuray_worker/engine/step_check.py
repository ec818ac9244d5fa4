"""Proves whole steps, sampling included: with drafts or from graphs, they must give what plain decoding gives.

Masks force the tokens of a made-up text, so no near-tie can part two runs, and any draft can be made to stand or fall.
"""

import random
from collections.abc import Iterable

import numpy as np
import torch
from msgspec.structs import replace

from xpuray_worker.device import Device
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.protocol.messages import Capacity, Sampling
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.cache_size import CHECKED_TOKENS
from xpuray_worker.scheduling.plan import (
    Admission,
    Guess,
    StepMasks,
    StepPlan,
    StepResult,
    decode_plan,
    made_up_pages,
    prefill_plan,
)

# In nats, of the mean over some tokens. Rounding stays well under these, and another text's logprobs differ by over 1.
_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.2, torch.bfloat16: 0.5}
_FP8_TOLERANCE = 0.7
_PROMPT_LEN = 7
_WRONG = 1e9
_GREEDY = Sampling(max_tokens=1, logprobs=0)
_RANDOM = replace(_GREEDY, temperature=1.0)
_NUCLEUS = replace(_RANDOM, top_p=0.9)  # several ranks sample this with a graph of its own


class StepCheck:
    """Every rank makes the same steps and comes to the same verdicts. All rows share the text's pages."""

    def __init__(
        self,
        runner: Runner,
        capacity: Capacity,
        collective: Collective,
        device: Device,
        dtype: torch.dtype,
        *,
        has_fp8_cache: bool,
    ) -> None:
        self._runner = runner
        self._capacity = capacity
        self._collective = collective
        self._device = device
        self._snapshot_slot = capacity.max_num_seqs + 1 if capacity.num_state_slots else 0
        self._tolerance = _FP8_TOLERANCE if has_fp8_cache else _TOLERANCES[dtype]
        self._start = min(_PROMPT_LEN, capacity.max_num_batched_tokens, capacity.max_model_len // 4)
        length = min(capacity.max_model_len, CHECKED_TOKENS)
        self._text = random.Random(1).choices(range(min(capacity.vocab_size, 2000)), k=length)
        self._num_slots = 0  # as in `SelfCheck`
        self._logprobs: dict[int, list[float]] = {}  # of plain decoding, by the number of slots
        self.worst = 0.0

    def problem(self, shapes: Iterable[tuple[int, int]], *, uses_graphs: bool) -> str | None:
        """With steps of these numbers of rows and widths, if there is one."""
        if not (shapes := list(shapes)) or not self._start:
            return None
        widest = max(width for _, width in shapes)
        for num_slots in sorted({0, self._capacity.max_loras if widest > 1 else 0}):
            self._num_slots = num_slots
            expected = self._plain(sum(count for _, count in self._steps(widest, uses_graphs=uses_graphs)))
            # In a plain step adapters change only the model's graph, which `SelfCheck` proves.
            for size, width in (shape for shape in shapes if shape[1] > 1 or not num_slots):
                error = self._error(size, width, expected, uses_graphs=uses_graphs)
                error = float(self._collective.all_gather(self._device.upload([error], np.float32)).max())
                if not error <= self._tolerance:
                    how = "its tokens are wrong" if error >= _WRONG else f"its logprobs are off by {error:.2g}"
                    return f"a step of {size} x {width} tokens failed its check against plain decoding: {how}"
                self.worst = max(self.worst, error)
        return None

    def turn_problem(self, bucket: int) -> str | None:
        """With sampling after a prompt under a graph, which is the same for all buckets."""
        self._num_slots, gaps = 0, []
        samplings = [sampling for sampling, _ in self._steps(1, uses_graphs=True)]
        pairs = zip(samplings, self._plain(len(samplings)), strict=False)
        for length, (sampling, expected) in enumerate(pairs, self._start + 1):
            plan = replace(prefill_plan(0, 0, length), token_bucket=bucket)
            result = self._run(self._admitted(plan, length, sampling))
            gaps.append(
                abs(result.logprobs[0].chosen - expected) if result.token_ids == [self._text[length]] else _WRONG
            )
        error = np.nan_to_num(np.mean(gaps), nan=_WRONG)
        if float(self._collective.all_gather(self._device.upload([error], np.float32)).max()) > self._tolerance:
            return "sampling after a prompt failed its check against plain decoding"
        return None

    def _plain(self, count: int) -> list[float]:
        """The logprobs of the tokens after the prompt. The state at its end stays in the last slot."""
        last = self._snapshot_slot
        prompt = replace(prefill_plan(0, 0, self._start), state_saves=[(1, last)] if last else [])
        self._run(self._admitted(prompt, self._start, _GREEDY))
        if len(self._logprobs.get(self._num_slots, ())) < count:
            steps = (self._run(decode_plan([0], [self._start + offset], ())) for offset in range(count))
            self._logprobs[self._num_slots] = [result.logprobs[0].chosen for result in steps]
        return self._logprobs[self._num_slots]

    def _steps(self, width: int, *, uses_graphs: bool) -> list[tuple[Sampling, int]]:
        """Each with the tokens that must stand: all but the last draft, then the first draft alone, and then none."""
        has_floors = (
            uses_graphs
            and self._collective.world_size > self._capacity.num_stages
            and len(self._text) > self._start + 3
        )
        return [(_GREEDY, max(1, width - 1)), (_RANDOM, min(2, width)), *[(_NUCLEUS, 1)] * has_floors]

    def _error(self, size: int, width: int, expected: list[float], *, uses_graphs: bool) -> float:
        """A rank with wrong tokens still makes every step, as the others may have the right ones and go on."""
        rows = list(range(max(1, size - 1) if uses_graphs else size))  # under a graph the last is padding
        speculation, last, start = self._capacity.speculation, self._snapshot_slot, self._start
        passes = speculation.passes_for(width) if speculation else 0
        gaps: list[float] = []
        is_wrong = False
        for sampling, count in self._steps(width, uses_graphs=uses_graphs):
            drafts = self._text[start + 1 : start + width]
            drafts[count - 1 :] = [(token + 1) % self._capacity.vocab_size for token in drafts[count - 1 :]]
            plan = replace(
                decode_plan(rows, [start] * len(rows), [size] if uses_graphs else [], width),
                draft_passes=passes,
                guesses=[Guess(row, start + 1, drafts, 1) for row in rows if drafts],
                state_restores=[(last, 1 + row) for row in rows if last and not gaps],
                slacks=[1] * len(rows) if uses_graphs and speculation and gaps else [],
            )
            result = self._run(self._admitted(plan, start + 1, sampling))
            places = [(row * width + offset, start + offset) for row in rows for offset in range(count)]
            if set(result.counts) - {count} or any(result.token_ids[at] != self._text[1 + own] for at, own in places):
                is_wrong = True
            gaps += [abs(result.logprobs[at].chosen - expected[own - self._start]) for at, own in places]
            start += count
        return _WRONG if is_wrong else float(np.nan_to_num(np.mean(gaps), nan=_WRONG))

    def _admitted(self, plan: StepPlan, length: int, sampling: Sampling) -> StepPlan:
        return replace(
            plan,
            admissions=[Admission(row, self._text[:length], [], sampling, 1 + row) for row in plan.rows],
            new_pages=made_up_pages(self._capacity, plan.rows, len(self._text)),
        )

    def _run(self, plan: StepPlan) -> StepResult:
        slots = sorted(1 + row % self._num_slots for row in plan.rows) if self._num_slots else []
        plan = replace(plan, adapter_slots=slots, masked=plan.all_sampled)
        first = plan.starts[0] + plan.counts[0] - plan.width + 1
        forced = np.array(self._text[first : first + plan.width])
        masks = np.zeros((plan.width, -(-self._capacity.vocab_size // 8)), np.uint8)
        masks[np.arange(plan.width), forced >> 3] = 1 << (forced & 7)
        places = list(range(len(plan.rows) * plan.width))
        return self._runner.run(plan, StepMasks(places, masks.tobytes() * len(plan.rows)))
