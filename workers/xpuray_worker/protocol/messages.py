"""The messages between the supervisor (in the Serve replica or `LLM`) and the ranks of one group.

Every rank connects to the supervisor and says `Hello`. In a group of several, rank 0 sends `Rendezvous`, which the
supervisor passes to the others. Each rank reports `Loading` as it goes, then `Ready` or `Failed`. From then on the
supervisor sends `Submit` and `Abort` to rank 0, and gets one `StepReport` for each step. Before a step whose sequences
are not those of the last, it gets `Planned`. Rank 0 asks for the adapters that it lacks with `Fetch`, and passes each
`AdapterPart` on, so no rank needs their files. It asks for pixels with `FetchImage`, and keeps them to itself.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from xpuray_worker.protocol.tokens import Tokens, WithPrompt

FinishReason = Literal["stop", "length", "error"]
# The errors that the API tells from the rest: the request's own constraints have no way on, logits held a NaN, the
# request takes the workers down, or it may be sent again.
ErrorKind = Literal["constraint", "not_finite", "convicted", "unavailable"]
CANARY_ID = -1
NO_PENALTIES = (1.0, 0.0, 0.0)  # as `Sampling.penalties`


class Budget(Struct, frozen=True):
    """After `max_tokens` of reasoning, the tokens of its end are forced."""

    max_tokens: int
    start: str  # what opens the reasoning; empty if the prompt has
    end: str
    end_ids: tuple[int, ...]
    call_marker: str = ""  # opens a tool call, which is finished first; empty without tools
    call_body: tuple[str, str] | None = None  # the tags around a call's name and arguments, if they are not JSON


class Constraint(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which tokens may be sampled. All state follows from the output, so a resumed sequence brings none."""

    grammar: str | None = None  # as llguidance takes it
    allowed: bytes | None = None  # a bit for each token, the lowest first
    bad_words: tuple[tuple[int, ...], ...] = ()
    budget: Budget | None = None


class ImageSpan(Struct, frozen=True, array_like=True):
    """The tokens of a prompt that stand for one image. Rank 0 fetches its pixels only if it must compute them."""

    digest: bytes  # of what the image processor gave, and of the grid
    start: int
    length: int
    grid: tuple[int, int]  # its rows and columns of tokens

    @property
    def end(self) -> int:
        return self.start + self.length


class Pooling(Struct, frozen=True, array_like=True, gc=False):
    """Marks a sequence that generates nothing. It is answered by one `Output`, with `pooled` and no tokens."""

    second_segment: int | None = None  # the position from which tokens have type 1, as a pair's second text has
    request: int = 0  # the same for the inputs of one request; requests share the steps evenly


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one sequence picks its tokens, with every default already filled in."""

    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    seed: int = 0  # in [0, 2**63), fixed at admission so that a replay gets the same noise
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0  # until then the stop tokens cannot be sampled
    stop_token_ids: tuple[int, ...] = ()  # the model's end tokens among them, unless those are ignored
    logprobs: int | None = None  # how many alternatives to report beside each sampled token
    prompt_logprobs: int | None = None  # likewise for each prompt token but the first
    adapter: str | None = None  # the digest of its content
    constraint: Constraint | None = None
    cache_salt: bytes = b""  # a digest; only sequences with the same one share pages
    priority: int = 0  # a lower one starts sooner
    query_len: int = 0  # in a tool loop, of the prompt that began it, whose end the next query will resume from
    images: tuple[ImageSpan, ...] = ()  # in order
    pooling: Pooling | None = None  # then `max_tokens` is 1, and the prompt may fill the whole context

    @property
    def penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.frequency_penalty, self.presence_penalty


class Fork(WithPrompt, frozen=True, array_like=True):
    """One more sequence with the sampling of a `Submit`, which is then sent and held once."""

    id: int
    seed: int
    prompt: Tokens | None  # None for that of the sequence before it
    output: list[int]
    pooling: Pooling | None = None  # None for that of the `Submit`


class Submit(WithPrompt, frozen=True, tag=True):
    """Start a sequence, or resume one that has `output` already."""

    id: int
    prompt: Tokens
    sampling: Sampling
    output: list[int] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)

    def sequences(self) -> Iterator["Submit"]:
        """Itself and its forks."""
        yield self
        prompt = self.prompt
        for fork in self.forks:
            prompt = prompt if fork.prompt is None else fork.prompt
            sampling = replace(self.sampling, seed=fork.seed, pooling=fork.pooling or self.sampling.pooling)
            yield Submit(fork.id, prompt, sampling, fork.output)


class Abort(Struct, frozen=True, tag=True):
    id: int


class Canary(Struct, frozen=True, tag=True):
    """Asks for an `Output` with `CANARY_ID`. Its tokens are forced to be these, and are greedy if there are none.

    A group that pools answers with `pooled` and no tokens, or with the error "not_finite".
    """

    token_ids: list[int] = []


class CanaryPassed(Struct, frozen=True, tag=True):
    """The last canary's answer was good, so what was saved to host memory before it ran can be trusted."""


