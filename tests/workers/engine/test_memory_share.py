import gc

import pytest

from benchmarks.shapes import RANDOM_WEIGHTS, write_shape
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.scheduling.sizing import SLACK_BYTES

MIB = 1 << 20
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # of the toy: layers, keys and values, heads, head size, float32


def test_the_cache_takes_what_a_share_leaves_and_too_small_a_share_is_refused(tmp_path):
    config = EngineConfig(model=write_shape("toy", tmp_path), gpu_memory_utilization=1, **RANDOM_WEIGHTS)

    def cache_bytes(spare_bytes):
        gc.collect()
        device = Device()
        device.keep_within(1 << 40, 0)
        free, total = device.free_and_total_bytes()
        engine = start_engine(config.replace(memory_share_bytes=total - free + spare_bytes))
        engine.close()
        return engine.capacity.cache_tokens * TOKEN_BYTES

    small = cache_bytes(700 * MIB)
    assert small < 700 * MIB - SLACK_BYTES
    assert cache_bytes(900 * MIB) - small == pytest.approx(200 * MIB, rel=0.25)
    with pytest.raises(ConfigError, match="is free for it"):
        cache_bytes(100 * MIB)
