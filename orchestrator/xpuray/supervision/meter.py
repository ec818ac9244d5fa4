"""Counts what the journal accepts. A canary or a replayed token never gets there, so neither is counted. Pure."""

import copy
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from xpuray.metrics.snapshot import Traffic
from xpuray.supervision.journal import Entry
from xpuray_worker.protocol.messages import DraftCounts, HostLoad, Output


class Meter:
    def __init__(self) -> None:
        self._traffic = Traffic()

    def read(self) -> Traffic:
        return copy.deepcopy(self._traffic)

    def stepped(self, outputs: Iterable[tuple[Entry, Output]], now_s: float) -> None:
        traffic, num_tokens = self._traffic, 0
        for entry, output in outputs:
            if output.finish_reason:
                entry.ending = output.finish_reason
                traffic.num_corrupted += output.error_kind == "not_finite"
            if not (num_new := len(output.token_ids)) and output.pooled is None:
                continue
            if entry.first_token_s is None:
                entry.first_token_s = now_s
                traffic.first_token_s.observe(now_s - entry.opened_s)
                traffic.prompt_tokens += len(entry.prompt)
                traffic.cached_tokens += output.num_cached_tokens
                num_tokens += len(entry.prompt) - output.num_cached_tokens
            else:
                traffic.between_tokens_s.observe((now_s - entry.last_token_s) / num_new, num_new)
            entry.last_token_s = now_s
            traffic.generation_tokens += num_new
            num_tokens += num_new
        if num_tokens:
            traffic.step_tokens.observe(num_tokens)

    def drafted(self, before: DraftCounts, now: DraftCounts) -> None:
        """Both count from the start of the same group."""
        traffic = self._traffic
        traffic.num_drafts += now.num_drafts - before.num_drafts
        traffic.num_draft_tokens += now.num_draft_tokens - before.num_draft_tokens
        pairs = zip_longest(before.accepted_by_position, now.accepted_by_position, fillvalue=0)
        for position, (old, new) in enumerate(pairs):
            traffic.accepted_by_position[position] = traffic.accepted_by_position.get(position, 0) + new - old

    def offloaded(self, before: HostLoad, now: HostLoad) -> None:
        """Both count from the start of the same group."""
        traffic = self._traffic
        traffic.saved_tokens += now.num_saved_tokens - before.num_saved_tokens
        traffic.host_queried_tokens += now.num_queried_tokens - before.num_queried_tokens
        traffic.restored_tokens += now.num_restored_tokens - before.num_restored_tokens
        traffic.num_damaged_entries += now.num_damaged_entries - before.num_damaged_entries

    def timed(self, took_s: float, predicted_s: float) -> None:
        self._traffic.step_s.observe(took_s)
        self._traffic.step_ratios.observe(took_s / predicted_s)

    def prefilled(self, num_tokens: int) -> None:
        self._traffic.computed_prompt_tokens += num_tokens

    def resumed(self, count: int) -> None:
        self._traffic.num_resumed += count

    def closed(self, entries: Sequence[Entry]) -> None:
        """Books one request's sequences, once."""
        lengths = []
        for entry in entries:
            self._traffic.endings[entry.ending] += 1
            if entry.ending in ("stop", "length") and entry.first_token_s is not None:
                self._observe_whole(entry, entry.first_token_s)
                lengths.append(len(entry.output))
        if lengths:
            self._traffic.longest_outputs.observe(max(lengths))

    def _observe_whole(self, entry: Entry, first_token_s: float) -> None:
        traffic = self._traffic
        started_s = entry.opened_s if entry.started_s is None else entry.started_s
        decode_s = entry.last_token_s - first_token_s
        traffic.whole_s.observe(entry.last_token_s - entry.opened_s)
        traffic.queue_s.observe(started_s - entry.opened_s)
        traffic.prefill_s.observe(first_token_s - started_s)
        traffic.decode_s.observe(decode_s)
        traffic.inference_s.observe(entry.last_token_s - started_s)
        traffic.prompt_lengths.observe(len(entry.prompt))
        traffic.output_lengths.observe(len(entry.output))
        if len(entry.output) > 1:
            traffic.per_token_s.observe(decode_s / (len(entry.output) - 1))
