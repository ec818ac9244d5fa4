from itertools import combinations, pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xpuray_worker.config import ConfigError
from xpuray_worker.models import read_architecture
from xpuray_worker.models.blocks import Mixture
from xpuray_worker.models.sharding import Shard, apportion


def spans_of(architecture, rank, world_size):
    own = architecture.shard(rank, world_size)
    shares = {name: span for block in architecture.blocks for name, span in block.shares(own).items()}
    mixer, mixtures = architecture.layers["model.layers.0"].mixer, architecture.blocks_of(Mixture)
    return SimpleNamespace(
        heads=shares["query heads"],
        kv_heads=shares["KV heads"],
        mlp=shares.get("MLP columns"),
        vocab=own.aligned(architecture.vocab_size),
        expert_mlp=shares.get("expert columns"),
        shared_mlp=mixtures and mixtures[0].shared.columns(own),
        delta_value_heads=shares.get("delta-net heads"),
        delta_key_heads=mixer.name == "linear_attn" and mixer.heads(own)[1],
    )


def shards(world_size, heads, kv_heads, mlp=27648, vocab=152064):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    architecture = read_architecture({"model_type": "llama", "intermediate_size": mlp, "vocab_size": vocab, **sizes})
    return [spans_of(architecture, rank, world_size) for rank in range(world_size)]


def assert_tiles(spans, size):
    assert all(spans)
    assert (spans[0].start, spans[-1].stop) == (0, size)
    assert all(left.stop == right.start for left, right in pairwise(spans))


def test_forty_query_and_eight_kv_heads_on_three_ranks_are_15_15_10_and_3_3_2():
    assert [(len(each.heads), len(each.kv_heads)) for each in shards(3, 40, 8)] == [(15, 3), (15, 3), (10, 2)]


def test_more_ranks_than_kv_heads_replicate_them_and_split_their_queries():
    held = [(list(each.heads), list(each.kv_heads)) for each in shards(4, 9, 3)]
    assert held == [([0, 1], [0]), ([2], [0]), ([3, 4, 5], [1]), ([6, 7, 8], [2])]


