import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy
import psutil
import pytest

from tests.support.byte_tokenizer import make_tokenizer
from tests.support.tiny_models import make_checkpoint
from xpuray import LLM, SamplingParams, StructuredOutputsParams
from xpuray_worker.config import ConfigError

DAYS = "Monday, Tuesday, Wednesday,"
GREEDY = SamplingParams(temperature=0, max_tokens=3)


@pytest.fixture(scope="module")
def llm(small_model):
    with LLM(small_model, device="cpu", max_model_len=128) as llm:
        yield llm


def test_text_and_logprobs_are_those_of_transformers(llm, small_model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(small_model)
    model = AutoModelForCausalLM.from_pretrained(small_model, dtype="float32").requires_grad_(False)
    (result,) = llm.generate(DAYS, SamplingParams(temperature=0, max_tokens=5, logprobs=2, prompt_logprobs=0))
    (output,) = result.outputs
    assert (result.prompt, result.prompt_token_ids) == (DAYS, tokenizer.encode(DAYS))
    ids = result.prompt_token_ids + output.token_ids
    rows = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    assert output.token_ids == rows[-5:].argmax(-1).tolist()
    assert (output.text, output.finish_reason) == (tokenizer.decode(output.token_ids), "length")
    for token, row, scores in zip(ids[1:], rows, result.prompt_logprobs[1:] + output.logprobs, strict=True):
        assert scores[token].logprob == pytest.approx(row[token].item(), abs=1e-3)
    assert [entry.rank for entry in output.logprobs[0].values()] == [1, 2]


def test_every_way_to_write_a_prompt_gives_the_same_result(llm):
    (expected,) = llm.generate(DAYS, GREEDY)
    ids = expected.prompt_token_ids
    results = llm.generate(ids, GREEDY) + llm.generate([DAYS, numpy.array(ids), {"prompt_token_ids": ids}], GREEDY)
    assert [result.outputs for result in results] == [expected.outputs] * 4
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_parameters(llm):
    params = [SamplingParams(temperature=0, max_tokens=100, stop=","), SamplingParams(n=2, seed=1, max_tokens=3)]
    stopped, sampled = llm.generate([DAYS, "Once upon"], params)
    assert [(output.text, output.stop_reason) for output in stopped.outputs] == [(" Thursday", ",")]
    assert [(output.index, len(output.token_ids)) for output in sampled.outputs] == [(0, 3), (1, 3)]
    assert llm.generate("Once upon", params[1])[0].outputs == sampled.outputs


def test_a_structured_answer_satisfies_its_schema_and_then_stops(llm):
    fields = {"day": {"enum": ["Thursday", "Friday"]}, "number": {"type": "integer", "minimum": 1, "maximum": 7}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    params = SamplingParams(n=2, seed=0, max_tokens=60, structured_outputs=StructuredOutputsParams(json=schema))
    for output in llm.generate(DAYS, params)[0].outputs:
        jsonschema.validate(json.loads(output.text), schema)
        assert output.finish_reason == "stop"


def test_bad_words_and_allowed_tokens_leave_the_likeliest_of_the_rest(llm):
    (free,) = llm.generate(DAYS, SamplingParams(temperature=0, max_tokens=1, logprobs=4))[0].outputs
    _, second, third, fourth = free.logprobs[0]
    assert free.text == " Thursday"
    options = [{"bad_words": ["Thursday"]}, {"allowed_token_ids": [fourth, third]}]
    results = llm.generate([DAYS] * 2, [SamplingParams(temperature=0, max_tokens=1, **each) for each in options])
    assert [result.outputs[0].token_ids for result in results] == [[second], [third]]


@pytest.mark.parametrize(("limit", "kept"), [(3, 3), (-1, 127)])
def test_truncation_keeps_the_end_of_the_prompt(llm, limit, kept):
    prompt = list(range(100, 300))
    (result,) = llm.generate(prompt, SamplingParams(max_tokens=1, truncate_prompt_tokens=limit))
    assert result.prompt_token_ids == prompt[-kept:]


def test_only_the_same_salt_finds_a_prompt_in_the_cache(llm):
    prompt = list(range(500, 533))
    found = [llm.generate(prompt, SamplingParams(max_tokens=1, cache_salt=salt))[0].num_cached_tokens for salt in "aba"]
    assert found == [0, 0, 32]


RIVER = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]
LOOK = {"type": "function", "function": {"name": "look", "description": "Looks."}}
PLAIN_TEMPLATE = (
    "{{ greeting }}{% for tool in tools or [] %}<{{ tool.function.name }}: {{ tool.function.description }}>{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "{% endfor %}"
)


@pytest.fixture(scope="module")
def reference_tokenizer(small_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(small_model)


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (RIVER, {}),
        (
            [*RIVER, {"role": "assistant", "content": "The longest is the"}],
            {"add_generation_prompt": False, "continue_final_message": True},
        ),
        (RIVER, {"chat_template": PLAIN_TEMPLATE, "tools": [LOOK]}),
    ],
)
def test_a_chat_continues_the_prompt_that_transformers_renders(llm, reference_tokenizer, messages, options):
    text = reference_tokenizer.apply_chat_template(
        messages, tokenize=False, greeting="Hi. ", **{"add_generation_prompt": True} | options
    )
    (result,) = llm.chat(messages, GREEDY, chat_template_kwargs={"greeting": "Hi. "}, **options)
    assert (result.prompt, result.prompt_token_ids) == (text, reference_tokenizer.encode(text))
    assert result.outputs == llm.generate(text, GREEDY)[0].outputs


