"""What a model needs of a card: the smallest share at which the planner's estimate starts it. Pure."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from xpuray.config.models import Model
from xpuray.hardware.cards import DeviceChoice
from xpuray.hardware.host_cache import is_host_cache_wanted
from xpuray.hardware.packing.records import Needs
from xpuray.hardware.planning.estimate import Estimate, estimate
from xpuray.hardware.planning.hardware import Product
from xpuray.hardware.planning.survey import ROOMY_REQUESTS, USEFUL_CONTEXT
from xpuray_worker.config import AUTO_LENGTH, ConfigError, DeviceKind, EngineConfig, SpeculativeConfig
from xpuray_worker.dtypes import choose_dtype_name
from xpuray_worker.models import Architecture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.encoder import Encoder
from xpuray_worker.models.pooling import Pooler
from xpuray_worker.models.vision import Tower
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.scheduling.cache_size import HOST_MEMORY_SHARE
from xpuray_worker.scheduling.encoder.limits import check_encoder_config, encoder_capacity, encoder_working_bytes
from xpuray_worker.scheduling.sizing import RUNTIME_BYTES

GRAIN_BYTES = 32 << 20
MAX_SHARE_BYTES = 4 << 40


@dataclass(frozen=True)
class Description:
    """An entry, with what its checkpoint says."""

    model: Model
    body: Architecture | Encoder
    pooler: Pooler | None = None
    speculation: SpeculativeConfig | None = None  # what is left of the entry's, once its drafter has been looked for
    drafter: DrafterArchitecture | None = None
    tower: Tower | None = None


@dataclass(frozen=True)
class Forecast:
    """Of the rank that has the most, within some share."""

    capacity: Capacity
    weight_bytes: int
    working_bytes: int
    cache_bytes: int = 0
    fallbacks: tuple[str, ...] = ()


def device_of(models: Sequence[Model]) -> DeviceChoice:
    """Of the entries that are not on the CPU."""
    named = {model.settings.device for model in models} - {"cpu"}
    if len(kinds := named - {"auto"}) > 1:
        raise ConfigError("The models name both xpu and cuda as their device. One server uses cards of one maker.")
    return next(iter(kinds or named), "cpu")


class Sizing:
    """One model on one kind of device. Where cards differ, it goes by the one that can do least."""

    def __init__(self, description: Description, device: DeviceKind, cards: Sequence[Product]) -> None:
        settings = description.model.settings
        if settings.ranks_per_device > 1:
            raise ConfigError("A model has at most one rank on a card here. Leave ranks_per_device out.")
        self._description, self._settings = description, settings
        self._card = Product("share", None, 0, is_alchemist=any(card.is_alchemist for card in cards))
        self._config = settings.engine_config(device)
        if description.speculation:
            self._config = self._config.replace(speculative_config=description.speculation)

    def needs(self, host_bytes: int) -> Needs:
        """On the CPU, the cache grows to no more of the host's memory than a server's only model would take."""
        model, settings, config = self._description.model, self._settings, self._config
        body, on_cpu, most = self._description.body, config.device == "cpu", None
        if isinstance(body, Encoder):
            own = self.forecast(MAX_SHARE_BYTES)
            used = RUNTIME_BYTES + own.weight_bytes + own.working_bytes
            least = wanted = most = int(used / config.gpu_memory_utilization)
        else:
            least, wanted = self._least_and_wanted(body)
            if self._description.pooler or config.kv_cache_memory_bytes or config.num_gpu_blocks_override:
                most = wanted
            elif on_cpu:
                more = int(HOST_MEMORY_SHARE * host_bytes) // settings.world_size
                gain = self.forecast(wanted + more).cache_bytes - self.forecast(wanted).cache_bytes
                most = wanted + int(max(0, gain) / config.gpu_memory_utilization)
        is_asked_for = bool(config.kv_offloading_size) and not isinstance(body, Encoder)
        may_have_host_cache = is_asked_for or not self._description.pooler
        return Needs(
            model.name,
            least,
            wanted,
            most,
            card_share=model.card_share / config.gpu_memory_utilization if model.card_share and not on_cpu else None,
            stage_size=settings.tensor_parallel_size,
            num_stages=settings.pipeline_parallel_size,
            num_replicas=settings.data_parallel_size,
            on_cpu=on_cpu,
            on_demand=model.on_demand,
            has_host_cache=may_have_host_cache and is_host_cache_wanted(settings, config.device),
        )

    def forecast(self, *share_bytes: int) -> Forecast:
        """With one share for all ranks, or one for each."""
        body, pooler, config = self._description.body, self._description.pooler, self._config
        if isinstance(body, Encoder):
            assert pooler is not None
            check_encoder_config(config, self._settings.world_size)
            has_bfloat16 = not self._card.is_alchemist
            dtype = choose_dtype_name(config.dtype, body.checkpoint_dtype, config.device, has_bfloat16=has_bfloat16)
            size, capacity = 4 if dtype == "float32" else 2, encoder_capacity(config, body, pooler)
            return Forecast(capacity, body.weight_bytes(size), encoder_working_bytes(body, capacity, size))
        row = self._estimate(config.replace(max_model_len=config.max_model_len or body.max_context), body, share_bytes)
        if row.capacity is None:
            raise ConfigError(row.problem)
        return Forecast(row.capacity, row.weight_bytes, row.working_bytes, row.cache_bytes, tuple(row.fallbacks))

    def _least_and_wanted(self, architecture: Architecture) -> tuple[int, int]:
        """The least holds one sequence of the whole context, or with `auto` of a useful one."""
        config, length = self._config, self._config.max_model_len or architecture.max_context
        if length == AUTO_LENGTH:
            length = min(USEFUL_CONTEXT, architecture.max_context)

        @cache
        def at(share_bytes: int) -> Estimate:
            return self._estimate(config.replace(max_model_len=length), architecture, [share_bytes])

        if (best := at(MAX_SHARE_BYTES)).capacity is None:
            raise ConfigError(best.problem)
        num_seqs = min(ROOMY_REQUESTS, best.capacity.max_num_seqs)

        def starts(share_bytes: int) -> bool:
            return at(share_bytes).capacity is not None and at(share_bytes).has_margin

        def lacks_nothing(share_bytes: int) -> bool:
            row = at(share_bytes)
            return bool(row.capacity and row.capacity.max_num_seqs >= num_seqs and row.fallbacks == best.fallbacks)

        least = _smallest(starts, best.weight_bytes + RUNTIME_BYTES)
        wanted = _smallest(lacks_nothing, least)
        if config.kv_cache_memory_bytes or config.num_gpu_blocks_override:  # the estimate then keeps no part free
            return int(least / config.gpu_memory_utilization), int(wanted / config.gpu_memory_utilization)
        return least, wanted

    def _estimate(self, config: EngineConfig, architecture: Architecture, share_bytes: Sequence[int]) -> Estimate:
        shares = list(share_bytes) * (self._settings.world_size // len(share_bytes))
        cards = [replace(self._card, memory_bytes=each) for each in shares]
        return estimate(config, architecture, cards, 1, self._description.drafter, tower=self._description.tower)


def _smallest(is_enough: Callable[[int], bool], start_bytes: int) -> int:
    """It searches upwards, since a very large card gets larger steps, which need more."""
    low, step = start_bytes, GRAIN_BYTES
    if is_enough(low):
        return low
    while low + step < MAX_SHARE_BYTES and not is_enough(low + step):
        low, step = low + step, 4 * step
    sizes = range(low + GRAIN_BYTES, low + step, GRAIN_BYTES)
    return low + GRAIN_BYTES * (1 + bisect_left(sizes, True, key=is_enough))
