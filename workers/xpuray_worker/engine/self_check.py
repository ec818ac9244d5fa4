"""Before a group serves, it computes one text in every way that it will use, and the results must agree."""

import random
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from xpuray_worker.distributed.interface import Collective
from xpuray_worker.layers.model import Model
from xpuray_worker.protocol.messages import Capacity, Sampling
from xpuray_worker.running.runner import Runner
from xpuray_worker.scheduling.plan import (
    MAX_TURN_SEQS,
    Admission,
    PrefixSave,
    StepPlan,
    decode_plan,
    made_up_pages,
    prefill_plan,
)

# Of a token's final hidden state, relative to its length. Rounding stays well under these, and gibberish is near 1.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.3}
# In an FP8 cache a rounding can become a whole step, and a single token may be far off. There the median counts,
# both of all tokens and of the decodes at the end.
_FP8_TOLERANCE, _FP8_DECODES = 0.4, 7
_ADVICE = "Run `xpuray selftest`, and try --kernels reference"


class SelfCheckError(RuntimeError):
    """The group's answers cannot be trusted."""


class SelfCheck:
    """Every rank makes the same steps and comes to the same verdicts. Making one computes the text whole."""

    def __init__(
        self,
        runner: Runner,
        capacity: Capacity,
        collective: Collective,
        dtype: torch.dtype,
        *,
        has_fp8_cache: bool = False,
        group: Collective | None = None,
    ) -> None:
        """In a pipeline each stage compares what it hands on, and the `group` of all ranks gives the verdicts."""
        self._runner = runner
        self._capacity = capacity
        self._collective = collective
        self._group = group or collective
        self._snapshot_slot = capacity.max_num_seqs + 1 if capacity.num_state_slots else 0
        self._has_fp8_cache = has_fp8_cache
        self._tolerance = _FP8_TOLERANCE if has_fp8_cache else TOLERANCES[dtype]
        self._num_decodes = _FP8_DECODES if has_fp8_cache else 2
        self._length = min(capacity.block_size + 9, capacity.max_model_len, capacity.max_num_batched_tokens)
        self._slot_counts = sorted({0, capacity.max_loras})  # graphs are checked without adapters, and with
        self._num_slots = 0  # adapter slots that the rows are spread over; all hold the same made-up adapter
        rng, common = random.Random(0), range(min(capacity.vocab_size, 2000))
        self._text, self._other_text = (rng.choices(common, k=self._length) for _ in range(2))
        self._admit(self._text, 1)
        self._whole = self._prefill(0, self._length)
        self.proofs: list[str] = []

    def check_eager(self) -> None:
        """Raises a `SelfCheckError`, as there is nothing to fall back to."""
        if self._worst(self._whole, self._whole) > 0:
            raise SelfCheckError(
                "The model's activations are not finite. In float16, try --dtype bfloat16 or float32. "
                "Otherwise the checkpoint may be damaged, or see `xpuray selftest`."
            )
        if self._collective.world_size > 1:
            leader = self._collective.all_gather(self._whole)[0]
            self._require("The ranks agree", self._whole, leader, "Run `xpuray selftest`, and try --collective gloo")
        self._require(
            "Chunked prefill and decoding agree with whole prefill", self._in_pieces(None), self._whole, _ADVICE
        )
        if self._capacity.max_loras:
            self._num_slots = self._capacity.max_loras
            whole = self._prefill(0, self._length)
            self._require("The two also agree under an adapter", self._in_pieces(None), whole, _ADVICE)
            self._num_slots = 0

    def check_again(self, subject: str) -> None:
        """What failed may have damaged the device's memory, or the state of a library."""
        num_proofs = len(self.proofs)
        self.check_eager()
        self.proofs[num_proofs:] = [f"Eager decoding passed its checks again after {subject} rejected."]

    def overlap_problem(self, model: Model) -> str | None:
        """What is wrong with prefill in halves, if anything. It leaves that switched off."""
        errors = []
        for num_slots in self._slot_counts:
            self._num_slots, results = num_slots, []
            for min_tokens in (2, None):
                model.overlap_from = min_tokens
                self._admit(self._text, 1)
                results.append(self._prefill(0, self._length))
            errors.append(self._worst(*results))
        self._num_slots = 0
        if (error := max(errors)) > self._tolerance:
            return f"prefill in halves failed its check: its results are off by {error:.2g}"
        self.proofs.append(f"Prefill in halves agrees with whole prefill, within {error:.1e}.")
        return None

    def graph_problem(self, buckets: Sequence[int]) -> str | None:
        """What is wrong with the graphs, if anything."""
        errors = {buckets[0]: self._worst(self._in_pieces(buckets[0]), self._whole)}
        for num_slots in self._slot_counts:
            self._num_slots = num_slots
            self._admit(self._text, buckets[-1])
            saves = [(1, self._snapshot_slot)] if self._snapshot_slot else []
            self._compute(replace(prefill_plan(0, 0, self._length), state_saves=saves))
            for bucket in buckets:
                # All rows share the text's pages, each at a place of its own, and the last is padding.
                positions = [(bucket + 7 * row) % self._length for row in range(max(1, bucket - 1))]
                eager, replayed = (self._decode(positions, each, from_snapshot=True) for each in (None, bucket))
                errors[bucket] = max(errors.get(bucket, 0.0), self._worst(replayed, eager))
        self._num_slots = 0
        bucket = max(errors, key=errors.__getitem__)
        if errors[bucket] > self._tolerance:
            return f"the graph for {bucket} sequences failed its check: its results are off by {errors[bucket]:.2g}"
        count = len(buckets) * len(self._slot_counts)
        self.proofs.append(f"All {count} graphs of plain decoding agree with eager steps, within {errors[bucket]:.1e}.")
        return None

    def turn_problem(self, buckets: Sequence[int]) -> str | None:
        """Likewise, of the graphs of steps with prompt tokens."""
        errors = dict.fromkeys(buckets, 0.0)
        for num_slots in self._slot_counts:
            self._num_slots = num_slots
            self._admit(self._text, 1)
            whole = self._prefill(0, self._length)
            self._admit(self._other_text, 1)
            self._prefill(0, self._length)
            self._admit(self._text, min(self._capacity.max_num_seqs, MAX_TURN_SEQS))
            for start, bucket in enumerate(reversed(buckets)):
                plan = self._turn(start, bucket)
                expected = [whole[first : first + count] for first, count in zip(plan.starts, plan.counts, strict=True)]
                errors[bucket] = max(errors[bucket], self._worst(self._compute(plan), torch.cat(expected)))
        self._num_slots = 0
        bucket = max(errors, key=errors.__getitem__)
        if errors[bucket] > self._tolerance:
            return f"the graph for {bucket} tokens failed its check: its results are off by {errors[bucket]:.2g}"
        count = len(buckets) * len(self._slot_counts)
        self.proofs.append(
            f"All {count} graphs of short prompts agree with whole prefill, within {errors[bucket]:.1e}."
        )
        return None

    def _turn(self, start: int, bucket: int) -> StepPlan:
        """A decode and chunks from `start`, in the text's pages. The last chunk saves the state for the next start."""
        counts = [min(self._length - start, bucket - 2)]
        for row in range(1, min(self._capacity.max_num_seqs, MAX_TURN_SEQS)):
            count = 1 if row == 1 else max(1, counts[-1] - row)
            if sum(counts) + count < bucket:  # the rest is padding
                counts.insert(0, count)
        rows, last = list(range(len(counts))), self._snapshot_slot
        return StepPlan(
            rows=rows,
            starts=[start] * len(rows),
            counts=counts,
            num_decodes=0,
            token_bucket=bucket,
            state_restores=[(last, 1 + row) for row in rows if last and start],
            prefix_saves=[PrefixSave(rows[-1], 1, last)] if last else [],
        )

    def _require(self, claim: str, actual: Tensor, expected: Tensor, advice: str) -> None:
        error = self._worst(actual, expected)
        if error > self._tolerance:
            raise SelfCheckError(f"This did not hold: {claim.lower()}. They differ by {error:.2g}. {advice}.")
        self.proofs.append(f"{claim}, within {error:.1e}.")

    def _worst(self, actual: Tensor, expected: Tensor) -> float:
        """The largest relative distance on any rank. It is huge where a value is not finite."""
        gaps = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
        # Unlike nanmedian, median passes a NaN on.
        worst = gaps.median().maximum(gaps[-self._num_decodes :].median()) if self._has_fp8_cache else gaps.max()
        return float(self._group.all_gather(worst.nan_to_num(1e9, 1e9).view(1)).max())

    def _in_pieces(self, bucket: int | None) -> Tensor:
        """The text as two chunks and a few decodes, in pages that held another, so that a lost write shows."""
        self._admit(self._other_text, 1)
        self._prefill(0, self._length)
        self._admit(self._text, 1)
        prompt = max(0, self._length - self._num_decodes)
        chunks = [self._prefill(start, end) for start, end in ((0, prompt // 3), (prompt // 3, prompt)) if end > start]
        return torch.cat(chunks + [self._decode([position], bucket) for position in range(prompt, self._length)])

    def _admit(self, text: list[int], num_rows: int) -> None:
        self._admissions = [Admission(row, text, [], Sampling(max_tokens=1), 1 + row) for row in range(num_rows)]
        self._new_pages = made_up_pages(self._capacity, range(num_rows), self._length)

    def _prefill(self, start: int, end: int) -> Tensor:
        return self._compute(prefill_plan(0, start, end - start))

    def _decode(self, positions: list[int], bucket: int | None, *, from_snapshot: bool = False) -> Tensor:
        plan = decode_plan(list(range(len(positions))), positions, [bucket] if bucket else [])
        if from_snapshot and (last := self._snapshot_slot):  # a decode cannot be repeated on its own state
            plan = replace(plan, state_restores=[(last, 1 + row) for row in plan.rows])
        return self._compute(plan)

    def _compute(self, plan: StepPlan) -> Tensor:
        slots = sorted(1 + row % self._num_slots for row in plan.rows) if self._num_slots else []
        plan = replace(plan, admissions=self._admissions, new_pages=self._new_pages, adapter_slots=slots)
        self._admissions, self._new_pages = [], []
        return self._runner.compute(plan).to(torch.float32, copy=True)