def test_a_last_message_that_is_marked_partial_is_continued_as_on_the_server(llm):
    (result,) = llm.chat([*RIVER, {"role": "assistant", "content": "The longest is the", "partial": True}], GREEDY)
    assert result.prompt.endswith("<|im_start|>assistant\nThe longest is the")


def test_a_batch_of_chats_is_answered_in_order_and_a_template_lasts_one_call(llm):
    llm.chat(RIVER, GREEDY, chat_template=PLAIN_TEMPLATE)
    params = llm.get_default_sampling_params()
    params.max_tokens = 2
    parts = [{"role": "user", "content": [{"type": "text", "text": "Name a city."}]}]
    river, city = llm.chat([RIVER, parts], params, False)
    assert "Name a river.<|im_end|>" in river.prompt and "Name a city.<|im_end|>" in city.prompt
    (later,) = llm.generate(DAYS, GREEDY)
    assert [result.request_id for result in (city, later)] == [str(int(river.request_id) + step) for step in (1, 2)]
    assert river.finished and river.outputs[0].finished()


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ("Hello", {}, "must be a list"),
        ([RIVER, []], {}, "messages is empty"),
        ([{"content": "Hello"}], {}, "role"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}], {}, "image"),
        (RIVER, {"tools": ["look"]}, r"tools\[0\]"),
        (RIVER, {"continue_final_message": True}, "only one of"),
        (RIVER, {"chat_template": "missing.jinja"}, "neither a file nor"),
        (RIVER, {"chat_template_content_format": "openai"}, "takes strings"),
        (RIVER, {"tokenization_kwargs": {"max_length": 4}}, "truncate_prompt_tokens"),
    ],
)
def test_a_bad_chat_is_a_value_error_that_names_the_cause(llm, messages, options, message):
    with pytest.raises(ValueError, match=message):
        llm.chat(messages, GREEDY, **options)


def test_a_script_may_truncate_with_the_tokenizer_without_cutting_later_prompts(llm, reference_tokenizer):
    tokenizer, ids = llm.get_tokenizer(), reference_tokenizer.encode(DAYS)
    assert tokenizer.apply_chat_template(RIVER, tokenize=False).endswith("Name a river.<|im_end|>\n")
    assert tokenizer(DAYS, truncation=True, max_length=2).input_ids == ids[:2]
    assert llm.generate(DAYS, GREEDY)[0].prompt_token_ids == ids


def test_without_detokenizing_the_tokens_are_the_same_and_there_is_no_text(llm):
    params = [SamplingParams(temperature=0, max_tokens=3, logprobs=0, detokenize=each) for each in (True, False)]
    (worded,), (bare,) = (result.outputs for result in llm.generate([DAYS] * 2, params))
    assert worded.text and (bare.text, bare.token_ids) == ("", worded.token_ids)
    assert {entry.decoded_token for scores in bare.logprobs for entry in scores.values()} == {None}


