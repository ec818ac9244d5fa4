from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from benchmarks.shapes import SHAPES
from tests.support.built_models import build_rank, storage_sizes
from xpuray.hardware.planning.estimate import estimate
from xpuray.hardware.planning.hardware import PRODUCTS
from xpuray_worker import device as devices
from xpuray_worker.config import EngineConfig
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.engine.capacity import dtype_on, limits_on, measure_room
from xpuray_worker.models import read_architecture
from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.sizing import RUNTIME_BYTES

CONFIG = EngineConfig(model="m", device="xpu")
B60 = PRODUCTS["B60"]


class Threads(Alone):
    def __init__(self, rank, shared, barrier):
        super().__init__()
        self.rank, self.world_size, self._shared, self._barrier = rank, len(shared), shared, barrier

    def all_gather(self, tensor):
        self._shared[self.rank] = tensor
        self._barrier.wait()
        gathered = torch.stack(self._shared)
        self._barrier.wait()
        return gathered


class CountingCard(devices.Device):
    """Its free memory is what the tensors of a built model leave, rounded as torch does on a card."""

    def __init__(self, product, model=None):
        self.kind, self.memory_bytes, self._model = product.kind, product.memory_bytes, model
        self.has_bfloat16 = not product.is_alchemist
        self.max_allocation_bytes = product.max_allocation_bytes

    def free_and_total_bytes(self):
        sizes = [size + (-size % (2 << 20) if size >= 10 << 20 else 0) for size in storage_sizes(self._model)]
        return self.memory_bytes - RUNTIME_BYTES - sum(sizes), self.memory_bytes


def engine_capacity(config, architecture, product, world_size):
    dtype = devices.choose_dtype(config.dtype, architecture.checkpoint_dtype, CountingCard(product))
    shared, barrier = [None] * world_size, Barrier(world_size, timeout=60)
    built = config.replace(max_model_len=max(config.max_model_len, 0) or architecture.max_context)
    models = [build_rank(built, architecture, rank, world_size, dtype, on_meta=True)[0] for rank in range(world_size)]

    split = single_stage(architecture.num_layers, world_size)

    def measure(rank):
        card, collective = CountingCard(product, models[rank]), Threads(rank, shared, barrier)
        limits, _ = limits_on(card, config, architecture, collective, dtype, split)
        room = measure_room(config, architecture, limits, models[rank], card, collective, split)
        return room.fit(config.speculative_config, None).capacity

    with ThreadPoolExecutor(world_size) as pool:
        (capacity,) = set(pool.map(measure, range(world_size)))
    return capacity


@pytest.mark.parametrize(
    ("shape", "card", "world_size", "settings"),
    [
        ("qwen2.5-32b", "B60", 4, {"max_model_len": 32768}),
        ("qwen2.5-32b", "B70", 3, {"max_model_len": 8192, "kv_cache_dtype": "fp8", "gpu_memory_utilization": 0.95}),
        ("llama-3.1-8b", "A770", 2, {"max_model_len": 4096, "block_size": 16}),
        ("llama-3.1-8b", "B60", 1, {"max_model_len": -1}),
        ("llama-2-7b", "B60", 1, {"max_model_len": 2048, "kv_cache_memory_bytes": 3 << 30}),
        ("qwen3.5-27b", "H100", 1, {"max_model_len": 32768, "max_num_seqs": 64}),
    ],
)
def test_the_engine_finds_the_predicted_capacity_on_a_card_that_counts_its_tensors(shape, card, world_size, settings):
    architecture, config = read_architecture(SHAPES[shape]), CONFIG.replace(**settings)
    predicted = estimate(config, architecture, [PRODUCTS[card]] * world_size, 4096)
    assert predicted.capacity == engine_capacity(config, architecture, PRODUCTS[card], world_size)


@pytest.mark.parametrize(("shape", "world_size"), [("llama-3.1-8b", 1), ("qwen3.5-27b", 4)])
def test_the_longest_context_is_the_one_that_auto_gives_and_it_starts_when_asked_for(shape, world_size):
    architecture, config = read_architecture(SHAPES[shape]), CONFIG.replace(gpu_memory_utilization=0.85)

    def planned(max_model_len):
        return estimate(config.replace(max_model_len=max_model_len), architecture, [B60] * world_size, 4096)

    longest = planned(None).longest_context
    assert longest == planned(None).capacity.max_model_len == planned(4096).longest_context < architecture.max_context
    assert planned(longest).capacity.max_model_len == longest and planned(longest).drafts
    refused = planned(architecture.max_context)
    assert f"Lower --max-model-len to {refused.longest_context:,}," in refused.problem


def test_on_two_b70s_a_shorter_context_does_not_shrink_the_cache_of_the_27b():
    architecture, config = read_architecture(SHAPES["qwen3.5-27b"]), CONFIG.replace(quantization="fp8")
    lengths = 262_144, 131_072, 32_768, 4096
    rows = [estimate(config.replace(max_model_len=each), architecture, [PRODUCTS["B70"]] * 2, 4096) for each in lengths]
    assert rows[0].cache_tokens > 262_144 and rows == sorted(rows, key=lambda row: row.cache_tokens)


def test_the_ceiling_is_the_bandwidth_over_the_weights_that_a_rank_reads():
    matrices = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336) + 128256 * 4096
    predicted = estimate(CONFIG, read_architecture(SHAPES["llama-3.1-8b"]), [B60] * 2, 4096)
    assert predicted.tokens_s_ceiling == pytest.approx(456e9 / (2 * matrices / 2), rel=1e-3)


@pytest.mark.parametrize(("request_len", "requests"), [(640, 10), (641, 9), (64, 40)])
def test_concurrent_requests_are_bounded_by_whole_pages_and_by_the_batch(request_len, requests):
    config = CONFIG.replace(max_model_len=1024, max_num_seqs=40, num_gpu_blocks_override=100)
    assert estimate(config, read_architecture(SHAPES["toy"]), [B60], request_len).concurrent_requests == requests


def test_a_cache_that_is_given_more_than_the_card_has_does_not_fit():
    config = CONFIG.replace(kv_cache_memory_bytes=10 << 30)
    predicted = estimate(config, read_architecture(SHAPES["llama-3.1-8b"]), [B60], 4096)
    assert predicted.capacity is None and "which has 22.7" in predicted.problem


@pytest.mark.parametrize("card", ["A770", "B60"])
@pytest.mark.parametrize("stored", [None, "float16", "bfloat16", "float32"])
def test_the_dtype_is_the_one_that_the_engine_chooses(card, stored):
    chosen = devices.choose_dtype("auto", stored, CountingCard(PRODUCTS[card]))
    planned = estimate(CONFIG, read_architecture(SHAPES["toy"] | {"torch_dtype": stored}), [PRODUCTS[card]], 64)
    assert f"torch.{planned.width}" == str(chosen)


@pytest.mark.parametrize(("cards", "width"), [(("B60", "A770"), "float16"), (("B60", "B70"), "bfloat16")])
def test_unlike_cards_all_compute_in_the_one_dtype_that_is_planned(cards, width):
    architecture, products = read_architecture(SHAPES["toy"]), [PRODUCTS[card] for card in cards]
    shared, barrier = [None] * 2, Barrier(2, timeout=60)

    def choose(rank):
        return dtype_on(CountingCard(products[rank]), CONFIG, architecture, Threads(rank, shared, barrier))

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(choose, range(2))) == {getattr(torch, width)}
    assert estimate(CONFIG, architecture, products, 64).width == width
