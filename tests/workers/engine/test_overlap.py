"""Prefill in halves gives what transformers and PEFT give, and is used only where it has gained and passed."""

from functools import partial

import pytest
import torch
from msgspec.structs import replace

from tests.support.adapters import AdapterOracle, make_adapter
from tests.support.graph_ranks import with_graphs
from tests.support.oracle import Oracle
from tests.support.planted import fake_arc
from tests.support.ranks import needs_oneccl, one_thread, start_ranks
from tests.support.scripted_link import ScriptedLink, start_over
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray.config.settings import parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray_worker.config import EngineConfig, SpeculativeConfig
from xpuray_worker.distributed.torch_collective import TorchCollective
from xpuray_worker.engine import overlap_choice
from xpuray_worker.engine.step_costs import timed_plan
from xpuray_worker.layers import model
from xpuray_worker.models.drafters import FINAL_HIDDEN
from xpuray_worker.protocol.messages import Overlap, Sampling
from xpuray_worker.scheduling import plan

slow = pytest.mark.slow
PROMPTS = [random_prompt(length, length) for length in (3, 100, 41, 330)]
UNSCORED = Sampling(max_tokens=5, logprobs=2)
LIMITS = {"dtype": "float32", "kernels": "reference", "max_model_len": 400, "max_num_seqs": 4}
PLAIN = {"speculative_config": SpeculativeConfig(method="none"), **LIMITS}


def overlapping(log, prepare=lambda: None):
    """From two tokens on. The size of each such pass is noted in `log`."""
    forward_in_halves = model.forward_in_halves

    def noting(layers, residual, *rest):
        with log.open("a") as file:
            print(len(residual), file=file)
        return forward_in_halves(layers, residual, *rest)

    prepare()
    model.forward_in_halves = noting
    overlap_choice._obstacle = lambda *_: None
    overlap_choice._time = lambda *_: Overlap(min_tokens=2)


@pytest.mark.parametrize(
    ("variant", "stages", "tp", "library"),
    [
        ("qwen3.5-moe", 1, 2, "gloo"),
        pytest.param("qwen3.5-moe", 1, 3, "gloo", marks=slow),
        pytest.param("llama-biases-tied", 1, 3, "gloo", marks=slow),
        pytest.param("gemma3", 1, 3, "gloo", marks=slow),
        pytest.param("gemma4", 1, 2, "graphs", marks=slow),
        pytest.param("gemma4-moe", 1, 3, "gloo", marks=slow),
        pytest.param("gemma4-moe", 2, 2, "gloo", marks=slow),
        pytest.param("gpt-oss", 1, 2, "gloo", marks=slow),
        pytest.param("qwen2", 1, 2, "oneccl", marks=[slow, needs_oneccl]),
        pytest.param("qwen2-moe", 1, 2, "graphs", marks=slow),
        pytest.param("qwen3.5-published", 1, 2, "xccl", marks=slow),
        pytest.param("qwen3.5-published", 2, 2, "gloo", marks=slow),
    ],
)
def test_real_ranks_match_transformers_and_peft(tmp_path, variant, stages, tp, library):
    base, log = make_checkpoint(tmp_path / "base", variant), tmp_path / "log"
    adapter = make_adapter(
        tmp_path / "a", base, target_modules=["q_proj", "o_proj", *["down_proj"] * ("moe" not in variant)]
    )
    lora = {"enable_lora": True, "max_lora_rank": 8}
    collective = {"graphs": "gloo", "xccl": "auto"}.get(library, library)
    config = EngineConfig(
        model=str(base),
        max_num_batched_tokens=300,
        pipeline_parallel_size=stages,
        collective=collective,
        **lora,
        **LIMITS,
    )
    prepare = {"graphs": [with_graphs], "xccl": [fake_arc.install]}.get(library, [])
    if prepare:
        prepare = [partial(with_short_graphs, *prepare)]
    with start_ranks(config, stages * tp, partial(overlapping, log, *prepare)) as group:
        ready = group.ready
        log.unlink()
        settings = parse_settings({"model": str(base), "lora_modules": {"a": adapter}, **lora})
        registry = AdapterRegistry(settings, group.spool)
        adapted = replace(UNSCORED, adapter=registry.find("a").adapter.digest)
        completions = group.generate(PROMPTS, [UNSCORED, adapted, replace(UNSCORED, prompt_logprobs=1), UNSCORED])
        completions += group.generate([PROMPTS[3]], adapted)
    assert not ready.fallbacks and any(proof.startswith("Prefill in halves agrees") for proof in ready.checks)
    assert max(map(int, log.read_text().split())) > (100 if stages == 1 else 64)  # a pipeline cuts prompts finer
    assert Oracle(base).worst_error([completions[index] for index in (0, 2, 3)]) < 1e-3
    assert AdapterOracle(base, adapter).worst_error(completions[1::3]) < 1e-3
    assert ready.link.latency_s > 0 and ready.sums.count == 7 and (ready.handoff is not None) == (stages > 1)


