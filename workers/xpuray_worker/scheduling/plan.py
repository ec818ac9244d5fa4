"""What rank 0 tells every rank to do in one step, and what came of it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from xpuray_worker.protocol.messages import AdapterPart, Capacity, ImageSpan, Logprobs, Sampling
from xpuray_worker.protocol.tokens import Tokens, WithPrompt
from xpuray_worker.scheduling.pages import pages_for

# The most that a step with prompt tokens may have under a graph.
MAX_TURN_TOKENS = 512
MAX_TURN_SEQS = 16


class Admission(WithPrompt, frozen=True, array_like=True):
    """A sequence takes a row, where its tokens and settings then stay on the device."""

    row: int
    prompt: Tokens
    output: list[int]
    sampling: Sampling
    state_slot: int = 0


class NewPages(Struct, frozen=True, array_like=True):
    """Entries of one row's page table in one cache group, from place `first` on."""

    group: int
    row: int
    first: int
    pages: list[int]


class Staging(Struct, frozen=True, tag=True):
    """Between steps, every rank adds this part to its host cache, and drops the other adapters that are not `kept`."""

    part: AdapterPart
    kept: list[str]


class Guess(Struct, frozen=True, array_like=True):
    """Tokens that a text match expects from position `start` on. The steps in flight may sample the first of them."""

    index: int  # of the sequence in the plan
    start: int
    token_ids: list[int]
    match_length: int


class PrefixSave(Struct, frozen=True, array_like=True):
    """A slot that holds a copy of a sequence's state as the step begins, and moves on past its first tokens only."""

    index: int  # of the sequence in the plan
    count: int
    slot: int


class ImagePart(Struct, frozen=True, array_like=True):
    """`count` tokens of an image from its `first`, which lie among a step's tokens from `offset` on."""

    span: ImageSpan
    first: int
    count: int
    offset: int
    is_new: bool  # the vision tower encodes the whole image first


class StepMasks(Struct, frozen=True, tag=True):
    """Follows a plan with masked sequences, whose logits are computed in the meantime."""

    places: list[int]  # as in `StepResult.token_ids`
    bits: bytes  # for each place, a bit for each token, the lowest first
    limits: list[tuple[int, int]] = []  # a sequence, and how many drafts may stand; with -1 it samples nothing


class Resume(Struct, frozen=True, tag=True):
    """For the last stage of a pipeline: the hidden states of its oldest step are back, and it computes that next."""


class Verified(Struct, frozen=True, tag=True):
    """For the earlier stages: how many tokens of each sequence stand, of their oldest step with drafts."""

    counts: list[int]


class StepPlan(Struct, frozen=True, tag=True, kw_only=True):
    """Every choice that a step involves, so that ranks have none left to make.

    Sequence i computes `counts[i]` tokens of row `rows[i]`, from position `starts[i]`. The first `num_decodes`
    compute their last token and `width` - 1 drafts, and sample after each. A width over 1 is for decodes alone.
    """

    step: int = 0
    admissions: list[Admission] = []
    new_pages: list[NewPages] = []
    rows: list[int]
    starts: list[int]
    counts: list[int]
    num_decodes: int
    sampled: list[int] = []  # the later sequences that reach their last known token, and so sample too
    scoring: list[int] = []  # the later sequences whose prompt logprobs are wanted
    bucket: int | None = None  # the size of the graph to replay, for decodes alone
    token_bucket: int | None = None  # and for a step with prompt tokens
    adapter_loads: list[tuple[int, str]] = []  # a device slot, and what to copy there from the host cache
    adapter_slots: list[int] = []  # of each sequence, the decodes in order of it; empty if none has an adapter
    state_restores: list[tuple[int, int]] = []  # copies from slot to slot, all at once, before the step
    state_saves: list[tuple[int, int]] = []  # and after it
    prefix_saves: list[PrefixSave] = []
    masked: list[int] = []  # the sequences that sample under masks
    width: int = 1
    slacks: list[int] = []  # drafts in flight, which may add to each start; empty if all are exact, as without a bucket
    draft_passes: int = 0  # tokens that the trained drafter proposes for each sequence
    guesses: list[Guess] = []
    save_slots: list[int] = []  # with drafts: where each state is saved, should the tokens that stand fill a page
    images: list[ImagePart] = []

    @property
    def all_sampled(self) -> list[int]:
        return [*range(self.num_decodes), *self.sampled]


def made_up_pages(
    capacity: Capacity, rows: Sequence[int], num_tokens: int, *, are_shared: bool = True
) -> list[NewPages]:
    """For the steps that no scheduler plans. They lie in the last slabs, and so leave the first for states.

    Where a group has too few pages, or rows are not to share theirs, the same ones come round again.
    """
    count, new_pages = pages_for(num_tokens, capacity.block_size), []
    end, num_states = capacity.num_slabs, min(capacity.num_state_slots, capacity.max_num_seqs + 1)
    room = max(len(capacity.groups), end - num_states)
    for index, group in enumerate(capacity.groups):
        per_slab, later = group.pages_per_slab, len(capacity.groups) - 1 - index
        slabs = min(room - later, -(-count // per_slab) if are_shared else room // (1 + later))
        pool = range(end * per_slab, (end - slabs) * per_slab, -1)
        for row in rows:
            first = 0 if are_shared else row * count
            new_pages.append(NewPages(index, row, 0, [pool[(first + place) % len(pool)] for place in range(count)]))
        end, room = end - slabs, room - slabs
    return new_pages


def bucket_for(size: int, buckets: Sequence[int]) -> int | None:
    return buckets[bisect_left(buckets, size)] if buckets and size <= buckets[-1] else None


def token_buckets(capacity: Capacity) -> tuple[int, ...]:
    """They end where the tiles of the quantized matmuls do. Padding needs positions, so none exceeds the context."""
    largest = min(MAX_TURN_TOKENS, capacity.max_num_batched_tokens, capacity.max_model_len)
    sizes = (32, 64, 128, 192, 256, 384)
    return (*(size for size in sizes if size < largest), largest) if largest >= sizes[0] else ()


def prefill_plan(row: int, start: int, count: int) -> StepPlan:
    """This and `decode_plan` are for the steps that no scheduler plans: the self-check, timing and the canary."""
    return StepPlan(rows=[row], starts=[start], counts=[count], num_decodes=0, sampled=[0])


def decode_plan(rows: list[int], starts: list[int], buckets: Sequence[int], width: int = 1) -> StepPlan:
    count, bucket = len(rows), bucket_for(len(rows), buckets)
    return StepPlan(rows=rows, starts=starts, counts=[width] * count, num_decodes=count, bucket=bucket, width=width)


@dataclass(frozen=True)
class StepResult:
    token_ids: list[int]  # `width` for each of `all_sampled`; -1 where the logits were not finite
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by place in `token_ids`
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by sequence of the plan
    counts: list[int] = field(default_factory=list)  # in a step with drafts: how many of each one's tokens stand
    pooled: list[bytes] = field(default_factory=list)  # of a model that pools, whose `token_ids` are then 0 or -1
