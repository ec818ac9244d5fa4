"""Packs whole inputs into steps. Requests take turns, an input each, so a query does not wait behind a corpus."""

from collections import OrderedDict, defaultdict
from typing import NamedTuple

from xpuray_worker.protocol.messages import CANARY_ID, Capacity, Load, Output, Submit, Work
from xpuray_worker.protocol.tokens import Tokens
from xpuray_worker.scheduling.pooling import NOT_FINITE

_CANARY_PROMPT = (101, 1996, 3007, 1997, 2605, 2003, 1037, 2103, 102)


class Input(NamedTuple):
    id: int
    prompt: Tokens
    second_segment: int  # the position from which tokens have type 1; the prompt's length if none has


class EncoderStep(NamedTuple):
    number: int
    inputs: list[Input]

    @property
    def work(self) -> Work:
        lengths = [len(each.prompt) for each in self.inputs]
        return Work(steps=1, prefill_tokens=sum(lengths), attention_pairs=sum(length * length for length in lengths))


_Queue = OrderedDict[int, Input]  # of one request, by id


class EncoderScheduler:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        # By priority, and then by request in the order of their turns. None of these is ever empty.
        self._turns: defaultdict[int, OrderedDict[int, _Queue]] = defaultdict(OrderedDict)
        self._waiting: dict[int, tuple[int, int]] = {}  # each input's priority and request
        self._running: set[int] = set()
        self._refusals: list[Output] = []
        self._is_canary_due = False
        self._num_planned = self._num_retired = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._refusals or self._is_canary_due or self._num_planned > self._num_retired)

    @property
    def load(self) -> Load:
        return Load(num_running=len(self._running), num_waiting=len(self._waiting))

    def submit(self, request: Submit) -> None:
        most = self._capacity.max_model_len
        for each in request.sequences():
            pooling, prompt = each.sampling.pooling, each.prompt
            if pooling is None:
                self._refuse(each.id, "This model is an encoder, and generates no text.")
            elif not 0 < len(prompt) <= most:
                self._refuse(each.id, f"The input has {len(prompt):,} tokens, and the model takes 1 to {most:,}.")
            elif min(prompt) < 0 or max(prompt) >= self._capacity.vocab_size:
                self._refuse(each.id, f"Token ids must be from 0 to {self._capacity.vocab_size - 1:,}.")
            else:
                turns = self._turns[each.sampling.priority]
                if (queue := turns.get(pooling.request)) is None:
                    queue = turns[pooling.request] = OrderedDict()
                second_segment = len(prompt) if pooling.second_segment is None else pooling.second_segment
                queue[each.id] = Input(each.id, prompt, second_segment)
                self._waiting[each.id] = each.sampling.priority, pooling.request

    def ask_canary(self) -> None:
        self._is_canary_due = True

    def abort(self, input_id: int) -> None:
        self._running.discard(input_id)
        if input_id in self._waiting:
            self._dequeue(input_id)

    def take_refusals(self) -> list[Output]:
        refusals, self._refusals = self._refusals, []
        return refusals

    def plan(self) -> EncoderStep | None:
        """The canary has a step to itself, so that its numbers do not move with the rest of a batch."""
        if self._is_canary_due:
            self._is_canary_due = False
            prompt = [token % self._capacity.vocab_size for token in _CANARY_PROMPT[: self._capacity.max_model_len]]
            inputs = [Input(CANARY_ID, prompt, len(prompt))]
        elif not (inputs := self._take_turns()):
            return None
        self._num_planned += 1
        inputs.sort(key=lambda each: len(each.prompt))  # neighbours of equal length can attend in one call
        return EncoderStep(self._num_planned, inputs)

    def retire(self, step: EncoderStep, results: list[bytes | None]) -> list[Output]:
        """Steps retire in order. A result is None if it was not finite."""
        self._num_retired += 1
        outputs = [
            Output(each.id, [], "stop", pooled=pooled)
            if pooled is not None
            else Output(each.id, [], "error", error=NOT_FINITE, error_kind="not_finite")
            for each, pooled in zip(step.inputs, results, strict=True)
            if each.id in self._running or each.id == CANARY_ID
        ]
        self._running.difference_update(each.id for each in step.inputs)
        return outputs

    def _take_turns(self) -> list[Input]:
        """The input that does not fit keeps its turn, and opens the next step. So short ones cannot starve it."""
        inputs: list[Input] = []
        room = self._capacity.max_num_batched_tokens
        for priority in sorted(self._turns):
            turns = self._turns[priority]
            while turns:
                request, queue = next(iter(turns.items()))
                first = next(iter(queue.values()))
                room -= len(first.prompt)
                if inputs and (room < 0 or len(inputs) == self._capacity.max_num_seqs):
                    return inputs
                turns.move_to_end(request)
                self._dequeue(first.id)
                self._running.add(first.id)
                inputs.append(first)
        return inputs

    def _dequeue(self, input_id: int) -> None:
        priority, request = self._waiting.pop(input_id)
        turns = self._turns[priority]
        del turns[request][input_id]
        if not turns[request]:
            del turns[request]
        if not turns:
            del self._turns[priority]

    def _refuse(self, input_id: int, reason: str) -> None:
        self._refusals.append(Output(input_id, [], "error", error=reason))
