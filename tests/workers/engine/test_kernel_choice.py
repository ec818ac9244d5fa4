"""Faults that a kernel's trial did not see, and that comparing the model with itself cannot."""

import gc
from dataclasses import replace as changed

import pytest
import torch

from tests.support.ranks import one_thread, start_ranks
from tests.support.tiny_models import make_checkpoint, random_prompt
from xpuray_kernels.autotune import selection
from xpuray_kernels.autotune.trial.records import Findings, Outcome
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import OPERATIONS, OPTIONAL_OPERATIONS, UnsupportedError
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.engine.self_check import SelfCheckError
from xpuray_worker.protocol.messages import Sampling


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3.5-moe", max_position_embeddings=4096)
    return EngineConfig(model=str(folder), dtype="bfloat16", max_num_seqs=4, num_gpu_blocks_override=300)


@pytest.fixture
def vendor(monkeypatch, tmp_path):
    """A backend that has passed every trial, as the fastest. Tests give it its flaw."""

    class Vendor(ReferenceBackend):
        name = "ipex"

    def recall(name, *_):
        times_us = {"one": 1 if name == "ipex" else 2}
        return Findings({each: Outcome(each, 0, times_us) for each in OPERATIONS + OPTIONAL_OPERATIONS})

    monkeypatch.setattr(selection, "installed", lambda device: ["reference", "ipex"])
    monkeypatch.setattr(selection, "folder", lambda: tmp_path)
    monkeypatch.setattr(selection, "obstacle", lambda *_: None)
    monkeypatch.setattr(selection, "recall_or_try", recall)
    monkeypatch.setattr(selection, "load_backend", lambda name, _: Vendor() if name == "ipex" else ReferenceBackend())
    with one_thread():
        yield Vendor


def scale(backend, method, factor):
    right = getattr(ReferenceBackend(), method)
    setattr(backend, method, lambda self, *arguments: right(*arguments) * factor)


def forget_beyond_2048(backend):
    def attend(self, query, cache, batch, *rest):
        if batch.host_query_lens == [1] * len(query):
            lengths = [min(length, 2048) for length in batch.host_context_lens]
            batch = changed(
                batch, context_lens=batch.context_lens.clamp(max=2048), host_context_lens=lengths, scratch={}
            )
        return ReferenceBackend.attend(self, query, cache, batch, *rest)

    backend.attend = attend


def used(ready, backend):
    return {operation for operation, name in ready.kernels.items() if name == backend}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "float16"},
        {"dtype": "float32"},
        {"quantization": "sym_int4", "kv_cache_dtype": "fp8"},
        {"max_model_len": 2},
        {"max_model_len": 23, "max_num_batched_tokens": 4},
    ],
    ids=str,
)
def test_right_kernels_raise_no_alarm(config, vendor, changes):
    ready = start_engine(config.replace(**changes)).ready
    assert not ready.fallbacks and not used(ready, "reference") and "reference in float32" in ready.checks[0]


@pytest.mark.parametrize(
    ("method", "operation"),
    [
        ("add_rms_norm", "norm"),
        ("gated_silu", "activation"),
        ("attend", "attention"),
        ("linear", "linear"),
        ("quantized_linear", "quantized"),
        ("mix_experts", "experts"),
        ("delta_net", "delta"),
    ],
)
def test_a_kernel_that_is_5_percent_off_in_bfloat16_is_replaced_aloud(config, vendor, method, operation):
    scale(vendor, method, 1.05)
    ready = start_engine(config.replace(quantization="sym_int4")).ready
    [fallback] = ready.fallbacks
    assert used(ready, "reference") == {operation}
    assert f"ipex's {operation} is off by 5." in fallback and "reference's is used" in fallback


def test_attention_that_is_wrong_only_beyond_2048_tokens_is_replaced_and_a_long_prompt_is_answered_right(
    config, vendor
):
    config, prompts, sampling = (
        config.replace(dtype="float32"),
        [random_prompt(2300)],
        Sampling(max_tokens=3, logprobs=0),
    )
    with start_ranks(config.replace(kernels="reference")) as group:
        [expected] = group.generate(prompts, sampling)
    forget_beyond_2048(vendor)
    with start_ranks(config) as group:
        assert used(group.ready, "reference") == {"attention"}
        assert group.generate(prompts, sampling)[0].logprobs == expected.logprobs


