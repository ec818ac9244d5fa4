import pytest

from benchmarks.shapes import SHAPES
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.models import read_architecture
from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.sizing import Limits, card_cache_bytes, fit_allocations, graph_buckets

GIB = 2**30
CARD = EngineConfig(model="m", device="cuda")


def test_the_cache_is_what_the_utilization_leaves_after_weights_and_a_step():
    half = CARD.replace(gpu_memory_utilization=0.5)
    assert card_cache_bytes(half, 20 * GIB, 24 * GIB, GIB) == 7 * GIB
    assert card_cache_bytes(half.replace(ranks_per_device=2), 20 * GIB, 24 * GIB, GIB) == 3 * GIB


@pytest.mark.parametrize("max_num_seqs", [1, 3, 8, 100, 256])
def test_buckets_rise_to_the_batch_limit(max_num_seqs):
    buckets = graph_buckets(max_num_seqs)
    assert list(buckets) == sorted(set(buckets)) and buckets[-1] == max_num_seqs


@pytest.mark.parametrize("item_bytes", [2, 4])
def test_a_weight_too_large_for_one_allocation_is_told_of_float16_only_where_that_is_narrower(item_bytes):
    architecture = read_architecture(SHAPES["toy"] | {"hidden_size": 8192, "vocab_size": 300_000})
    with pytest.raises(ConfigError, match="Raise --tensor-parallel-size") as refusal:
        fit_allocations(Limits(64, 4, 64, 16), architecture, single_stage(architecture.num_layers), item_bytes, 4 * GIB)
    assert ("--dtype float16" in str(refusal.value)) == (item_bytes == 4)