class Fetch(Struct, frozen=True, tag=True):
    adapter: str
    index: int


class AdapterPart(Struct, frozen=True, tag=True):
    adapter: str
    index: int
    count: int  # 0 if the supervisor cannot give the adapter
    data: bytes = b""


class FetchImage(Struct, frozen=True, tag=True):
    digest: bytes


class ImageData(Struct, frozen=True, tag=True):
    digest: bytes
    data: bytes  # the image processor's tensors, as safetensors; empty if the supervisor cannot give them


class Shutdown(Struct, frozen=True, tag=True):
    """For rank 0, which passes it on. A rank also stops when its connection to the supervisor closes."""


class Logprobs(Struct, frozen=True, array_like=True, gc=False):
    """The model's own log-probabilities at one position, before penalties, temperature and filters."""

    chosen: float
    top_ids: list[int]
    top_values: list[float]


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """What one step added to one sequence: usually one token, but readers must take any number."""

    id: int
    token_ids: list[int]  # a stop token is included
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] | None = None  # one for each of token_ids
    prompt_logprobs: list[Logprobs] | None = None  # for prompt[1:], whole, with the first token
    num_cached_tokens: int = 0  # prompt tokens found in the prefix cache, with the first token
    error: str | None = None  # for the client to read
    error_kind: ErrorKind | None = None
    pooled: bytes | None = None  # float32: the vector before it is cut and normalized, or a classifier's logits


class DraftCounts(Struct, frozen=True, array_like=True):
    """From the group's start."""

    num_drafts: int = 0  # runs of draft tokens, each for one sequence in one step
    num_draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()
    is_drafter_failing: bool = False  # at present, hardly any of the trained drafter's tokens is accepted


class HostLoad(Struct, frozen=True, array_like=True):
    """The cache in host memory. Tokens and entries count from the group's start."""

    num_used_slabs: int = 0
    num_saved_tokens: int = 0
    num_queried_tokens: int = 0  # of prompts, beyond what the device held
    num_restored_tokens: int = 0
    num_damaged_entries: int = 0
    off_reason: str | None = None  # a sentence, once it has been switched off while serving


class Load(Struct, frozen=True, array_like=True):
    """The scheduler's state after a step. The last four count from the group's start."""

    num_running: int = 0
    num_waiting: int = 0
    num_used_pages: int = 0
    num_preemptions: int = 0
    num_prefix_queries: int = 0
    num_prefix_hits: int = 0
    drafts: DraftCounts = DraftCounts()
    host: HostLoad = HostLoad()


class Planned(Struct, frozen=True, tag=True):
    """Sent before the step is launched, so that the supervisor knows who was in it if it never ends."""

    step: int
    ids: list[int]  # none in the canary's steps
    chunk_ends: list[tuple[int, int]] = []  # a sequence with prompt tokens, and the position that it will have reached
    chunk_starts: list[int] = []  # the position from which each of those goes on


