"""Windows, and layers that differ in their caches, on a cache that is far too small. Transformers is the oracle."""

from dataclasses import replace

import pytest
import torch

from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt, randomize, tiny_config
from xpuray_worker.config import EngineConfig
from xpuray_worker.loading import pooling
from xpuray_worker.models import read_architecture
from xpuray_worker.protocol.messages import Sampling
from xpuray_worker.running.storage import Storage

PAGE = 8
SETTINGS = {"dtype": "float32", "block_size": PAGE, "max_num_seqs": 6, "max_num_batched_tokens": 48}
OTHER_LAYER = {"head_dim": 40, "num_key_value_heads": 3}


def scored(max_tokens):
    return Sampling(max_tokens=max_tokens, logprobs=2)


@pytest.fixture(autouse=True)
def _memory_that_is_full_of_nan(monkeypatch):
    """As a slab may seem to a layer after it has held something else."""
    allocate = Storage.__init__

    def spoiled(storage, *arguments):
        allocate(storage, *arguments)
        for plane in storage.planes:
            plane.fill_(255)

    monkeypatch.setattr(Storage, "__init__", spoiled)


@pytest.mark.parametrize("method", ["none", "ngram"])
def test_mistral_goes_far_past_its_window_and_its_cache_with_a_prefix_hit_and_preemption(tmp_path, method):
    folder = make_checkpoint(tmp_path, "mistral", sliding_window=150, max_position_embeddings=1024)
    config = EngineConfig(
        model=str(folder), num_gpu_blocks_override=36, speculative_config={"method": method}, **SETTINGS
    )
    history = random_prompt(700)
    with start_ranks(config) as group:
        assert (group.ready.capacity.cache_tokens, group.ready.capacity.max_model_len) == (288, 1024)
        (first,) = group.generate([history], scored(12))
        (turn,) = group.generate([history + first.token_ids + random_prompt(30, 1)], scored(12))
        crowd = group.generate([random_prompt(3, n) for n in range(1, 3)], scored(160))
    assert group.load.num_preemptions and turn.num_cached_tokens >= 700 - 2 * PAGE
    assert Oracle(folder).worst_error([first, turn, *crowd]) < 1e-3


def mixed_checkpoint(folder):
    """Qwen3 with windows, whose one full layer has other heads. It gives transformers' model."""
    from transformers import AutoModelForCausalLM

    model, other = (
        AutoModelForCausalLM.from_config(tiny_config("qwen3-layer-types", **fields), attn_implementation="eager")
        for fields in ({}, OTHER_LAYER)
    )
    attention = model.model.layers[1].self_attn = other.model.layers[1].self_attn

    def with_own_rotation(_, arguments, named):
        states = named["hidden_states"]
        rotation = other.model.rotary_emb(states, torch.arange(states.shape[1])[None])
        return arguments, named | {"position_embeddings": rotation}

    attention.register_forward_pre_hook(with_own_rotation, with_kwargs=True)
    randomize(model, torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    return model.eval()


def read_mixed(config, pooler):
    own, name = read_architecture(config, pooler), "model.layers.1"
    return replace(own, layers={**own.layers, name: read_architecture({**config, **OTHER_LAYER}).layers[name]})


def use_mixed_layers():
    pooling.read_architecture = read_mixed


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_window_and_full_layers_with_other_heads_share_the_smallest_cache_that_starts(
    tmp_path, monkeypatch, world_size
):
    oracle = Oracle(mixed_checkpoint(tmp_path))
    monkeypatch.setattr(pooling, "read_architecture", read_mixed)
    config = EngineConfig(model=str(tmp_path), kv_cache_memory_bytes=800_000 // world_size, **SETTINGS)
    with start_ranks(config.replace(max_model_len=-1), world_size, use_mixed_layers) as group:
        capacity = group.ready.capacity
        assert [each.window for each in capacity.groups] == [None, 21] and 200 < capacity.max_model_len < 512
        history = random_prompt(capacity.max_model_len - 60)
        (first,) = group.generate([history], scored(12))
        (turn,) = group.generate([history + first.token_ids + random_prompt(8, 1)], scored(40))
        crowd = group.generate([random_prompt(10 * n, n) for n in range(1, 6)], scored(30))
    assert turn.num_cached_tokens >= len(history) - 2 * PAGE
    assert oracle.worst_error([first, turn, *crowd]) < 1e-3


def test_a_hybrid_reuses_slabs_for_pages_and_states_in_turn(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3.5")
    config = EngineConfig(model=str(folder), kv_cache_memory_bytes=400_000, max_model_len=-1, **SETTINGS)
    with start_ranks(config) as group:
        longest = group.ready.capacity.max_model_len
        assert longest < 512
        completions = group.generate([random_prompt(longest - 8)], scored(8))
        completions += group.generate([random_prompt(9 * n, n) for n in range(1, 7)], scored(12))
        completions += group.generate([random_prompt(longest - 8, 9)], scored(8))
    assert Oracle(folder).worst_error(completions) < 1e-3
