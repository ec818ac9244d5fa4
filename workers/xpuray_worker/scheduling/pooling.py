"""A decoder that pools: each sequence is a prompt, and its last chunk is answered with a vector in place of a token."""

from msgspec.structs import replace

from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.models.pooling import Pooler
from xpuray_worker.protocol.messages import CANARY_ID, Canary, Capacity, Output
from xpuray_worker.scheduling.cache_size import SNAPSHOTS, slabs_for_pages
from xpuray_worker.scheduling.canary import CanarySteps
from xpuray_worker.scheduling.plan import StepResult
from xpuray_worker.scheduling.scheduler import Scheduler
from xpuray_worker.scheduling.sequence import Sequence

NOT_FINITE = "The model's result for this input was not finite. In float16, try --dtype bfloat16 or float32."


def without_generation(config: EngineConfig) -> EngineConfig:
    """Graphs and drafts are for decodes, and the cache in host memory is for conversations."""
    return config.replace(
        enforce_eager=True,
        speculative_config=SpeculativeConfig(method="none"),
        language_model_only=True,
        kv_offloading_size=config.kv_offloading_size or 0,
    )


def pooling_capacity(capacity: Capacity, config: EngineConfig, pooler: Pooler) -> Capacity:
    """An input holds its pages only while it is computed. So by default the cache is for one context, or two steps."""
    capacity = replace(capacity, pooled_size=pooler.size)
    if config.kv_cache_memory_bytes or config.num_gpu_blocks_override:
        return capacity
    in_flight = 2 * capacity.max_num_batched_tokens + capacity.max_num_seqs * capacity.block_size
    has_states = bool(capacity.num_state_slots)
    states = has_states * (capacity.max_num_seqs + SNAPSHOTS)
    count = min(capacity.num_slabs, slabs_for_pages(capacity, max(capacity.max_model_len, in_flight)) + states)
    return replace(capacity, num_pages=count * capacity.groups[0].pages_per_slab, num_state_slots=count * has_states)


class PoolingScheduler(Scheduler):
    def ask_canary(self, request: Canary) -> None:
        super().ask_canary(request)
        self._canary = _PooledCanary(self._capacity)

    def _accept(self, sequence: Sequence, first: int, count: int, result: StepResult) -> Output:
        return _answer(super()._accept(sequence, first, count, result), result, first)


class _PooledCanary(CanarySteps):
    def __init__(self, capacity: Capacity) -> None:
        super().__init__(Canary(), capacity)
        self._num_tokens = 1

    def retire(self, result: StepResult) -> Output:
        return _answer(Output(CANARY_ID, []), result, 0)


def _answer(output: Output, result: StepResult, place: int) -> Output:
    if result.token_ids[place] < 0:
        return replace(output, finish_reason="error", error=NOT_FINITE, error_kind="not_finite")
    return replace(output, token_ids=[], finish_reason="stop", pooled=result.pooled[place])