class Work(NamedTuple):
    """What a step's time depends on."""

    steps: int = 0
    decodes: int = 0
    prefill_tokens: int = 0
    attention_pairs: int = 0  # in prefill
    context_tokens: int = 0  # read from the cache
    scored_tokens: int = 0  # whose prompt logprobs are wanted
    drafts: int = 0  # tokens that are verified beside the decodes' own
    draft_passes: int = 0
    image_tokens: int = 0  # of the images that the vision tower encodes
    image_pairs: int = 0  # of tokens within each of those


class Timing(Struct, frozen=True, array_like=True):
    step: int
    work: tuple[int, ...]  # a `Work`
    took_s: float  # from the end of the step before, or from this step's launch if that came later
    num_in_flight: int = 1  # steps, with this one, as it ended
    overlap_s: float = 0.0  # from its launch to the end of the step before, if that came later


class StepReport(Struct, tag=True):
    outputs: list[Output]
    load: Load
    timing: Timing | None = None  # None if no step finished
    started: list[int] = []  # the sequences that took a row in this step


class HostSegment(Struct, frozen=True, kw_only=True):
    """One rank's part of the cache in host memory, which outlives it. `host_memory.open_segment` opens it."""

    path: str  # the holder's descriptor, under /proc
    name: str  # which no other segment has
    num_bytes: int  # at first; zeros where nothing was written yet
    pool: int = 0  # the same for those on one host, whose ranks share out their bytes by need
    drops_unconfirmed: bool = True  # what was written after the last good canary is not to be trusted


class Wiring(Struct, frozen=True, kw_only=True):
    """Where one rank stands in its group, and how it reaches the others."""

    rank: int
    world_size: int
    supervisor_address: str  # "unix:PATH" or "tcp:HOST:PORT"
    secret: bytes
    folder: str | None = None  # the group's private folder, when the supervisor and all ranks share a host
    host: str | None = None  # otherwise, the address at which the others reach this rank's host
    progress_folder: str | None = None  # on this rank's host, for its progress page and its stacks
    device_index: int = 0  # among the devices that this process can see
    host_segment: HostSegment | None = None  # every rank of a group has one, or none has


class Hello(Struct, frozen=True, tag=True):
    rank: int
    pid: int


class Rendezvous(Struct, frozen=True, tag=True):
    plan_address: str
    store_address: str  # "file:PATH" or "tcp:HOST:PORT"
    collective: str  # the library, which rank 0 chooses for all


class Loading(Struct, frozen=True, tag=True):
    """How far a phase of start-up has come."""

    phase: str
    done: int = 0
    total: int = 0


class Speculation(Struct, frozen=True, kw_only=True):
    """How a group drafts tokens. A step's width is the tokens that each sequence verifies: its last, and its drafts."""

    method: str  # as it was asked for
    widths: tuple[int, ...]  # ascending, and over 1
    max_tokens: int  # of all sequences in a step with drafts
    max_rows: int
    is_adaptive: bool  # otherwise there is one width, which is used whenever there are drafts and room
    match_lengths: tuple[int, int] | None = None  # the shortest text match that is used, and the longest looked for
    drafter: str | None = None  # the method of the trained drafter
    draft_lengths: tuple[int, ...] = ()  # ascending: how many tokens that one can be asked for
    drafter_reach: int = 0  # positions that it may write in the cache beyond a step's own, from the step's start

    def passes_for(self, width: int) -> int:
        """The tokens that the trained drafter proposes in a step of this width. 0 if it cannot."""
        return max((length for length in self.draft_lengths if length < width), default=0)


class CacheGroup(Struct, frozen=True):
    """Layers with the same window and pages of one size, and which share a page table."""

    window: int | None = None
    pages_per_slab: int = 1


