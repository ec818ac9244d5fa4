"""Changes how one started engine drafts, so that a benchmark compares several ways without starting it again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch
from msgspec.structs import replace

from xpuray import LLM
from xpuray_worker.protocol.messages import Speculation
from xpuray_worker.running import verification
from xpuray_worker.running.decoding import Decoder
from xpuray_worker.running.turns import Turns
from xpuray_worker.scheduling.speculation.planner import DraftPlanner

_CYCLE = 5


class Switch:
    """For an idle `LLM` of one rank. The prefix cache stays, and a drafter has not seen what plain runs put there."""

    def __init__(self, llm: LLM) -> None:
        self.engine = engine = llm._driver._engine
        self.started_with = engine.capacity.speculation
        self._planner = cache(partial(DraftPlanner, engine.capacity, pipeline=None))
        self._drafting = self._plain = engine._runner.decoder, engine._runner.turns
        if self.started_with:
            self._plain = self._record_plain_steps()

    def use(self, speculation: Speculation | None) -> None:
        """Within the shapes that the engine recorded. Each way keeps what it has learnt, as a server would."""
        engine = self.engine
        engine._runner.decoder, engine._runner.turns = self._drafting if speculation else self._plain
        engine._scheduler._drafts = self._planner(speculation) if speculation else None

    def counts(self) -> tuple[int, int]:
        """Runs of drafts that were verified, and the draft tokens that stood, in the present way so far."""
        drafts = self.engine.load.drafts
        return drafts.num_drafts, sum(drafts.accepted_by_position)

    @torch.inference_mode()
    def _record_plain_steps(self) -> tuple[Decoder, Turns]:
        """Graphs without the drafter, which otherwise sees every step, even one without drafts."""
        runner, capacity = self.engine._runner, replace(self.engine.capacity, speculation=None)
        parts = runner.sampler, runner._batch, runner.storage, runner._device
        decoder = Decoder(runner._model, runner._forward, None, *parts, capacity)
        for bucket in reversed(capacity.graph_buckets):
            decoder.capture(bucket, 1)
        turns = Turns(runner._model, runner._forward, decoder, *parts, capacity)
        for bucket in reversed(capacity.token_buckets):
            turns.capture(bucket)
        return decoder, turns


class Script:
    """Stands in for the comparison of drafts with picks. Its state is in tensors, so recorded graphs follow it."""

    def __init__(self, device: torch.device, max_rows: int) -> None:
        self._compare = verification.count_matches
        self._is_on = torch.zeros((), dtype=torch.bool, device=device)
        self._cycle = torch.zeros(_CYCLE, dtype=torch.int64, device=device)
        self._turns = torch.arange(max_rows, device=device)

    def __call__(self, drafts: torch.Tensor, picks: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        scripted = self._cycle[self._turns.add_(1)[: len(drafts)] % _CYCLE]
        return torch.where(self._is_on, scripted, self._compare(drafts, picks, starts))

    def follow(self, lengths: Sequence[int]) -> None:
        """The tokens that five steps in turn give a sequence. Each sequence is at another place in the cycle."""
        self._cycle.copy_(torch.tensor(lengths) - 1)
        self._is_on.fill_(True)


@contextmanager
def scripting(device: torch.device, max_rows: int) -> Iterator[Script]:
    """Start the engine inside. The comparison is the true one until `follow`, so the start-up checks hold."""
    with patch.object(verification, "count_matches", Script(device, max_rows)) as script:
        yield script


def acceptance_length(num_drafts: int, num_accepted: int) -> float | None:
    return round(1 + num_accepted / num_drafts, 2) if num_drafts else None