def with_short_graphs(prepare):
    prepare()
    plan.MAX_TURN_TOKENS = 32


def spoil_started_sums_of_rank_1():
    start = TorchCollective.start_all_reduce
    TorchCollective.start_all_reduce = lambda self, tensor: start(self, tensor.roll(self.rank, 0))


@slow
def test_wrong_started_sums_leave_the_group_right_and_say_so(tmp_path):
    config = EngineConfig(model=str(make_checkpoint(tmp_path)), collective="gloo", **PLAIN)
    with start_ranks(config, 2, partial(overlapping, tmp_path / "log", spoil_started_sums_of_rank_1)) as group:
        [fallback] = group.ready.fallbacks
        assert "got other results" in fallback and group.ready.overlap.min_tokens is None
        assert Oracle(tmp_path).worst_error(group.generate(PROMPTS, UNSCORED)) < 1e-3


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3.5")
    with one_thread():
        yield EngineConfig(model=str(folder), max_num_batched_tokens=64, **PLAIN)


def script_speedups(monkeypatch, speedups):
    monkeypatch.setattr(overlap_choice, "_MIN_TOKENS", 16)
    monkeypatch.setattr(overlap_choice._Trial, "speedup", lambda _, size: speedups[size])


@pytest.mark.parametrize(
    ("speedups", "min_tokens"), [({64: 1.02}, None), ({64: 1.3, 32: 0.9}, 64), ({64: 1.3, 32: 1.2, 16: 1.1}, 16)]
)
def test_it_is_used_from_the_smallest_chunk_that_gains(config, monkeypatch, speedups, min_tokens):
    script_speedups(monkeypatch, speedups)
    runner, ready = start_over(link := ScriptedLink(), config)
    assert (ready.overlap.min_tokens, ready.overlap.speedup, ready.fallbacks) == (min_tokens, speedups[64], [])
    for size in (15, 16, 63, 64):
        before = link.progress.collectives_entered
        with torch.inference_mode():
            runner.compute(timed_plan(ready.capacity, [0], size))
        assert link.progress.collectives_entered - before == (25 if min_tokens and size >= min_tokens else 7)


def test_a_fault_that_only_the_whole_model_shows_switches_it_off_aloud(config, monkeypatch):
    script_speedups(monkeypatch, {64: 1.3, 32: 0.9})
    forward_in_halves = model.forward_in_halves
    monkeypatch.setattr(
        model, "forward_in_halves", lambda layers, *rest: [each.flip(0) for each in forward_in_halves(layers, *rest)]
    )
    _, ready = start_over(ScriptedLink(), config)
    [fallback] = ready.fallbacks
    assert "prefill in halves failed its check" in fallback and ready.overlap.min_tokens is None


@torch.inference_mode()
def test_a_drafter_reads_the_same_taps(config, monkeypatch):
    script_speedups(monkeypatch, {64: 1.3, 32: 0.9})
    runner, ready = start_over(ScriptedLink(), config)
    step, found = timed_plan(ready.capacity, [0], 64), []
    runner.compute(step)
    for min_tokens in (64, None):
        runner._model.overlap_from, taps = min_tokens, model.Taps((0, 1, 2, 3, FINAL_HIDDEN))
        inputs = runner._batch.inputs(step)
        runner._forward(inputs.token_ids, inputs.batch, None, taps)
        found.append(taps.joined())
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