class Capacity(Struct, frozen=True, kw_only=True):
    """The limits that a started group works within, the same on every rank."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_pages: int  # of the first group, were all the cache its own; page 0 is a spare. 0 for an encoder
    vocab_size: int
    max_chunk_beside_decodes: int = 0  # tokens of one prompt; 0 is no limit
    graph_buckets: tuple[int, ...] = ()
    token_buckets: tuple[int, ...] = ()  # the sizes of the graphs for steps with prompt tokens
    max_loras: int = 0  # device slots
    max_cpu_loras: int = 0
    num_state_slots: int = 0  # likewise: the slabs, of which there are more than max_num_seqs, if the model has states
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    speculation: Speculation | None = None
    num_host_slabs: int = 0  # of the cache in host memory; 0 is none
    num_stages: int = 1
    max_image_tokens: int = 0  # of one image; 0 if the group has no vision tower
    images_attend_both_ways: bool = False  # so no chunk ends inside one
    pooled_size: int = 0  # the values in `Output.pooled`; 0 if the group generates

    @property
    def pools(self) -> bool:
        return self.pooled_size > 0

    @property
    def max_step_tokens(self) -> int:
        """A step goes beyond its budget to finish an image that attends both ways."""
        return self.max_num_batched_tokens + self.max_image_tokens * self.images_attend_both_ways

    @property
    def num_slabs(self) -> int:
        return self.num_pages // self.groups[0].pages_per_slab

    @property
    def cache_tokens(self) -> int:
        return self.tokens_in(self.num_slabs)

    def tokens_in(self, num_slabs: int) -> int:
        """In every group with full attention, or else in every window. States and other windows take from these."""
        groups = [group for group in self.groups if group.window is None] or self.groups
        return num_slabs // sum(Fraction(1, group.pages_per_slab) for group in groups) * self.block_size


class Stage(Struct, frozen=True):
    first_layer: int
    num_layers: int
    decode_s: float = 0.0  # its own part of a step that decodes one sequence, as timed at start-up


class Link(Struct, frozen=True):
    """What an all-reduce, or a pipeline's hand-off, costs on this host."""

    latency_s: float  # of one token's hidden state, as a decode pays it
    bytes_per_s: float  # a chunk's bytes over its time, however many the ranks are

    def time_s(self, calls: float, num_bytes: float) -> float:
        return calls * self.latency_s + num_bytes / self.bytes_per_s


class Sums(Struct, frozen=True):
    """The all-reduces of one pass through the whole model."""

    count: int = 0
    token_bytes: int = 0  # in each of them


class Overlap(Struct, frozen=True, kw_only=True):
    """Whether one half of a chunk computes while the other's all-reduce is under way."""

    min_tokens: int | None = None  # of the steps in which it does; None if it is off
    speedup: float | None = None  # of a few layers without their attention, for the largest chunk that was timed
    off_reason: str | None = None


class Ready(Struct, frozen=True, tag=True, kw_only=True):
    capacity: Capacity
    device: str
    dtype: str
    kernels: dict[str, str]  # the backend of each operation
    collective: str
    fallbacks: list[str]  # a sentence for each thing that runs in a lesser way than it might
    mark_shares: tuple[float, ...] = ()  # of each kind of `Work`: the most of it that lies between two progress marks
    costs_s: tuple[float, ...] = ()  # of each kind, as timed on this group; none where nobody watches the engine
    quantization: str | None = None
    checks: list[str] = []  # a sentence for each thing that the self-check proved
    stages: tuple[Stage, ...] = ()  # none without a pipeline
    link: Link | None = None  # of an all-reduce, in the stage where it is slowest; None at a tensor-parallel size of 1
    sums: Sums = Sums()
    overlap: Overlap | None = None  # None without a link
    handoff: Link | None = None  # from one stage of a pipeline to the next
    memory: tuple[int, int] | None = None  # the card's used and total bytes, at the end of start-up
    images_off_reason: str | None = None  # one of the fallbacks, if the model's vision tower was left out


class Failed(Struct, frozen=True, tag=True):
    """A rank's last message. "config" is a `ConfigError`, and "peer" the loss of another rank."""

    kind: Literal["config", "out_of_memory", "exception", "wrong_answer", "peer"]
    message: str
    traceback: str = ""
    is_in_a_step: bool = True  # otherwise its cause may be a sequence that no step has held


ToLeader = Submit | Abort | Canary | CanaryPassed | AdapterPart | ImageData
ToRank = ToLeader | Shutdown | Rendezvous
FromRank = Hello | Rendezvous | Loading | Ready | Failed | Planned | StepReport | Fetch | FetchImage
