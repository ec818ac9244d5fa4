"""The queue: whether a sequence may join it, and in which order they wait."""

from collections.abc import Iterator

from xpuray_worker.protocol.messages import Capacity, Submit
from xpuray_worker.scheduling.images.spans import image_refusal
from xpuray_worker.scheduling.sequence import Sequence

# Chat clients leave max_tokens at the whole context and use little of it, so setting aside all that a sequence may
# need would run them one at a time. A sequence is admitted when everyone can grow by this much, or finish. No
# preemption can then follow for as many tokens, which is what rules out thrash.
LOOKAHEAD_TOKENS = 128


def refusal(request: Submit, capacity: Capacity) -> str | None:
    """Why the request could never finish, if it could not."""
    if not request.prompt:
        return "The prompt is empty. Give at least one token."
    if len(request.output) >= request.sampling.max_tokens:
        return "There is no token left to generate. Raise max_tokens."
    if request.sampling.adapter is not None and not capacity.max_loras:
        return "Adapters are switched off. Pass --enable-lora."
    if capacity.pools or request.sampling.pooling:
        return _pooling_refusal(request, capacity)
    wanted = len(request.prompt) + request.sampling.max_tokens
    if wanted > (limit := capacity.max_model_len):  # the cache holds that many
        return f"Prompt and output need {wanted:,} tokens, and {limit:,} fit. Shorten the prompt or lower max_tokens."
    return image_refusal(request, capacity) if request.sampling.images else None


def _pooling_refusal(request: Submit, capacity: Capacity) -> str | None:
    if not capacity.pools:
        return "This model generates text. For embeddings, serve it with --convert embed."
    if not request.sampling.pooling or request.sampling.max_tokens != 1:
        return "This model gives embeddings or scores, and generates no text."
    if (length := len(request.prompt)) > capacity.max_model_len:
        return f"The input has {length:,} tokens, and {capacity.max_model_len:,} fit. Shorten it."
    return None


class Queue:
    """By priority, then by round, and then by arrival."""

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._is_sorted = True
        self._last_request: int | None = None
        self._last_round = self._highest_round = 0
        self.num_changes = 0

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        if not self._is_sorted:
            self._sequences = {each.id: each for each in sorted(self._sequences.values(), key=turn)}
            self._is_sorted = True
        return iter(self._sequences.values())

    def add_new(self, sequence: Sequence) -> None:
        """Pooling requests take turns, an input a round. The inputs of each must come one after the other.

        A request begins behind the round at the front, or a flow of new ones could keep that round from ending.
        """
        if pooling := sequence.sampling.pooling:
            if pooling.request != self._last_request:
                rounds = (each.round for each in self if each.sampling.priority == sequence.sampling.priority)
                self._last_round = next(rounds, self._highest_round)
            self._last_request = pooling.request
            sequence.round = self._last_round = self._last_round + 1
            self._highest_round = max(self._highest_round, sequence.round)
        self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        if self._sequences and turn(sequence) < turn(next(reversed(self._sequences.values()))):
            self._is_sorted = False
        self._sequences[sequence.id] = sequence
        self.num_changes += 1

    def discard(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)
        self.num_changes += 1


def turn(sequence: Sequence) -> tuple[int, int, int]:
    return sequence.sampling.priority, sequence.round, sequence.arrival


def is_later(sequence: Sequence, other: Sequence) -> bool:
    """Whatever their priorities."""
    return (sequence.round, sequence.arrival) > (other.round, other.arrival)
