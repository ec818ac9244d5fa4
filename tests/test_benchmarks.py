import socket

import pytest

from benchmarks import agent, scheduling
from benchmarks.server import serving
from benchmarks.shapes import SHAPES
from tests.support.devices import CardLike
from tests.support.ranks import one_thread
from xpuray_worker.engine import loop
from xpuray_worker.running.drafters.mtp import MTPDrafter

TINY_HYBRID = SHAPES["qwen3.5-27b"] | {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "vocab_size": 4096,
}


def test_the_agent_benchmark_scripts_acceptance_under_graphs_and_rests_the_drafter_when_plain(monkeypatch, tmp_path):
    monkeypatch.setitem(SHAPES, "tiny", TINY_HYBRID)
    monkeypatch.setattr(loop, "open_device", lambda *_: CardLike())
    settings = '{"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 200}'
    sizes = "--streams 2 --contexts 64 --prompt 16 --output 16 --only scripted grammar plain copying"
    with one_thread():
        figures = agent.measure(agent.parse(["tiny", *sizes.split(), "--settings", settings]), tmp_path)
        start, scripted, grammar = next(figures), next(figures), next(figures)
        monkeypatch.setattr(MTPDrafter, "observe", lambda *_: pytest.fail("The drafter worked in a plain run"))
        plain, copying = figures
    assert start["fallbacks"] == []
    assert scripted["acceptance"] == grammar["acceptance"] == "scripted"
    assert scripted["acceptance_length"] == 3.2
    assert grammar["acceptance_length"] > 2
    assert plain["speculation"] == "off" and "token_ms" in plain
    assert min(copying["steps"]) > 0 and copying["copied_gb_s"] > 0


def test_the_agent_benchmark_refuses_a_token_time_from_runs_with_other_cached_tokens(tmp_path, monkeypatch):
    def forgetting(self, prompts, output, **request):
        if output == 1:
            self.switch.engine.reset()
        return run_ms(self, prompts, output, **request)

    run_ms = agent.Workloads._run_ms
    monkeypatch.setattr(agent.Workloads, "_run_ms", forgetting)
    settings = '{"device": "cpu", "speculative_config": {"method": "none"}}'
    sizes = "--streams 1 --contexts 64 --prompt 40 --output 2 --only plain"
    with one_thread():
        _, plain = agent.measure(agent.parse(["toy", *sizes.split(), "--settings", settings]), tmp_path)
    assert "token_ms" not in plain and "32 and 0" in plain["refused"]


def test_the_scheduling_benchmark_drives_the_engine(monkeypatch):
    monkeypatch.setattr(scheduling, "RUNNING", 4)
    monkeypatch.setattr(scheduling, "STEPS", 8)
    with one_thread():
        figures = scheduling.step_us(scheduling.FreeGraphs(), requests=6, context=64)
    assert figures["whole_step_us"] > figures["plan_us"] > 0


def test_a_benchmark_does_not_take_another_server_for_its_own():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(SystemExit, match="Give another --port"), serving(["model"], port):
            pass
