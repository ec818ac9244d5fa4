"""What only a model with linear attention has: state slots and their snapshots. Transformers is the oracle."""

import pytest
import torch
from msgspec.structs import replace

from tests.support.devices import CardLike
from tests.support.oracle import Oracle
from tests.support.ranks import start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray_worker.config import EngineConfig
from xpuray_worker.protocol.messages import Sampling

PAGE = 16
SCORED = Sampling(max_tokens=40, logprobs=2)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3.5-moe", max_position_embeddings=4096)
    return EngineConfig(model=str(folder), dtype="float32", block_size=PAGE, max_num_seqs=4)


@pytest.fixture(scope="module")
def oracle(config):
    return Oracle(config.model)


def test_a_second_turn_of_a_long_conversation_computes_only_about_the_new_tokens(config, oracle):
    history = random_prompt(2000)
    with start_ranks(config) as group:
        (first,) = group.generate([history], SCORED)
        turns = [history + first.token_ids + random_prompt(30, 1), history[:-4] + random_prompt(30, 2)]
        kept, dropped = group.generate(turns, SCORED)
    computed = [len(each.request.prompt) - each.num_cached_tokens for each in (kept, dropped)]
    print(f"of about 2,000 tokens with 30 new, computed: {computed}")
    assert computed[0] <= 30 + PAGE and computed[1] <= 30 + PAGE + 8
    assert oracle.worst_error([first, kept, dropped]) < 1e-3


def test_graphs_and_two_steps_in_flight_keep_each_sequence_its_own_state(config, oracle, monkeypatch):
    device = CardLike()
    monkeypatch.setattr("xpuray_worker.engine.loop.open_device", lambda *_: device)
    prompts = [random_prompt(length, length) for length in (1, 2, 30, 70, 9, 33)]
    with start_ranks(config.replace(max_model_len=256)) as group:
        assert group.ready.capacity.graph_buckets == (1, 2, 4), group.ready.fallbacks
        device.replays = 0
        completions = group.generate(prompts, [replace(SCORED, max_tokens=10 + 5 * n) for n in range(6)])
        later = group.generate([each.request.prompt + each.token_ids for each in completions[-2:]], SCORED)
    assert device.replays > 40 and all(each.num_cached_tokens for each in later)
    assert oracle.worst_error(completions + later) < 1e-3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_triton_under_real_graphs_matches_transformers(config, oracle):
    device = torch.accelerator.current_accelerator().type
    settings = {"max_model_len": 256, "max_num_batched_tokens": 100, "num_gpu_blocks_override": 100}
    with start_ranks(config.replace(device=device, kernels="triton", **settings)) as group:
        assert group.ready.capacity.graph_buckets, group.ready.fallbacks
        completions = group.generate([random_prompt(length, length) for length in (1, 30, 150)], SCORED)
        completions += group.generate([random_prompt(150, 150) + [5] * 9], SCORED)
    assert completions[-1].num_cached_tokens and oracle.worst_error(completions) < 1e-3


def test_states_that_do_not_fit_lower_the_batch_aloud(config, monkeypatch):
    monkeypatch.setattr("xpuray_worker.engine.capacity.host_memory_bytes", lambda: 10 << 20)
    with start_ranks(config.replace(max_model_len=64, max_num_seqs=200)) as group:
        capacity = group.ready.capacity
        assert capacity.num_slabs - 6 < capacity.max_num_seqs < min(200, capacity.num_slabs - 1)
        assert any("sequences can run at once" in each for each in group.ready.fallbacks)
