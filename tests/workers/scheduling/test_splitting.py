"""Splits are judged by the engine's own sizing, run on predicted memory."""

import random

import pytest

from benchmarks.shapes import SHAPES
from tests.support.splits import split_of
from tests.support.tiny_models import SHAPE, VARIANTS
from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig, RestartConfig
from xpuray_worker.models import read_architecture
from xpuray_worker.models.drafters.found import with_precision
from xpuray_worker.models.drafters.mtp import read_mtp
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.split import single_stage, stage_of, stages_of
from xpuray_worker.scheduling.cache_size import RankMemory, cache_layouts
from xpuray_worker.scheduling.footprint import footprints
from xpuray_worker.scheduling.sizing import RUNTIME_BYTES, choose_limits
from xpuray_worker.scheduling.speculation.fitting import Room
from xpuray_worker.scheduling.splitting import choose_split

A770, B60, B70 = 15_473 << 20, 23_256 << 20, 31_023 << 20
HYBRID, DENSE = (read_architecture(SHAPES[name]) for name in ("qwen3.5-27b", "qwen2.5-32b"))


def config_for(stages=1, **settings):
    usual = {"device": "xpu", "quantization": "sym_int4", "max_model_len": AUTO_LENGTH}
    return EngineConfig(model="m", pipeline_parallel_size=stages, **usual | settings)


def lengths_of(split):
    return [len(layers) for layers in stages_of(split)]


def fit_of(config, model, cards, split):
    limits = choose_limits(config, model, min(cards))
    layouts = cache_layouts(config, [model], limits, 2, split, max(cards))
    weights = footprints(config, model, read_scheme(None, config.quantization), split, 2)
    held = [own.weight_bytes + own.rounding_bytes + own.position_bytes * limits.max_model_len for own in weights]
    free = [card - RUNTIME_BYTES - own for card, own in zip(cards, held, strict=True)]
    room, mtp = (
        Room(config, model, limits, 2, list(map(RankMemory, split, layouts, cards, free)), min(cards)),
        read_mtp(model),
    )
    return room.fit(config.speculative_config, mtp and with_precision(config, mtp, None))


@pytest.mark.parametrize(("stages", "lengths"), [(1, [64]), (2, [32, 32]), (3, [22, 21, 21]), (5, [13] * 4 + [12])])
def test_on_the_cpu_stages_are_equal_and_spare_layers_avoid_the_last(stages, lengths):
    assert lengths_of(choose_split(config_for(stages, device="cpu"), HYBRID, [0] * 2 * stages)) == lengths


def test_the_operators_partition_stands_whatever_the_cards():
    assert lengths_of(choose_split(config_for(2, layer_partition=(1, 63)), HYBRID, [A770, B70])) == [1, 63]


@pytest.mark.parametrize(
    ("stages", "partition", "message"),
    [
        (2, (20, 20, 24), "VLLM_PP_LAYER_PARTITION has 3 numbers, and --pipeline-parallel-size is 2.*32,32"),
        (2, (32, 31), "VLLM_PP_LAYER_PARTITION adds up to 63 layers, and this model has 64"),
        (2, (64, 0), "VLLM_PP_LAYER_PARTITION leaves a stage without a layer"),
        (2, (65, -1), "VLLM_PP_LAYER_PARTITION leaves a stage without a layer"),
        (65, None, "too few for 65 stages. Lower --pipeline-parallel-size to 64"),
    ],
)
def test_stages_that_cannot_be_are_refused_with_the_way_out(stages, partition, message):
    with pytest.raises(ConfigError, match=message):
        choose_split(config_for(stages, layer_partition=partition), HYBRID, [B60] * stages)


def test_layers_leave_the_last_of_equal_cards_only_as_far_as_the_context_needs():
    cards, lasts = [B60, B60], []
    for context in (65_536, 160_000, 200_000):
        config = config_for(2, max_model_len=context)
        split = choose_split(config, HYBRID, cards)
        fit = fit_of(config, HYBRID, cards, split)
        assert fit.found and not fit.fallbacks and fit.capacity.num_stages == 2
        lasts.append(lengths_of(split)[1])
    assert 32 == lasts[0] > lasts[1] > lasts[2]
    with pytest.raises(ConfigError, match="200,000 tokens need"):
        fit_of(config, HYBRID, cards, split_of([32, 32]))


