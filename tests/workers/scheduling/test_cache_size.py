import random
import re

import pytest

from benchmarks.shapes import SHAPES
from tests.support.sized import GIB, MIB, sizer_for
from xpuray_kernels.alchemist import MAX_ALLOCATION_BYTES
from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig
from xpuray_worker.models import read_architecture
from xpuray_worker.models.split import single_stage
from xpuray_worker.scheduling.cache import Cache
from xpuray_worker.scheduling.cache_size import CHECKED_TOKENS
from xpuray_worker.scheduling.plan import made_up_pages
from xpuray_worker.scheduling.sizing import choose_limits, fit_allocations

CARD = EngineConfig(model="m", device="xpu")
DENSE, HYBRID = (read_architecture(SHAPES[name]) for name in ("llama-3.1-8b", "qwen3.5-27b"))
MISTRAL = read_architecture(SHAPES["llama-3.1-8b"] | {"architectures": ["MistralForCausalLM"], "sliding_window": 4096})
MIXED = read_architecture(
    SHAPES["qwen2.5-32b"] | {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 16}
)
DENSE_PAGE_BYTES = 32 * 2 * 8 * 128 * 2 * 64


def size(architecture, free_bytes=(12 * GIB,), total_bytes=32 * GIB, **settings):
    config = CARD.replace(**settings)
    limits = choose_limits(config, architecture)
    return sizer_for(config, architecture, limits, free_bytes, total_bytes).size(limits)


def advised(refusal):
    return int(re.search(r"--max-model-len to ([\d,]+\d)", str(refusal.value))[1].replace(",", ""))


def test_the_cache_is_that_of_the_rank_with_the_least_room():
    assert size(DENSE, [12 * GIB, 9 * GIB]) == size(DENSE, [9 * GIB] * 2) != size(DENSE, [12 * GIB] * 2)


def test_a_cache_of_a_given_size_fills_it_but_for_the_spare_page():
    assert size(DENSE, kv_cache_memory_bytes=600 * DENSE_PAGE_BYTES + 1).num_pages == 599


def test_the_cpu_takes_a_tenth_of_the_host_and_no_more_than_the_batch_can_use():
    settings = {"device": "cpu", "block_size": 64, "max_model_len": 256}
    assert size(DENSE, [None], max_num_seqs=4, **settings).num_pages == 16
    assert size(DENSE, [None], 1001 * DENSE_PAGE_BYTES, **settings).num_pages == 99


@pytest.mark.parametrize("model", [DENSE, HYBRID, MIXED], ids=["dense", "hybrid", "mixed"])
@pytest.mark.parametrize("settings", [{"kv_cache_memory_bytes": GIB}, {"num_gpu_blocks_override": 70}, {}])
def test_a_refusal_names_the_context_that_auto_gives_and_one_token_more_is_refused(model, settings):
    with pytest.raises(ConfigError) as refusal:
        size(model, [7 * GIB], **settings)
    longest = size(model, [7 * GIB], max_model_len=AUTO_LENGTH, **settings).max_model_len
    assert advised(refusal) == longest == size(model, [7 * GIB], max_model_len=longest, **settings).max_model_len
    with pytest.raises(ConfigError):
        size(model, [7 * GIB], max_model_len=longest + 1, **settings)


@pytest.mark.parametrize("model", [DENSE, HYBRID, MISTRAL, MIXED], ids=["dense", "hybrid", "window", "mixed"])
def test_a_shorter_context_never_shrinks_the_cache_and_the_longest_sequence_and_the_checks_have_room(model):
    rng = random.Random(0)
    for _ in range(8):
        free, settings = [rng.randrange(8 * GIB, 26 * GIB)], {"max_num_seqs": rng.choice([None, 1, 4, 200])}
        longest = size(model, free, max_model_len=AUTO_LENGTH, **settings).max_model_len
        lengths = [longest, *sorted(rng.sample(range(2, longest), 3), reverse=True), 2]
        capacities = [size(model, free, max_model_len=length, **settings) for length in lengths]
        assert capacities == sorted(capacities, key=lambda each: each.num_slabs)
        for each in capacities:
            cache, has_states = Cache(each, prefix_caching=True), model is HYBRID
            assert cache.slabs_alone(each.max_model_len) + has_states <= each.num_slabs
            for run in made_up_pages(each, [0], min(CHECKED_TOKENS, each.max_model_len)):
                first_slab = (min(run.pages) - 1) // each.groups[run.group].pages_per_slab
                assert len(set(run.pages)) == len(run.pages) and first_slab >= has_states * (each.max_num_seqs + 1)


def test_a_hybrid_runs_as_many_sequences_as_memory_has_states_for():
    most = size(HYBRID, max_model_len=4096)
    assert most.num_slabs - 3 <= most.max_num_seqs < 256
    assert size(HYBRID, max_model_len=4096, max_num_seqs=most.max_num_seqs) == most
    assert size(HYBRID, max_model_len=4096, max_num_seqs=most.max_num_seqs + 1) == most
    assert size(HYBRID, max_model_len=4096, max_num_seqs=7).max_num_seqs == 7


def test_a_window_needs_only_its_own_pages_and_a_step():
    pages = (4096 + 2048) // 64 + 1
    assert size(MISTRAL, num_gpu_blocks_override=pages).max_model_len == 32768
    assert size(MISTRAL, kv_cache_memory_bytes=(pages + 1) * DENSE_PAGE_BYTES).cache_tokens == pages * 64
    with pytest.raises(ConfigError, match=f"need {pages} pages"):
        size(MISTRAL, num_gpu_blocks_override=pages - 1)


@pytest.mark.parametrize("model", [HYBRID, MIXED], ids=["hybrid", "mixed"])
def test_the_pages_of_an_override_can_be_held_in_every_group_beside_the_states(model):
    capacity = size(model, max_model_len=4096, max_num_seqs=5, num_gpu_blocks_override=100)
    cache = Cache(capacity, prefix_caching=True)
    for _ in range(6 * (model is HYBRID)):
        cache.states.pool.allocate()
    assert cache.fits([100] * len(capacity.groups)) and not cache.fits([200] * len(capacity.groups))


def test_on_an_a770_no_plane_reaches_4_gib():
    shallow, config = read_architecture(SHAPES["qwen2.5-32b"] | {"num_hidden_layers": 1}), CARD
    limits = fit_allocations(
        choose_limits(config, shallow), shallow, single_stage(shallow.num_layers), 2, MAX_ALLOCATION_BYTES
    )
    sizer = sizer_for(config, shallow, limits, [15 * GIB], 16 * GIB)
    capacity = sizer.size(limits)
    assert 4 * GIB - 16 * MIB < sizer.ranks[0].layout.plane_bytes(capacity.num_slabs) <= MAX_ALLOCATION_BYTES
    config = config.replace(num_gpu_blocks_override=capacity.num_pages + 1)
    with pytest.raises(ConfigError, match=f"4 GiB in one piece, which allows {capacity.num_pages:,} pages"):
        sizer_for(config, shallow, limits, [15 * GIB], 16 * GIB).size(limits)


@pytest.mark.parametrize("card_gib", [32, 48, 64])
def test_planes_stay_under_4_gib_on_other_intel_cards(card_gib):
    model, config = read_architecture(SHAPES["qwen3.5-35b-a3b"]), CARD.replace(gpu_memory_utilization=1.0)
    limits = choose_limits(config, model)
    sizer = sizer_for(config, model, limits, [(card_gib - 1) * GIB], card_gib * GIB)
    assert sizer.ranks[0].layout.plane_bytes(sizer.size(limits).num_slabs) < 4 * GIB