@pytest.mark.parametrize("kv_heads", range(1, 9))
def test_at_every_size_each_query_head_is_held_once_and_beside_its_own_kv_head(kv_heads):
    for group_size in range(1, 8):
        heads = kv_heads * group_size
        for world_size in range(1, heads + 1):
            parts = shards(world_size, heads, kv_heads)
            assert_tiles([each.heads for each in parts], heads)
            for each in parts:
                local_group_size, rest = divmod(len(each.heads), len(each.kv_heads))
                assert rest == 0
                paired = [each.kv_heads[place // local_group_size] for place in range(len(each.heads))]
                assert paired == [head // group_size for head in each.heads]


@given(world_size=st.integers(1, 16), size=st.integers(16, 300) | st.integers(16, 200_000))
def test_mlp_and_vocabulary_are_covered_once_evenly_and_on_aligned_boundaries(world_size, size):
    parts = shards(world_size, 16, 4, mlp=size, vocab=size)
    for spans in ([each.mlp for each in parts], [each.vocab for each in parts]):
        assert_tiles(spans, size)
        assert max(map(len, spans)) - min(map(len, spans)) <= 128
        if size >= 128 * world_size:
            assert all(span.start % 128 == 0 for span in spans)


def test_more_ranks_than_query_heads_are_refused_with_the_size_that_works():
    with pytest.raises(ConfigError, match=r"9 query heads.*--tensor-parallel-size to 9"):
        shards(10, 9, 3)


def hybrid_shards(world_size, **fields):
    architecture = read_architecture({"model_type": "qwen3_5_moe_text", "num_attention_heads": 64, **fields})
    return [spans_of(architecture, rank, world_size) for rank in range(world_size)]


@pytest.mark.parametrize(
    ("width", "parts"),
    [
        (512, [256, 256]),
        (512, [192, 192, 128]),
        (512, [64] * 8),
        (768, [256] * 3),
        (768, [192] * 4),
        (768, [96] * 8),
        (1408, [768, 640]),
        (14336, [4864, 4736, 4736]),
    ],
)
def test_experts_are_split_in_finer_units_only_where_128_would_be_uneven(width, parts):
    held = hybrid_shards(len(parts), moe_intermediate_size=width, shared_expert_intermediate_size=width)
    assert [len(each.expert_mlp) for each in held] == [len(each.shared_mlp) for each in held] == parts


@given(world_size=st.integers(1, 16), width=st.integers(16, 20_000), shared=st.integers(16, 300))
def test_each_column_of_an_expert_is_held_once(world_size, width, shared):
    parts = hybrid_shards(world_size, moe_intermediate_size=width, shared_expert_intermediate_size=shared)
    assert_tiles([each.expert_mlp for each in parts], width)
    assert_tiles([each.shared_mlp for each in parts], shared)
    if width >= 32 * world_size:
        assert all(each.expert_mlp.start % 32 == 0 for each in parts)


@pytest.mark.parametrize(("key_heads", "group_size"), [(16, 3), (16, 2), (2, 3), (3, 1)])
def test_each_delta_value_head_is_held_once_and_beside_its_own_key_head(key_heads, group_size):
    heads = key_heads * group_size
    for world_size in range(1, heads + 1):
        parts = hybrid_shards(world_size, linear_num_key_heads=key_heads, linear_num_value_heads=heads)
        assert_tiles([each.delta_value_heads for each in parts], heads)
        for each in parts:
            local_group_size = len(each.delta_value_heads) // len(each.delta_key_heads)
            paired = [key for key in each.delta_key_heads for _ in range(local_group_size)]
            assert paired == [head // group_size for head in each.delta_value_heads]


WEIGHTS = st.lists(st.integers(1, 50), min_size=1, max_size=5).map(tuple)


@given(weights=WEIGHTS, spare=st.integers(0, 9))
def test_no_other_runs_leave_the_fullest_rank_less_for_its_weight(weights, spare):
    def fullest(bounds):
        return max((stop - start) / weight for (start, stop), weight in zip(bounds, weights, strict=True))

    count = len(weights) + spare
    runs = apportion(count, weights)
    assert_tiles(runs, count)
    others = (pairwise((0, *cuts, count)) for cuts in combinations(range(1, count), len(weights) - 1))
    assert fullest((run.start, run.stop) for run in runs) == min(map(fullest, others))


@given(weights=WEIGHTS, kv_heads=st.integers(1, 8), group_size=st.integers(5, 8), size=st.integers(5, 200_000))
def test_uneven_shards_hold_everything_once_and_each_query_beside_its_kv_head(weights, kv_heads, group_size, size):
    group = Shard(0, len(weights), weights, weights).group
    held = [each.attention_heads(kv_heads * group_size, kv_heads) for each in group]
    assert_tiles([heads for heads, _ in held], kv_heads * group_size)
    for heads, own in held:
        assert [key for key in own for _ in range(len(heads) // len(own))] == [head // group_size for head in heads]
    assert_tiles([each.aligned(size) for each in group], size)
    assert_tiles([each.expert_columns(size) for each in group], size)


def test_parts_that_a_model_lacks_are_empty():
    assert not any(each.mlp for each in hybrid_shards(3))
    for each in shards(3, 40, 8):
        assert not any((each.expert_mlp, each.shared_mlp, each.delta_key_heads, each.delta_value_heads))


def test_more_ranks_than_delta_value_heads_are_refused_with_the_size_that_works():
    with pytest.raises(ConfigError, match=r"4 delta-net value heads.*--tensor-parallel-size to 4"):
        hybrid_shards(5, linear_num_key_heads=2, linear_num_value_heads=4)