def test_the_bar_counts_prompts_on_stderr_unless_it_is_turned_off(llm, capsys):
    llm.generate([DAYS] * 3, SamplingParams(n=2, max_tokens=2))
    shown = capsys.readouterr()
    assert not shown.out and " 3/3 " in shown.err and "\x1b" not in shown.err
    llm.generate(DAYS, GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")


def test_a_budget_ends_the_reasoning_and_the_answer_follows_its_form(tmp_path):
    make_tokenizer(make_checkpoint(tmp_path, eos_token_id=266), markers=("<think>", "</think>"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    form = StructuredOutputsParams(choice=["yes", "no"])
    params = SamplingParams(temperature=0, thinking_token_budget=4, structured_outputs=form)
    with LLM(tmp_path, device="cpu", reasoning_parser="qwen3", max_model_len=64) as llm:
        (output,) = llm.generate("Well?<think>", params)[0].outputs
    reasoning, answer = output.text.split("</think>")
    assert reasoning and answer.strip() in ("yes", "no") and output.finish_reason == "stop"


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([DAYS, [10**6]], GREEDY, "token id"),
        ([[1.5]], GREEDY, "integers"),
        ("\ud800", GREEDY, "lone surrogate"),
        (DAYS, SamplingParams(temperature=float("nan")), "temperature"),
        (DAYS, SamplingParams(max_tokens=128), "Lower max_tokens"),
        (DAYS, SamplingParams(truncate_prompt_tokens=0), "truncate_prompt_tokens"),
        (DAYS, SamplingParams(cache_salt=""), "cache_salt"),
        (DAYS, SamplingParams(priority=2**63), "priority"),
        (DAYS, SamplingParams(thinking_token_budget=3), "reasoning_parser"),
        (DAYS, SamplingParams(detokenize=False, stop=","), "stop_token_ids"),
        ([DAYS, DAYS], [GREEDY], "one for each"),
    ],
)
def test_bad_input_is_a_value_error_that_names_it(llm, prompts, params, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)


@pytest.mark.parametrize(("settings", "message"), [({"port": 8001}, "server"), ({"max_len": 8}, "max_model_len")])
def test_a_server_setting_or_an_unknown_one_is_refused(small_model, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(small_model, **settings)


@pytest.fixture(scope="module")
def run_script(tmp_path_factory):
    """Runs Python in a new process, with a tiny checkpoint as its argument."""
    folder = make_checkpoint(tmp_path_factory.mktemp("tiny"))
    environment = os.environ | {"RAY_ADDRESS": "local", "HOME": str(tmp_path_factory.mktemp("home"))}

    def run_script(script):
        command = [sys.executable, "-c", script, str(folder)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    return run_script


def test_one_rank_imports_no_ray_and_a_closed_llm_says_so(run_script):
    ended = run_script("""
import sys
from pathlib import Path
import xpuray
assert not {"torch", "pydantic", "xpuray.offline.llm"} & sys.modules.keys()
with xpuray.LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True) as llm:
    print(len(llm.generate([1, 2], xpuray.SamplingParams(max_tokens=2))[0].outputs[0].token_ids))
print("ray" in sys.modules)
llm.generate([1, 2])
""")
    assert ended.stdout.split() == ["2", "False"], ended.stderr
    assert "has been closed" in ended.stderr


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param("tensor_parallel_size", marks=pytest.mark.own_server),
        pytest.param("pipeline_parallel_size", marks=pytest.mark.slow),
    ],
)
def test_two_ranks_draw_what_one_does_and_end_with_the_script_though_left_open(run_script, setting):
    ended = run_script(f"""
import json, sys, psutil
from xpuray import LLM, SamplingParams
drawn = []
for size in (1, 2):
    llm = LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True, {setting}=size, max_num_seqs=2)
    results = llm.generate([[1, 2, token] for token in range(5)], SamplingParams(n=2, seed=4, max_tokens=6))
    drawn.append([output.token_ids for result in results for output in result.outputs])
print(json.dumps([*drawn, [child.pid for child in psutil.Process().children(recursive=True)]]))
""")
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    (line,) = (line for line in ended.stdout.splitlines() if line.startswith("[["))
    one, two, pids = json.loads(line)
    assert [len(token_ids) for token_ids in one] == [6] * 10
    assert two == one
    assert ended.stderr.count(" 5/5 ") == 2
    statuses = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
    assert pids
    assert all(statuses.get(pid) in (None, psutil.STATUS_ZOMBIE) for pid in pids)


def test_a_prompt_that_has_left_the_cache_comes_back_from_host_memory_which_goes_with_the_llm(tmp_path, monkeypatch):
    def segments():
        return [path for path in Path("/proc/self/fd").iterdir() if "xpuray-kv" in os.path.realpath(path)]

    def generate(token):
        """A backlog of copies is dropped when its pages are evicted, which a busy machine brings about."""
        [result], engine = llm.generate([token] * 220, GREEDY), llm._driver._engine
        while engine.is_copying:
            engine.step()
        return result

    monkeypatch.setattr("xpuray_worker.scheduling.host.prefixes.Prefixes.is_worth_copying", lambda *_: True)
    folder, before = make_checkpoint(tmp_path, "qwen3", max_position_embeddings=256), segments()
    settings = {"skip_tokenizer_init": True, "num_gpu_blocks_override": 9, "kv_offloading_size": 0.1}
    with LLM(str(folder), device="cpu", **settings) as llm:
        first, _, _, again = map(generate, (1, 2, 3, 1))
        assert again.outputs == first.outputs and again.num_cached_tokens == 192 and segments() != before
    assert segments() == before
