"""One replica's figures at one moment, as plain data that can be sent to whichever process answers a scrape."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict, replace

STATES = ("starting", "ready", "degraded", "recovering", "draining", "failed", "stopped", "unreachable")
ON_DEMAND_STATES = (*STATES, "unloaded")
ENDINGS = ("stop", "length", "abort", "error")

_SHORT_S = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75)
_STEP_S = (*_SHORT_S, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0)
_REQUEST_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 15, 20, 30, 40, 60, 120)
_LONG_REQUEST_S = (*_REQUEST_S, 240, 480, 960, 1920, 7680)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_RATIOS = (0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 6, 10)


class Histogram(Struct):
    bounds: tuple[float, ...]
    counts: list[int]  # not cumulative; the last is for what lies beyond every bound
    total: float = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


def _empty(bounds: tuple[float, ...]) -> Callable[[], Histogram]:
    return lambda: Histogram(bounds, [0] * (len(bounds) + 1))


class Traffic(Struct, kw_only=True):
    """What callers' sequences have added up to since the replica started."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_prompt_tokens: int = 0  # as each step ends, and again after a preemption or a fault
    generation_tokens: int = 0
    num_corrupted: int = 0
    num_resumed: int = 0
    num_drafts: int = 0
    num_draft_tokens: int = 0
    accepted_by_position: dict[int, int] = {}  # in the draft, from 0
    saved_tokens: int = 0  # to host memory
    host_queried_tokens: int = 0
    restored_tokens: int = 0
    num_damaged_entries: int = 0
    num_loads: int = 0  # on demand
    num_failed_loads: int = 0
    num_unloads: int = 0
    load_s: float = 0.0
    endings: dict[str, int] = field(default_factory=lambda: dict.fromkeys(ENDINGS, 0))

    first_token_s: Histogram = field(default_factory=_empty(_LONG_REQUEST_S))
    between_tokens_s: Histogram = field(default_factory=_empty(_STEP_S))
    per_token_s: Histogram = field(default_factory=_empty(_STEP_S))
    whole_s: Histogram = field(default_factory=_empty(_LONG_REQUEST_S))
    queue_s: Histogram = field(default_factory=_empty(_LONG_REQUEST_S))
    prefill_s: Histogram = field(default_factory=_empty(_LONG_REQUEST_S))
    decode_s: Histogram = field(default_factory=_empty(_LONG_REQUEST_S))
    inference_s: Histogram = field(default_factory=_empty(_LONG_REQUEST_S))
    prompt_lengths: Histogram = field(default_factory=_empty(_TOKENS))
    output_lengths: Histogram = field(default_factory=_empty(_TOKENS))
    longest_outputs: Histogram = field(default_factory=_empty(_TOKENS))
    step_tokens: Histogram = field(default_factory=_empty(_TOKENS))
    step_s: Histogram = field(default_factory=_empty(_STEP_S))
    step_ratios: Histogram = field(default_factory=_empty(_RATIOS))


class Cache(Struct, frozen=True, kw_only=True):
    """The labels of `cache_config_info`, hence vLLM's names."""

    block_size: int
    num_gpu_blocks: int
    cache_dtype: str
    enable_prefix_caching: bool
    gpu_memory_utilization: float


class Adapters(Struct, frozen=True, kw_only=True):
    num_slots: int
    running: list[str]
    waiting: list[str]


class Prefill(Struct, frozen=True):
    """Of one prompt that is under way, in tokens. Cached ones are done."""

    done: int
    total: int


class Snapshot(Struct, frozen=True, kw_only=True):
    model_name: str
    engine: str = "0"
    state: str
    is_healthy: bool
    has_counts: bool = True  # False where they are unknown, as zeros would make the counters run backwards
    is_on_demand: bool = False
    is_full: bool = False  # it may refuse one more prompt
    num_running: int = 0
    num_waiting: int = 0
    num_used_pages: int = 0
    host_cache_bytes: int = 0  # of all ranks; 0 while there is none
    host_cache_usage: float = 0.0
    num_preemptions: int = 0
    num_restarts: int = 0
    restart_debt: float = 0.0  # recent faults, which lengthen the wait before a restart
    num_fallbacks: int = 0
    incidents: dict[str, int] = {}  # by kind
    cache: Cache | None = None  # until the first group is ready
    adapters: Adapters | None = None  # unless they are switched on
    traffic: Traffic = field(default_factory=Traffic)
    responses: dict[str, dict[int, int]] = {}  # by route and status
    prefills: list[Prefill] = []

    @property
    def cache_usage(self) -> float:
        return self.num_used_pages / self.cache.num_gpu_blocks if self.cache else 0.0

    @property
    def prefix_queries(self) -> int:
        return self.traffic.prompt_tokens if self.cache and self.cache.enable_prefix_caching else 0

    @property
    def prefix_hit_rate(self) -> float | None:
        return self.traffic.cached_tokens / self.prefix_queries if self.prefix_queries else None

    @property
    def num_accepted_tokens(self) -> int:
        return sum(self.traffic.accepted_by_position.values())

    @property
    def acceptance_length(self) -> float | None:
        """The mean number of tokens that a sequence gains in a step with a draft."""
        return 1 + self.num_accepted_tokens / self.traffic.num_drafts if self.traffic.num_drafts else None


def add_counts(old: Snapshot, new: Snapshot) -> Snapshot:
    """`new`, with its counters going on from those of `old`."""
    return replace(
        new,
        num_preemptions=old.num_preemptions + new.num_preemptions,
        num_restarts=old.num_restarts + new.num_restarts,
        incidents=_add(old.incidents, new.incidents),
        responses=_add(old.responses, new.responses),
        cache=new.cache or old.cache,  # the count of prefix queries is zero without one
        traffic=Traffic(**_add(asdict(old.traffic), asdict(new.traffic))),
    )


def _add(one: Any, other: Any) -> Any:
    if isinstance(one, dict):
        return one | {key: _add(one[key], value) if key in one else value for key, value in other.items()}
    if isinstance(one, Histogram):
        counts = [first + second for first, second in zip(one.counts, other.counts, strict=True)]
        return Histogram(one.bounds, counts, one.total + other.total)
    return one + other
