"""Whether the vision tower fits, for Qwen3.5-27B's shape in 4 bits on one card of 32 GiB."""

import re

import pytest

from tests.support.sized import GIB, MIB
from tests.workers.scheduling.speculation.test_fitting import fit_in, room_with, step_of
from xpuray_worker.config import AUTO_LENGTH, ConfigError
from xpuray_worker.models.vision import read_tower
from xpuray_worker.scheduling.images.fitting import fit_tower

TOWER = read_tower({"model_type": "qwen3_5", "text_config": {}, "vision_config": {"out_hidden_size": 5120}})


def seeing(room):
    return fit_tower(room, fit_in(room), TOWER)


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 4}, {"num_gpu_blocks_override": 600, "max_num_seqs": 4}])
def test_the_tower_takes_its_memory_from_the_cache_and_never_from_the_context_or_the_drafts(settings):
    outcomes = []
    for free_bytes in range(16 * GIB, 4 * GIB, -256 * MIB):
        room = room_with(free_bytes, max_model_len=32768, **settings)
        try:
            before = fit_in(room)
        except ConfigError:
            break
        try:
            fit = fit_tower(room, before, TOWER)
        except ConfigError as error:
            outcomes.append(False)
            assert "do not fit beside a context of 32,768 tokens" in str(error)
            continue
        outcomes.append(True)
        assert (fit.capacity.max_model_len, fit.capacity.max_image_tokens) == (32768, 2048)
        assert step_of(fit) == step_of(before) and fit.capacity.max_num_seqs >= before.capacity.max_num_seqs / (
            1 if settings else 2
        )
        assert fit.capacity.speculation is None or fit.capacity.speculation.max_rows <= fit.capacity.max_num_seqs
        if fit.capacity.max_num_seqs == before.capacity.max_num_seqs and "num_gpu_blocks_override" not in settings:
            assert fit.layouts[0].num_bytes(before.capacity.num_slabs - fit.capacity.num_slabs) > TOWER.weight_bytes(2)
    assert outcomes[0] and not outcomes[-1]


def test_an_automatic_context_is_kept_and_the_advice_makes_room():
    with pytest.raises(ConfigError, match="Lower --max-model-len") as refusal:
        seeing(room_with(14 * GIB, max_model_len=AUTO_LENGTH, max_num_seqs=4))
    length = int(re.search(r"--max-model-len to ([\d,]+),", str(refusal.value))[1].replace(",", ""))
    assert seeing(room_with(14 * GIB, max_model_len=length, max_num_seqs=4)).capacity.max_image_tokens


def test_a_restart_with_a_little_less_memory_keeps_the_tower_for_the_open_streams():
    settings = {"max_model_len": 65536, "max_num_seqs": 4, "speculative_config": {"method": "none"}}
    for free_bytes in range(10 * GIB, 16 * GIB, 64 * MIB):
        try:
            first = seeing(room_with(free_bytes, **settings)).capacity
            break
        except ConfigError:
            continue
    assert seeing(room_with(free_bytes, first, **settings)).capacity == first
    assert seeing(room_with(free_bytes - 256 * MIB, first, **settings)).capacity.max_model_len == 65536


def test_max_pixels_sets_the_largest_image():
    room = room_with(20 * GIB, max_model_len=32768, mm_processor_kwargs={"max_pixels": 2560 * 1440})
    assert seeing(room).capacity.max_image_tokens == 3600