@pytest.mark.parametrize("field", ["counts", "save_counts"])
def test_a_delta_net_that_replays_a_token_too_many_is_replaced(config, vendor, field):
    def accept_tokens(self, weights, states, accepted):
        ReferenceBackend.accept_tokens(weights, states, changed(accepted, **{field: getattr(accepted, field) + 1}))

    vendor.accept_tokens = accept_tokens
    assert used(start_engine(config).ready, "reference") == {"delta"}


def test_attention_that_lets_a_token_see_the_drafts_after_it_is_replaced(config, vendor):
    def attend(self, query, cache, batch, *rest):
        return ReferenceBackend.attend(self, query, cache, changed(batch, is_causal=False), *rest)

    vendor.attend = attend
    assert used(start_engine(config).ready, "reference") == {"attention"}


def test_rope_that_is_wrong_only_beyond_2048_tokens_is_replaced(config, vendor):
    vendor.rope = lambda self, q, k, positions, table: ReferenceBackend.rope(self, q, k, positions % 2048, table)
    assert used(start_engine(config).ready, "reference") == {"rope"}


def test_a_kernel_that_refuses_the_real_weights_gives_way_to_the_next(config, vendor):
    def refuse(*_):
        raise UnsupportedError("a shard has cut its blocks")

    vendor.pack_experts = refuse
    ready = start_engine(config).ready
    assert used(ready, "reference") == {"experts"} and "a shard has cut its blocks" in ready.fallbacks[0]


def test_a_refusal_in_a_layer_that_no_check_has_seen_gives_way_too(config, vendor):
    def pack(self, *arguments):
        if phases[-1] == "weights":
            raise UnsupportedError("it has no matmul for a zero point of 16")
        return ReferenceBackend.pack_quantized(self, *arguments)

    phases, vendor.pack_quantized = [], pack
    ready = start_engine(config.replace(quantization="sym_int4"), lambda loading: phases.append(loading.phase)).ready
    assert used(ready, "reference") == {"quantized", "experts"} and "a zero point of 16" in ready.fallbacks[0]


def test_a_named_backend_gives_way_for_a_small_error_and_stops_the_start_for_a_gross_one(config, vendor):
    scale(vendor, "gated_silu", 1.05)
    assert used(start_engine(config.replace(kernels="ipex")).ready, "reference") == {"activation"}
    scale(vendor, "gated_silu", 2)
    with pytest.raises(SelfCheckError, match=r"ipex's activation is off by 10.*--kernels auto"):
        start_engine(config.replace(kernels="ipex"))


@pytest.mark.parametrize("factor", [1.04, 2])
def test_where_every_backend_misses_the_closest_stays_unless_it_is_far_off(config, vendor, monkeypatch, factor):
    right = ReferenceBackend.gated_silu

    def narrow_is_off(self, x):
        return right(self, x) * (1 if x.dtype == torch.float32 else factor + 0.03 * (self.name == "reference"))

    monkeypatch.setattr(ReferenceBackend, "gated_silu", narrow_is_off)
    if factor == 2:
        with pytest.raises(SelfCheckError, match="ipex's activation"):
            start_engine(config)
    else:
        ready = start_engine(config).ready
        assert not used(ready, "reference") and "No other is closer" in ready.fallbacks[0]


def test_no_tensor_of_the_check_waits_for_the_collector_when_the_cache_is_sized(config, vendor):
    class Measured(Exception):
        pass

    class Measuring(Device):
        def free_and_total_bytes(self):
            gc.set_debug(gc.DEBUG_SAVEALL)
            gc.collect()
            raise Measured([tuple(each.shape) for each in gc.garbage if type(each) is torch.Tensor])

    gc.collect()
    gc.disable()
    try:
        with pytest.raises(Measured) as measured:
            start_engine(config, device=Measuring())
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert measured.value.args == ([],)
