"""Every open sequence's prompt and tokens, kept outside the workers so that it can go on in another group."""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from xpuray_worker.protocol.messages import Abort, Fork, Output, Sampling, Submit
from xpuray_worker.protocol.tokens import Tokens


@dataclass(eq=False, slots=True)
class Entry:
    prompt: Tokens
    sampling: Sampling
    opened_s: float = 0.0
    output: "array[int]" = field(default_factory=lambda: array("i"))
    sequence_id: int | None = None  # by which the engine knows it, while it is there
    started_s: float | None = None  # the first start, not one after a preemption or a fault
    first_token_s: float | None = None
    last_token_s: float = 0.0
    ending: str = "abort"  # unless something else ends it before its reader leaves
    num_prefilled: int = 0  # the furthest that any group has come
    position_at_fault: int = 0  # at the last fault that it was in; the rest count from its last headway
    num_faults: int = 0
    num_faults_alone: int = 0  # in a row
    error_alone: str | None = None

    @property
    def position(self) -> int:
        """The furthest that it has ever come."""
        return len(self.prompt) + len(self.output) if self.output else self.num_prefilled


class Journal:
    """A sequence gets a new id each time it is sent, so late output from an earlier group matches nothing."""

    def __init__(self) -> None:
        self._entries: dict[Entry, None] = {}  # in order of arrival
        self._by_id: dict[int, Entry] = {}
        self._ids = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(list(self._entries))

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._entries

    @property
    def num_sent(self) -> int:
        return len(self._by_id)

    def add(self, prompt: Tokens, sampling: Sampling, now_s: float) -> Entry:
        entry = Entry(prompt, sampling, now_s)
        self._entries[entry] = None
        return entry

    def send(self, entries: Iterable[Entry]) -> list[Submit]:
        """Neighbours that differ only in seed, pooling and tokens, as those of one request do, go in one message."""
        submits = []
        for _, alike in itertools.groupby(entries, lambda entry: replace(entry.sampling, seed=0, pooling=None)):
            first, *rest = alike
            submit = Submit(self._issue_id(first), first.prompt, first.sampling, list(first.output))
            for before, entry in itertools.pairwise([first, *rest]):
                prompt = None if entry.prompt is before.prompt else entry.prompt
                own = entry.sampling
                submit.forks.append(Fork(self._issue_id(entry), own.seed, prompt, list(entry.output), own.pooling))
            submits.append(submit)
        return submits

    def find(self, sequence_id: int) -> Entry | None:
        return self._by_id.get(sequence_id)

    def recall(self, entry: Entry) -> list[Abort]:
        """Takes a sequence back from the engine, if it is there. It stays open."""
        if (sequence_id := entry.sequence_id) is None:
            return []
        del self._by_id[sequence_id]
        entry.sequence_id = None
        return [Abort(sequence_id)]

    def remove(self, entry: Entry) -> list[Abort]:
        self._entries.pop(entry, None)
        return self.recall(entry)

    def record(self, output: Output) -> Entry | None:
        """The sequence that this output continues, or None if the output is late and must be dropped."""
        entry = self._by_id.get(output.id)
        if entry is not None:
            entry.output.extend(output.token_ids)
            if output.finish_reason is not None:
                self.remove(entry)
        return entry

    def _issue_id(self, entry: Entry) -> int:
        entry.sequence_id = next(self._ids)
        self._by_id[entry.sequence_id] = entry
        return entry.sequence_id


def fit_to_context(entries: Iterable[Entry], max_model_len: int) -> None:
    """Chat clients ask for the whole context and use little of it. The engine refuses one that is past it already."""
    for entry in entries:
        room = max_model_len - len(entry.prompt)
        if len(entry.output) < room < entry.sampling.max_tokens:
            entry.sampling = replace(entry.sampling, max_tokens=room)
