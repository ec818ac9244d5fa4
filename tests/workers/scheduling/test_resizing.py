"""A restart on a card with less memory free. Sizes are those of Qwen's shapes on 24 GiB cards."""

import pytest
from msgspec.structs import replace

from benchmarks.shapes import SHAPES
from tests.support.sized import GIB, MIB, sizer_for
from tests.support.tiny_models import make_checkpoint
from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig, RestartConfig
from xpuray_worker.device import Device
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.models import read_architecture
from xpuray_worker.models.split import single_stage
from xpuray_worker.protocol.messages import Sampling, Submit
from xpuray_worker.scheduling.cache import Cache
from xpuray_worker.scheduling.resizing import resize_cache
from xpuray_worker.scheduling.sizing import Limits, choose_limits, step_bytes

TOTAL = 24 * GIB
# The shape, and the memory that the weights leave on each of two ranks.
DENSE, HYBRID = ("qwen2.5-32b", 8 * GIB), ("qwen3.5-27b", 9 * GIB)


def start_twice(model, lost_bytes, **settings):
    name, free = model
    architecture, config = read_architecture(SHAPES[name]), EngineConfig(model="m", device="xpu", **settings)
    limits = choose_limits(config, architecture)
    first = sizer_for(config, architecture, limits, [free, free], TOTAL).size(limits)
    poorer = sizer_for(config, architecture, limits, [free, free - lost_bytes], TOTAL)
    second, fallbacks = resize_cache(poorer, limits, first)
    kept = Limits(second.max_model_len, second.max_num_seqs, second.max_num_batched_tokens, second.block_size)
    step = step_bytes(config, architecture, kept, single_stage(architecture.num_layers, 2)[0], 2)
    assert poorer.ranks[1].layout.num_bytes(second.num_slabs) + step <= free - lost_bytes
    assert Cache(second, prefix_caching=False).slabs_alone(second.max_model_len) <= second.num_slabs
    assert model is not HYBRID or second.num_state_slots > second.max_num_seqs
    return first, second, " ".join(fallbacks)


@pytest.mark.parametrize("model", [DENSE, HYBRID])
@pytest.mark.parametrize("max_model_len", [AUTO_LENGTH, 4096])
def test_with_the_same_memory_a_restart_is_the_same(model, max_model_len):
    first, second, fallbacks = start_twice(model, 0, max_model_len=max_model_len)
    assert second == first and not fallbacks


@pytest.mark.parametrize("model", [DENSE, HYBRID])
def test_a_little_less_memory_is_taken_from_the_margin_and_said(model):
    first, second, fallbacks = start_twice(model, 64 * MIB, max_model_len=AUTO_LENGTH)
    assert second == first and "beyond --gpu-memory-utilization" in fallbacks


def test_a_default_context_that_only_just_fitted_comes_back():
    first, second, fallbacks = start_twice((DENSE[0], 9 * GIB), GIB)
    assert second.max_model_len == first.max_model_len == 32768 and "tokens of cache, not" in fallbacks


def test_without_a_margin_a_hybrid_gives_up_steps_and_states_before_context():
    first, second, fallbacks = start_twice(HYBRID, 400 * MIB, max_model_len=AUTO_LENGTH, gpu_memory_utilization=1.0)
    assert second.max_model_len == first.max_model_len and "512 tokens in a step, not 2,048" in fallbacks


@pytest.mark.parametrize("model", [DENSE, HYBRID])
@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 8}, {"enable_prefix_caching": False}])
def test_it_comes_back_whatever_is_lost_and_names_a_shorter_context(model, settings):
    for lost_bytes in range(0, 5 * GIB, 160 * MIB):
        first, second, fallbacks = start_twice(model, lost_bytes, max_model_len=AUTO_LENGTH, **settings)
        assert (second.max_model_len < first.max_model_len) == ("tokens of context" in fallbacks)
        assert second.max_model_len == first.max_model_len or lost_bytes > 1.2 * GIB
    assert second.max_model_len < first.max_model_len


class Card(Device):
    def __init__(self, free_bytes):
        self._free_bytes = free_bytes

    def free_and_total_bytes(self):
        return self._free_bytes, 4 * GIB


def test_an_engine_that_finds_64_mib_less_finishes_a_sequence_as_the_first_would(tmp_path):
    def run(engine, request):
        engine.submit(request)
        tokens = []
        while engine.busy:
            report = engine.step()
            tokens += [token for output in (report.outputs if report else ()) for token in output.token_ids]
        return tokens

    folder = make_checkpoint(tmp_path, max_position_embeddings=1 << 17)
    config = EngineConfig(
        model=str(folder), dtype="float32", max_model_len=AUTO_LENGTH, max_num_seqs=2, kv_offloading_size=0
    )
    first = start_engine(config, device=Card(940 * MIB))
    assert first.capacity.max_model_len < 1 << 17
    request = Submit(1, [1, 2, 3], Sampling(max_tokens=12))
    whole = run(first, request)
    with pytest.raises(ConfigError):
        start_engine(config.replace(max_model_len=first.capacity.max_model_len), device=Card(876 * MIB))
    restart = RestartConfig(**dict(config), earlier=first.capacity)
    second = start_engine(restart, device=Card(876 * MIB))
    assert second.capacity == first.capacity and "less memory" in second.ready.fallbacks[0]
    assert run(second, replace(request, output=whole[:5])) == whole[5:]
