"""One sequence, as the scheduler knows it."""

from array import array
from dataclasses import dataclass, field

from xpuray_worker.protocol.messages import FinishReason, Logprobs, Sampling
from xpuray_worker.protocol.tokens import Tokens
from xpuray_worker.scheduling.pages import page_key
from xpuray_worker.scheduling.prompt_keys import PromptKeys, image_marks

NO_ROW = -1
NO_ADAPTER = 0  # the kernels' base slot
# To save a state inside a chunk, the delta nets compute the tokens before it twice. For more, another step is cheaper.
LONGEST_PREFIX = 512


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    arrival: int
    sampling: Sampling
    prompt: Tokens  # shared with the other choices of its request
    output: "array[int]"
    prompt_keys: PromptKeys = field(default_factory=PromptKeys)  # shared by all of a scheduler's sequences
    round: int = 0  # in which it has its turn, if it is an input of a pooling request
    prompt_len: int = field(init=False)
    max_len: int = field(init=False)
    num_tokens: int = field(init=False)  # those that have reached the host
    num_known_tokens: int = field(init=False)  # those, and the ones that steps in flight are sure to sample
    is_guided: bool = field(init=False)  # each of its tokens needs a mask
    is_held: bool = field(init=False)  # until the mask of its next token is ready
    has_quick_masks: bool = False  # a step with drafts need not wait for them: they come while it computes its logits
    num_computed_tokens: int = 0  # in the cache once the steps in flight are done
    slack: int = 0  # drafts in flight: each that is accepted adds to the known and the computed tokens
    num_cached_tokens: int = 0
    num_new_tokens: int = 0  # those that the cache lacked when it was last looked up, if it was
    restored_from: list[int] = field(default_factory=list)  # while it waits: the pages of its hit before each restore
    num_steps_in_flight: int = 0
    row: int = NO_ROW
    adapter_slot: int = NO_ADAPTER
    pages: list[list[int]] = field(default_factory=list)  # of each cache group, by their place in its page table
    first_held: list[int] = field(default_factory=list)  # in each group: those before it have left the window
    num_pages: int = 0
    fork: int = 0  # the length at which it parted from what the cache held
    keys: list[bytes] = field(default_factory=list)  # of its full pages, as far as `page_keys` has made them
    num_indexed_pages: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    state_slot: int = 0
    save_points: list[int] = field(default_factory=list)  # ascending lengths at which its state is still to be saved
    ended: bool = False
    failed: bool = False

    def __post_init__(self) -> None:
        self.prompt_len = len(self.prompt)
        self.max_len = self.prompt_len + self.sampling.max_tokens
        self.num_tokens = self.num_known_tokens = self.prompt_len + len(self.output)
        self.is_guided = self.is_held = self.sampling.constraint is not None

    @property
    def scores_prompt(self) -> bool:
        """Prompt logprobs leave with the first token, so a sequence that has output needs them no more."""
        return self.sampling.prompt_logprobs is not None and self.num_tokens == self.prompt_len

    @property
    def num_left(self) -> int:
        return self.num_known_tokens - self.num_computed_tokens

    @property
    def longest_chunk(self) -> int:
        """The tokens up to its last known one, or up to a save point. One that is near is passed on the way."""
        computed = self.num_computed_tokens
        ends = [*(point for point in self.save_points if point > computed), self.num_known_tokens]
        return ends[1 if ends[1:] and ends[0] - computed <= LONGEST_PREFIX else 0] - computed

    def could_resume_from(self, other: "Sequence", length: int, block_size: int) -> bool:
        """Whether the other's first `length` tokens, which fill whole pages, could be taken for its own."""
        if self.scores_prompt or length >= self.num_tokens:
            return False
        count = length // block_size
        return self.page_keys(count, block_size)[count - 1] == other.page_keys(count, block_size)[count - 1]

    def tokens(self, start: int, end: int) -> list[int]:
        length = self.prompt_len
        return [*self.prompt[start:end], *self.output[max(start - length, 0) : max(end - length, 0)]]

    def page_keys(self, num_pages: int, block_size: int) -> list[bytes]:
        """The keys of at least the first `num_pages`, which must be full of tokens that have reached the host."""
        keys = self.keys
        if len(keys) >= num_pages:
            return keys
        root = (self.sampling.adapter or "").encode() + self.sampling.cache_salt
        if not keys:
            keys += self.prompt_keys.of(root, self.prompt, block_size, self.sampling.images)
        marks = image_marks(self.sampling.images, block_size) if len(keys) * block_size < self.prompt_len else {}
        for start in range(len(keys) * block_size, num_pages * block_size, block_size):
            previous = (keys[-1] if keys else root) + marks.get(start, b"")
            keys.append(page_key(previous, self.tokens(start, start + block_size)))
        return keys

    def append(self, token_id: int) -> FinishReason | None:
        self.output.append(token_id)
        self.num_tokens += 1
        if token_id in self.sampling.stop_token_ids:
            return "stop"
        return "length" if self.num_tokens >= self.max_len else None