def test_a_hybrid_is_cut_where_the_last_stage_has_one_attention_layer_less_at_the_same_pace():
    config, cards = config_for(3, max_model_len=32_768), [B60] * 3
    split = choose_split(config, HYBRID, cards)
    assert lengths_of(split) == [22, 22, 20]
    chosen, equal = (fit_of(config, HYBRID, cards, each).capacity for each in (split, split_of([22, 21, 21])))
    assert chosen.cache_tokens > 1.1 * equal.cache_tokens


def test_a_larger_card_takes_more_layers_but_fewer_if_it_also_holds_the_vocabulary():
    config = config_for(2, max_model_len=4096)
    assert lengths_of(choose_split(config, DENSE, [A770, B70]))[0] in (43, 44)  # two thirds of the memory
    assert 32 < lengths_of(choose_split(config, DENSE, [B70, A770]))[1] < 43


@pytest.mark.parametrize(("model", "cards"), [(HYBRID, [B60, B60]), (HYBRID, [B60, B70]), (DENSE, [A770, B60])])
def test_a_context_that_cannot_fit_gets_nearly_the_most_cache_of_any_cut(model, cards):
    config = config_for(2, quantization="fp8") if model is HYBRID else config_for(2, gpu_memory_utilization=0.7)
    split = choose_split(config, model, cards)
    first, chosen = lengths_of(split)[0], fit_of(config, model, cards, split)
    assert chosen.capacity.max_model_len < model.max_context
    for length in (first - 2, first - 1, first + 1, first + 2):
        other = fit_of(config, model, cards, split_of([length, 64 - length]))
        assert (
            bool(other.found) < bool(chosen.found) or other.capacity.cache_tokens < 1.1 * chosen.capacity.cache_tokens
        )


@pytest.mark.parametrize(
    ("model", "cards", "gain"),
    [
        (HYBRID, [B70, B60], 1.1),
        (HYBRID, [B60, B60, B70], 1.5),
        (HYBRID, [B70, A770], 3),
        (DENSE, [B70, B60, B60], 1.15),
    ],
)
def test_shards_in_proportion_to_memory_hold_more_cache_than_equal_ones(model, cards, gain):
    config = config_for()
    splits = choose_split(config, model, cards), single_stage(64, len(cards))
    chosen, equal = (fit_of(config, model, cards, each).capacity for each in splits)
    assert chosen.cache_tokens > gain * equal.cache_tokens


@pytest.mark.parametrize(
    "cards", [[B70, B70 - (700 << 20)], [B70, B60, B60]], ids=["nearly one size", "the spare KV head is in place"]
)
def test_shards_stay_equal_where_uneven_ones_gain_nothing(cards):
    assert choose_split(config_for(), HYBRID, cards) == single_stage(64, len(cards))


def test_no_plane_of_a_stage_with_few_layers_reaches_4_gib_on_an_intel_card():
    model, cards = read_architecture(SHAPES["qwen3.5-27b"] | {"num_hidden_layers": 8, "layer_types": None}), [B70] * 2
    fit = fit_of(config_for(2), model, cards, split_of([4, 4]))
    assert 3 << 30 < max(each.plane_bytes(fit.capacity.num_slabs) for each in fit.layouts) < 4 << 30


@pytest.mark.parametrize("seed", range(30))
def test_every_layer_has_one_stage_and_one_whole_group_of_shards_and_a_restart_agrees(seed):
    rng = random.Random(seed)
    model = read_architecture(SHAPE | rng.choice(list(VARIANTS.values())) | {"mtp_num_hidden_layers": seed % 2})
    stages, size = rng.randint(1, model.num_layers), rng.randint(1, 4)
    cards = rng.choices([1 << 30, A770, B60, B70], k=stages * size)
    config = config_for(stages, max_model_len=rng.choice([None, AUTO_LENGTH, 64]))
    split = choose_split(config, model, cards)
    assert all(stages_of(split)) and [layer for run in stages_of(split) for layer in run] == [*range(model.num_layers)]
    assert [part.stage for part in split] == [stage_of(rank, len(cards), stages) for rank in range(len(cards))]
    shards = [Shard(0, size, *split[first].shard[2:]) for first in range(0, len(cards), size)]
    assert split == split_of(lengths_of(split), shards[::-1])
    earlier = fit_of(config, model, [B70] * len(cards), split).capacity
    assert choose_split(RestartConfig(**dict(config), earlier=earlier), model, cards) == split
