import random
import secrets
import threading
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.devices import CardLike
from tests.support.ranks import one_thread
from tests.support.tiny_encoders import SIZES, expected_pooled, make_encoder
from xpuray_kernels.autotune import selection
from xpuray_kernels.autotune.trial.records import Findings, Outcome
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.encoder import Spans
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.engine import rank
from xpuray_worker.engine.loop import start_engine
from xpuray_worker.engine.self_check import SelfCheckError
from xpuray_worker.protocol.channel import SECRET_BYTES, Channel, accept, listen
from xpuray_worker.protocol.messages import (
    CANARY_ID,
    Canary,
    Failed,
    FromRank,
    Planned,
    Pooling,
    Ready,
    Sampling,
    StepReport,
    Submit,
    Wiring,
    Work,
)
from xpuray_worker.protocol.progress import read_progress
from xpuray_worker.protocol.tokens import pack

RARE_TOKEN = 299


def submit(input_id, prompt, second_segment=None):
    return Submit(input_id, pack(prompt), Sampling(max_tokens=1, pooling=Pooling(second_segment)))


def mixed_inputs():
    """Small ids, so that RoBERTa's padding token is often in the text."""
    rng = random.Random(0)
    lengths = [64, 1, 9, 9, 2, 33, 9, 17, 64, 5]
    prompts = [rng.choices(range(rng.choice([6, RARE_TOKEN])), k=length) for length in lengths]
    return [submit(index, each, rng.choice([None, len(each) // 2])) for index, each in enumerate(prompts)]


def run(engine, inputs):
    for each in inputs:
        engine.submit(each)
    outputs = {}
    while engine.busy:
        report = engine.step()
        outputs |= {output.id: output for output in (report.outputs if report else [])}
    return outputs


def vector(output):
    assert (output.finish_reason, output.token_ids) == ("stop", []), output
    return torch.frombuffer(bytearray(output.pooled), dtype=torch.float32).double()


def assert_agree(outputs, inputs, model, pooling=None, tolerance=2e-5):
    assert outputs.keys() == {each.id for each in inputs}
    for each in inputs:
        expected = expected_pooled(model, each.prompt, each.sampling.pooling.second_segment, pooling)
        torch.testing.assert_close(vector(outputs[each.id]), expected, atol=tolerance, rtol=0)


def config_for(folder, **changes):
    return EngineConfig(**{"model": str(folder), "kernels": "reference", "max_num_batched_tokens": 50} | changes)


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, make_encoder(folder, pooling="mean_tokens")


@pytest.mark.parametrize(
    ("architecture", "pooling", "changes"),
    [
        ("BertModel", "mean_tokens", {}),
        ("BertModel", "cls_token", {"hidden_act": "gelu_new"}),
        ("BertForMaskedLM", "lasttoken", {}),
        ("BertForSequenceClassification", None, {}),
        ("XLMRobertaModel", None, {}),
        ("XLMRobertaModel", "mean_tokens", {}),
        ("XLMRobertaForSequenceClassification", None, {}),
        ("RobertaForSequenceClassification", None, {"type_vocab_size": 2}),
        ("CamembertModel", "mean_tokens", {"pad_token_id": 0}),
    ],
    ids=str,
)
def test_encoders_agree_with_transformers_alone_and_in_mixed_batches(tmp_path, architecture, pooling, changes):
    model, inputs = make_encoder(tmp_path, architecture, pooling, **changes), mixed_inputs()
    with closing(start_engine(config_for(tmp_path, max_num_batched_tokens=100), device=CardLike())) as engine:
        assert engine.capacity.pooled_size == (1 if "Classification" in architecture else SIZES["hidden_size"])
        assert_agree(run(engine, inputs), inputs, model, pooling)
        assert_agree({each.id: run(engine, [each])[each.id] for each in inputs}, inputs, model, pooling)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_16_bits_pass_the_self_check_and_stay_close(bert, dtype, tolerance):
    (folder, model), inputs = bert, mixed_inputs()
    engine = start_engine(config_for(folder, dtype=dtype))
    assert not engine.ready.fallbacks and len(engine.ready.checks) == 2
    assert_agree(run(engine, inputs), inputs, model, "mean_tokens", tolerance)


@pytest.mark.slow
def test_tritons_kernels_agree_with_transformers(bert):
    (folder, model), inputs = bert, mixed_inputs()
    device = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
    engine = start_engine(config_for(folder, kernels="triton", device=device, dtype="float16"))
    assert engine.ready.kernels == {"encoder": "triton"}
    assert_agree(run(engine, inputs), inputs, model, "mean_tokens", 0.02)


def test_the_first_checkpoints_names_for_norms_are_read(tmp_path):
    def old(name):
        return "bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    model, inputs = make_encoder(tmp_path), mixed_inputs()
    edit_weights(tmp_path, lambda tensors: {old(name): each for name, each in tensors.items()})
    assert_agree(run(start_engine(config_for(tmp_path)), inputs), inputs, model)


@pytest.mark.parametrize("architecture", ["BertForTokenClassification", "XLMRobertaForSequenceClassification"])
def test_a_classifier_can_be_converted_into_an_embedder(tmp_path, architecture):
    model, inputs = make_encoder(tmp_path, architecture), mixed_inputs()
    assert_agree(run(start_engine(config_for(tmp_path, convert="embed")), inputs), inputs, model.base_model)


def test_dummy_weights_need_only_the_config(tmp_path):
    make_encoder(tmp_path, "XLMRobertaForSequenceClassification")
    (tmp_path / "model.safetensors").unlink()
    outputs = run(start_engine(config_for(tmp_path, load_format="dummy")), mixed_inputs())
    assert len({float(vector(each)) for each in outputs.values()}) == len(outputs)


def test_an_input_that_is_not_finite_fails_alone(tmp_path):
    model, inputs = make_encoder(tmp_path, pooling="mean_tokens", vocab_size=30000), mixed_inputs()
    name = "embeddings.word_embeddings.weight"
    edit_weights(tmp_path, lambda all: all | {name: all[name].index_fill(0, torch.tensor(RARE_TOKEN), torch.nan)})
    outputs = run(start_engine(config_for(tmp_path)), [*inputs[:3], submit(99, [5] * 8 + [RARE_TOKEN]), *inputs[3:]])
    failed = outputs.pop(99)
    assert (failed.finish_reason, failed.error_kind, failed.pooled) == ("error", "not_finite", None)
    assert_agree(outputs, inputs, model, "mean_tokens")


def test_a_step_is_launched_before_the_last_is_read_and_aborts_reach_both(bert):
    engine = start_engine(config_for(bert[0]), device=CardLike())
    for index in range(4):
        engine.submit(submit(index, [7] * 40))
    assert engine.step() is None
    report = engine.step()
    assert [each.id for each in report.outputs] == report.started == [0] and report.timing.num_in_flight == 2
    engine.abort(1)
    engine.abort(2)
    assert run(engine, []).keys() == {3}


def test_the_canary_gives_the_same_bytes_whatever_else_runs(bert):
    engine, answers = start_engine(config_for(bert[0])), []
    for inputs in ([], mixed_inputs()):
        engine.ask_canary(Canary())
        answers.append(run(engine, inputs)[CANARY_ID].pooled)
    assert answers[0] and answers[0] == answers[1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ({"enable_lora": True}, "--enable-lora"),
        ({"quantization": "fp8"}, "--quantization"),
        ({"speculative_config": {"method": "ngram"}}, "--speculative-config"),
        ({"max_model_len": 67}, "has 66 positions"),
        ({"hf_overrides": {"num_hidden_layers": 3}}, "no tensor encoder.layer.2"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused_by_name(bert, changes, words):
    with pytest.raises(ConfigError, match=words):
        start_engine(config_for(bert[0], **changes))


@pytest.fixture
def vendor(monkeypatch, tmp_path):
    """A backend that has passed its trial, as the fastest. Tests give it its flaw."""

    class Vendor(ReferenceBackend):
        name = "ipex"

    def recall(name, *_):
        return Findings({"encoder": Outcome("encoder", 0, {"prompt": 1 if name == "ipex" else 2})})

    monkeypatch.setattr(selection, "installed", lambda device: ["reference", "ipex"])
    monkeypatch.setattr(selection, "folder", lambda: tmp_path)
    monkeypatch.setattr(selection, "obstacle", lambda *_: None)
    monkeypatch.setattr(selection, "recall_or_try", recall)
    monkeypatch.setattr(selection, "load_backend", lambda name, _: Vendor() if name == "ipex" else ReferenceBackend())
    return Vendor


def attend_across_inputs(query, key, value, spans, scale):
    return ReferenceBackend.attend_both_ways(query, key, value, Spans.of([len(query)], query.device), scale)


@pytest.mark.parametrize("flaw", [attend_across_inputs, lambda *_: 1 / 0], ids=["wrong", "raises"])
def test_a_flawed_backend_is_replaced_aloud_or_refused_if_it_was_named(bert, vendor, flaw):
    (folder, model), inputs = bert, mixed_inputs()
    assert start_engine(config_for(folder, kernels="auto")).ready.kernels == {"encoder": "ipex"}
    vendor.attend_both_ways = staticmethod(flaw)
    engine = start_engine(config_for(folder, kernels="auto"))
    assert engine.ready.kernels == {"encoder": "reference"} and "the ipex backend" in engine.ready.fallbacks[0]
    assert_agree(run(engine, inputs), inputs, model, "mean_tokens")
    with pytest.raises(SelfCheckError, match="the ipex backend"):
        start_engine(config_for(folder, kernels="ipex"))


def test_inputs_that_see_each_other_fail_the_self_check(bert, monkeypatch):
    right = ReferenceBackend.attend_both_ways
    monkeypatch.setattr(
        ReferenceBackend,
        "attend_both_ways",
        lambda _, query, key, value, spans, scale: right(query, key, value, Spans.of([len(query)], key.device), scale),
    )
    with pytest.raises(SelfCheckError, match="the same inputs alone"):
        start_engine(config_for(bert[0]))


def test_weights_that_are_not_finite_fail_the_self_check(tmp_path):
    make_encoder(tmp_path)
    edit_weights(tmp_path, lambda all: all | {"encoder.layer.1.output.dense.bias": torch.full((48,), torch.inf)})
    with pytest.raises(SelfCheckError, match="not finite"):
        start_engine(config_for(tmp_path))


def test_a_rank_announces_its_steps_marks_its_layers_and_reports_a_fault_in_a_step(bert, tmp_path, monkeypatch):
    def receive(kind):
        while not (found := [each for each in heard if isinstance(each, kind)]):
            heard.extend(messages := channel.receive(60))
            assert messages
        return found[0]

    monkeypatch.setattr(rank, "offer_stacks", lambda *_: None)  # both would outlast the test
    monkeypatch.setattr(rank.gc, "freeze", lambda: None)
    (folder, model), heard, secret = bert, [], secrets.token_bytes(SECRET_BYTES)
    listener, address = listen("tcp:127.0.0.1:0")
    wiring = Wiring(rank=0, world_size=1, supervisor_address=address, secret=secret, progress_folder=str(tmp_path))
    thread = threading.Thread(target=rank.run_rank, args=(config_for(folder), wiring), daemon=True)
    thread.start()
    with listener, closing(Channel(accept(listener, secret, 60), FromRank)) as channel:
        ready = receive(Ready)
        channel.send(query := submit(5, [4, 9, 2], 2))
        report = receive(StepReport)
        assert receive(Planned) == Planned(1, [5]) and report.timing.step == 1
        assert_agree({5: report.outputs[0]}, [query], model, "mean_tokens")
        assert Work(*report.timing.work) == Work(steps=1, prefill_tokens=3, attention_pairs=9)
        assert all(cost > 0 for cost, amount in zip(ready.costs_s, report.timing.work, strict=True) if amount)
        page = read_progress(str(tmp_path), 0)
        assert (page.planned, page.launched, page.completed, page.marks, page.in_flight) == (1, 1, 1, 2, Work())

        monkeypatch.setattr(ReferenceBackend, "project", lambda *_: 1 / 0)
        channel.send(submit(6, [4]))
        assert receive(Failed).is_in_a_step and Planned(2, [6]) in heard
    thread.join(60)
