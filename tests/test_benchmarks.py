import math
import socket
from dataclasses import replace

import pytest

from benchmarks import agent, embeddings, scaling, scaling_model, scheduling
from benchmarks.server import serving
from benchmarks.shapes import SHAPES
from tests.support.devices import CardLike
from tests.support.ranks import one_thread
from xpuray.hardware.planning.links import Interconnect
from xpuray_worker.engine import loop
from xpuray_worker.protocol.messages import Link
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


def test_the_scaling_model_charges_a_link_and_a_bubble_as_they_work_out_by_hand():
    link = Interconnect(Link(1e-3, 1e6))
    sums = {"layer_calls": 10, "layer_bytes": 10_000, "sampling_calls": 1, "sampling_bytes": 0}  # 21 ms
    rank = {"shape": "toy", "tp": 2, "prompt": 100, "chunks_ms": [40, 39], "prefill": sums, "decode": sums}
    rank |= {"decode_ms": 4, "decode_eager_ms": 29}
    assert scaling_model.tensor_parallel(rank, link, is_release=False) == pytest.approx((40, 1000))
    assert scaling_model.tensor_parallel(rank, replace(link, can_record=False), is_release=False)[0] == pytest.approx(
        20
    )
    assert scaling_model.tensor_parallel(rank, link, is_release=True)[0] == pytest.approx(1000 / 26.52)

    # In each of two layers the link works for 8 ms on end. Beside it, 1 ms of compute comes before each of 3 starts.
    halves = {"prefill": {"started_calls": 8, "started_bytes": 8000}, "gaps_ms": [5, 1, 0, 1, 0, 1, 0, 0]}
    assert scaling_model.waits_s(halves, link.all_reduce) == pytest.approx(2 * 5e-3)

    first = {"shape": "toy", "layers": [2, 4, 1], "prompt": 30, "chunk": 10, "chunks_ms": [9] * 3, "decode_alone_ms": 2}
    last = {"chunks_ms": [5] * 3, "decode_alone_ms": 1}
    speed = scaling_model.pipeline(first, last, Link(1e-3, math.inf))
    assert speed == pytest.approx((100, 30 / (3e-3 + 9e-3 + 3 * 18e-3 + 5e-3)))


@pytest.mark.slow
def test_the_scaling_benchmark_measures_every_layout_and_its_tables_come_again_from_its_output(
    monkeypatch, capsys, tmp_path
):
    monkeypatch.setitem(SHAPES, "tiny", TINY_HYBRID | {"num_hidden_layers": 4, "linear_num_key_heads": 2})
    flags = "--shapes tiny --cards 2 --prompt 128 --chunk 64 --runs 1 --device cpu"
    status, output = scaling.main(flags.split()), capsys.readouterr().out
    assert status == 0, output
    assert [line.split(" | ")[:2] for line in output.splitlines()[-4:]] == [
        ["| 1 card", "any"], ["| TP 2", "p2p"], ["| TP 2", "host"], ["| PP 2", "any"]
    ]  # fmt: skip
    assert '"decode":{"layer_calls":9,"layer_bytes":4608,"sampling_calls":1,"sampling_bytes":16}' in output
    (saved := tmp_path / "output").write_text(output)
    scaling.main(["--from", str(saved)])
    assert output.endswith(capsys.readouterr().out)


def test_the_embeddings_benchmark_gives_both_sides_the_same_model_and_texts(tmp_path):
    words = ["toy", "--texts", "40", "--device", "cpu", "--baseline", "transformers", "--only", "offline"]
    with one_thread():
        start, baseline, offline = embeddings.measure(embeddings.parse(words), tmp_path)
    assert start["tokens"] > 40 * 20 and baseline["way"] == "transformers"
    assert offline["largest_error"] < 1e-5 and offline["times_transformers"] > 0
