"""How much speculation fits, for Qwen3.5-27B's shape in 4 bits on one card of 32 GiB."""

from dataclasses import replace

import pytest

from benchmarks.shapes import SHAPES
from tests.support.sized import GIB, MIB, ranks_with
from xpuray_worker.config import AUTO_LENGTH, ConfigError, EngineConfig, RestartConfig
from xpuray_worker.models import read_architecture
from xpuray_worker.models.drafters.found import with_precision
from xpuray_worker.models.drafters.mtp import read_mtp
from xpuray_worker.scheduling.cache_size import ONLY_JUST_FITS
from xpuray_worker.scheduling.sizing import choose_limits
from xpuray_worker.scheduling.speculation.fitting import Room

MODEL = replace(read_architecture(SHAPES["qwen3.5-27b"]), num_mtp_layers=1)
STEPS = ["mtp", "text", "none"]


def room_with(free_bytes, earlier=None, **settings):
    config = EngineConfig(model="m", device="xpu", quantization="sym_int4", **settings)
    config = RestartConfig(**dict(config), earlier=earlier) if earlier else config
    limits = choose_limits(config, MODEL)
    return Room(config, MODEL, limits, 2, ranks_with(config, MODEL, limits, [free_bytes], 32 * GIB), 32 * GIB)


def fit_in(room):
    return room.fit(room.config.speculative_config, with_precision(room.config, read_mtp(MODEL), None))


def step_of(fit):
    speculation = fit.capacity.speculation
    return speculation.drafter or "text" if speculation else "none"


@pytest.mark.parametrize(
    "settings", [{}, {"speculative_config": {"method": "mtp"}}, {"max_num_seqs": 4}, {"enable_prefix_caching": False}]
)
def test_whatever_starts_without_speculation_keeps_its_context_and_steps_down_aloud(settings):
    seen = []
    for free_bytes in range(14 * GIB, 6 * GIB, -96 * MIB):
        room = room_with(free_bytes, max_model_len=32768, **settings)
        try:
            room.without_speculation()
        except ConfigError:
            break
        fit = fit_in(room)
        assert fit.capacity.max_model_len == 32768 and len(set(fit.fallbacks) - {ONLY_JUST_FITS}) == STEPS.index(
            step_of(fit)
        )
        seen.append(step_of(fit))
    assert seen == sorted(seen, key=STEPS.index) and set(seen) == set(STEPS)


def test_a_context_that_fits_only_without_snapshots_starts_aloud_and_restarts_the_same():
    longest = room_with(10 * GIB, max_model_len=AUTO_LENGTH).without_speculation().capacity.max_model_len
    first = fit_in(room_with(10 * GIB, max_model_len=longest + 2048))
    second = fit_in(room_with(10 * GIB, first.capacity, max_model_len=longest + 2048))
    assert first.fallbacks[-1] == second.fallbacks[-1] == ONLY_JUST_FITS
    assert first.capacity == second.capacity and not second.losses
    with pytest.raises(ConfigError, match=f"Lower --max-model-len to {longest:,}"):
        fit_in(room_with(10 * GIB, max_model_len=longest + 8192))


def test_the_context_that_is_advised_keeps_the_head():
    (said,) = fit_in(room_with(13 * GIB, max_model_len=96_000)).fallbacks
    advised = int(said.split("--max-model-len to ")[1].split(", ")[0].replace(",", ""))
    assert step_of(fit_in(room_with(13 * GIB, max_model_len=advised))) == "mtp"
    assert step_of(fit_in(room_with(13 * GIB, max_model_len=advised + 64))) == "text"


@pytest.mark.parametrize(
    ("free_gib", "method", "step"), [(13, "auto", "mtp"), (10, "auto", "text"), (10, "mtp", "mtp")]
)
def test_an_automatic_context_gives_only_a_modest_share_to_a_head_that_was_not_named(free_gib, method, step):
    room = room_with(free_gib * GIB, max_model_len=AUTO_LENGTH, speculative_config={"method": method})
    fit = fit_in(room)
    share = fit.capacity.max_model_len / room.without_speculation().capacity.max_model_len
    assert step_of(fit) == step and (share > 2 / 3) == (method == "auto")


@pytest.mark.parametrize("size", [{"kv_cache_memory_bytes": 10 * GIB}, {"num_gpu_blocks_override": 2200}])
def test_a_cache_of_a_given_size_is_not_crowded_out(size):
    settings = {"max_model_len": 4096, "max_num_seqs": 4, **size}
    assert [step_of(fit_in(room_with(free * GIB, **settings))) for free in (16, 13)] == ["mtp", "text"]


@pytest.mark.parametrize("free_gib", [13, 10])
def test_with_the_same_memory_a_restart_is_the_same(free_gib):
    first = fit_in(room_with(free_gib * GIB, max_model_len=AUTO_LENGTH))
    second = fit_in(room_with(free_gib * GIB, first.capacity, max_model_len=AUTO_LENGTH))
    assert second.capacity == first.capacity and len(second.fallbacks) == len(first.fallbacks) and not second.losses


def test_a_restart_with_less_memory_gives_up_the_head_and_text_matches_before_any_context():
    first, seen = fit_in(room_with(13 * GIB, max_model_len=AUTO_LENGTH)).capacity, []
    for free_bytes in range(13 * GIB, 6 * GIB, -96 * MIB):
        fit = fit_in(room_with(free_bytes, first, max_model_len=AUTO_LENGTH))
        assert fit.capacity.max_model_len == first.max_model_len or step_of(fit) == "none"
        assert len(fit.fallbacks) == STEPS.index(step_of(fit))
        seen.append(step_of(fit))
    assert list(dict.fromkeys(seen)) == STEPS and "mtp" not in seen[seen.index("text") :]
    assert fit.capacity.max_model_len < first.max_model_len
