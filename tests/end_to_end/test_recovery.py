"""Faults in a real server of two ranks. Streams must end as in an undisturbed run, and blame must be right."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.faults import Transcript, incidents, stream_all, wait_for_restarts, watching_health
from tests.support.ranks import needs_oneccl
from tests.support.server import BIN, HTTP, wait_until
from tests.support.tiny_models import make_worded_checkpoint

SECRET = "Marmalade"
TRIP = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Lisbon", "Oslo"]},
        "nights": {"type": "integer", "minimum": 1, "maximum": 30},
        "stops": {
            "type": "array",
            "items": {"type": "string", "pattern": "^[A-Z][a-z]{2,8}$"},
            "minItems": 2,
            "maxItems": 2,
        },
    },
    "required": ["city", "nights", "stops"],
    "additionalProperties": False,
}
JSON_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}}}
TOOL_CALL = {
    "tools": [{"type": "function", "function": {"name": "book", "parameters": TRIP}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}
KINDS = {
    "SIGKILL": "exit",
    "SIGSTOP": "hang",
    "hold_the_gil": "hang",
    "skip_a_collective": "exception",
    "exception": "exception",
    "out_of_memory": "out_of_memory",
}
QUICK = [("SIGKILL", 0), ("SIGSTOP", 1), ("hold_the_gil", 0), ("skip_a_collective", 1), ("out_of_memory", 1)]
CASES = [
    pytest.param(fault, rank, marks=() if (fault, rank) in QUICK else pytest.mark.slow)
    for fault in KINDS
    for rank in (0, 1)
]


@pytest.fixture(scope="module")
def server(sandbox, faults, small_model, tmp_path_factory):
    folder = make_worded_checkpoint(tmp_path_factory.mktemp("tiny"), small_model, max_position_embeddings=4096)
    flags = "--served-model-name", "tiny", "--max-num-batched-tokens", 256, "--max-restarts", 100
    flags += "--kv-offloading-size", 0.25
    faults.plant("SIGKILL", 1, "start")
    return sandbox.serve(folder, "-tp", 2, *flags).wait_healthy()


@pytest.fixture(scope="module")
def bodies(server):
    """The second ends at a stop string of several tokens."""
    counting = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 60, "temperature": 0}
    pieces = server.complete(**counting, logprobs=0)["choices"][0]["logprobs"]["tokens"]
    return [
        {"prompt": f"{SECRET} is made by", "max_tokens": 28, "temperature": 0, "logprobs": 1},
        counting | {"stop": ["".join(pieces[30:33])]},
        {"prompt": "Once upon a time", "max_tokens": 24, "seed": 7, "n": 2, "top_p": 0.9, "frequency_penalty": 0.5},
    ]


@pytest.fixture(scope="module")
def undisturbed(server, bodies):
    transcripts = stream_all(server, bodies)
    assert transcripts[1].finish_reasons == {0: "stop"} and len(set(transcripts[2].texts.values())) == 2
    return transcripts


@pytest.fixture
def verdicts(server, undisturbed):
    """A function that waits for so many restarts in this test, and gives the faults that it has seen."""
    known, restarts = len(incidents(server)), server.replica()["restarts"]

    def since(count):
        wait_for_restarts(server, restarts + count)
        return [(each["kind"], each["rank"]) for each in incidents(server)[known:] if each["kind"] != "degraded"]

    return since


def tokens(count, seed):
    return random.Random(seed).choices(range(100, 20_000), k=count)


def test_a_rank_killed_in_start_up_is_named_and_replaced(server):
    first = incidents(server)[0]
    assert (first["kind"], first["rank"], first["ranks"][1]["phase"]) == ("exit", 1, "weights")


@pytest.mark.parametrize(("fault", "rank"), CASES)
def test_open_streams_see_a_pause_and_nothing_else(server, faults, bodies, undisturbed, verdicts, fault, rank):
    with watching_health(server) as codes:
        transcripts = faults.disturb(server, bodies, lambda: faults.strike(server, fault, rank))
    assert transcripts == undisturbed and set(codes) == {200, 503}
    assert verdicts(1) == [(KINDS[fault], rank)]
    incident = incidents(server)[-1]
    assert incident["num_requests"] >= 3 and incident["ranks"][rank]["collectives_entered"] > 0
    if KINDS[fault] == "hang":
        assert all(each.keep_alives for each in transcripts)
    if not fault.startswith("SIG"):
        assert ("runner.py" if fault == "skip_a_collective" else "strike") in incident["ranks"][rank]["stack"]


@needs_oneccl
def test_a_rank_killed_inside_a_oneccl_all_reduce_loses_no_stream(server, faults, bodies, undisturbed, verdicts):
    assert [worker["collective"] for worker in server.replica()["workers"]] == ["oneccl", "oneccl"]
    assert faults.disturb(server, bodies, lambda: faults.plant("kill_the_waiting_peer", 0)) == undisturbed
    assert verdicts(1) == [("exit", 1)]
    survivor, victim = incidents(server)[-1]["ranks"]
    assert victim["collectives_entered"] == victim["collectives_left"] + 1 and "oneccl.py" in survivor["stack"]


def test_a_json_schema_stream_and_a_tool_call_stream_outlive_a_killed_rank_and_stay_valid(server, faults, verdicts):
    """Rank 0 holds the grammars' state. The tool call has more to write before its arguments, so it goes first."""

    def ask(constraint):
        messages = [{"role": "user", "content": "Plan a trip."}]
        return client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=200, temperature=0, stream=True, **constraint
        )

    def read(chunks, state, until=None):
        for chunk in chunks:
            state.handle_chunk(chunk)
            message = state.current_completion_snapshot.choices[0].message
            if until and until in (
                message.tool_calls[0].function.arguments if message.tool_calls else message.content or ""
            ):
                return

    before, document, call = server.scrape(), ChatCompletionStreamState(), ChatCompletionStreamState()
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as client:
        faults.set("slow-1", 0.05)
        read(call_chunks := ask(TOOL_CALL), call, until="{")
        faults.set("slow-1", 1)  # or the call could be over before the second grammar is compiled
        read(document_chunks := ask(JSON_SCHEMA), document, until="{")
        faults.strike(server, "SIGKILL", 0)
        faults.clear("slow-1")
        read(call_chunks, call)
        read(document_chunks, document)
    [written], [called] = document.get_final_completion().choices, call.get_final_completion().choices
    [booking] = called.message.tool_calls
    assert (written.finish_reason, called.finish_reason, booking.function.name) == ("stop", "tool_calls", "book")
    for text in (written.message.content, booking.function.arguments):
        jsonschema.validate(json.loads(text), TRIP)
    assert verdicts(1) == [("exit", 0)]
    assert [each["output_tokens"] > 0 for each in incidents(server)[-1]["requests"]] == [True, True]
    assert server.scrape()("xpuray:resumed_requests_total") == before("xpuray:resumed_requests_total") + 2


@pytest.mark.slow
def test_a_stream_drafts_before_and_after_a_killed_rank_and_ends_the_same(server, faults, verdicts):
    def accepted():
        return server.scrape()("vllm:spec_decode_num_accepted_tokens_total")

    def strike_once_drafts_stand():
        wait_until(lambda: accepted() > counts[0], 60, lambda: server.output)
        faults.strike(server, "SIGKILL", 1)
        wait_until(lambda: server.get("/health").status_code == 503, 60, lambda: server.output)
        counts.append(accepted())

    lines = {"regex": "(one two three four five six seven eight nine ten: [0-9]\n){20}"}
    request = {"prompt": "Count:", "max_tokens": 1000, "seed": 3, "logprobs": 0, "structured_outputs": lines}
    whole, counts = Transcript().follow(server.url, request), [accepted()]
    [disturbed] = faults.disturb(server, [request], strike_once_drafts_stand)
    assert disturbed == whole and disturbed.logprobs[0] == pytest.approx(whole.logprobs[0], abs=1e-3)
    assert verdicts(1) == [("exit", 1)] and incidents(server)[-1]["requests"][0]["output_tokens"] > 0
    assert accepted() > counts[1]


def test_a_fault_in_the_middle_of_a_prompt_loses_nothing(server, faults, verdicts):
    request = {"prompt": tokens(600, 0), "max_tokens": 4, "temperature": 0}
    faults.plant("SIGKILL", 1, "prefill")
    disturbed = Transcript().follow(server.url, request)
    assert verdicts(1) == [("exit", 1)]
    assert incidents(server)[-1]["requests"] == [{"prompt_tokens": 600, "output_tokens": 0}]
    assert disturbed == Transcript().follow(server.url, request) and disturbed.usage == (600, 4)


def test_a_long_stream_goes_on_from_host_memory_and_computes_only_its_tail(server, faults, verdicts):
    """The other salt has the whole prompt computed afresh."""

    def count(name):
        return server.replica()["host_cache"][name]

    def strike_once_it_is_saved():
        wait_until(lambda: count("saved_tokens") >= saved + 2976, 60, lambda: server.output)
        faults.strike(server, "SIGKILL", 1)

    request = {"prompt": tokens(3000, 1), "max_tokens": 80, "seed": 5, "ignore_eos": True, "logprobs": 0}
    saved, before = count("saved_tokens"), server.scrape()
    [disturbed] = faults.disturb(server, [request], strike_once_it_is_saved)
    assert verdicts(1) == [("exit", 1)] and incidents(server)[-1]["requests"][0]["output_tokens"] > 0
    hits = "vllm:external_prefix_cache_hits_total"
    assert 2976 <= server.scrape()(hits) - before(hits) < 3080 and count("damaged_entries") == 0
    whole = Transcript().follow(server.url, request | {"cache_salt": "afresh"})
    assert disturbed == whole and disturbed.logprobs[0] == pytest.approx(whole.logprobs[0], abs=1e-3)


@pytest.mark.parametrize("fault", ["SIGKILL", pytest.param("SIGSTOP", marks=pytest.mark.slow)])
def test_a_fault_while_idle_is_found_and_a_new_request_waits_it_out(
    server, faults, bodies, undisturbed, verdicts, fault
):
    faults.strike(server, fault, 0)
    wait_until(lambda: server.get("/health").status_code == 503, 60, lambda: server.output)
    assert server.get("/live").status_code == 200
    assert stream_all(server, bodies[:1]) == undisturbed[:1]
    assert verdicts(1) == [(KINDS[fault], 0)]


@pytest.mark.parametrize("second", ["exception", pytest.param("SIGSTOP", marks=pytest.mark.slow)])
def test_a_second_fault_during_the_recovery_loses_nothing(server, faults, bodies, undisturbed, verdicts, second):
    faults.plant(second, 0, "start")
    assert faults.disturb(server, bodies, lambda: faults.strike(server, "SIGKILL", 1)) == undisturbed
    assert verdicts(2) == [("exit", 1), (KINDS[second], 0)]


def test_logits_that_are_not_finite_end_that_request_alone(server, faults, bodies, undisturbed, verdicts):
    transcripts = faults.disturb(server, bodies[:2], lambda: faults.plant("nan", 0, "logits"))
    [(failed, whole)] = [pair for pair in zip(transcripts, undisturbed[:2], strict=True) if pair[0] != pair[1]]
    assert "not finite" in failed.error and whole.texts[0].startswith(failed.texts[0])
    assert verdicts(0) == []


def test_incidents_reach_the_log_the_file_and_the_status_command_without_any_prompt(server, sandbox):
    shown = incidents(server)
    stored = (sandbox.home / ".local/state/xpuray/incidents.jsonl").read_text()
    assert [json.loads(line) for line in stored.splitlines()] == shown
    for source in (("--url", server.url), ("--incident-log",)):
        command = sandbox.launch(BIN / "xpuray", "status", *source)
        assert command.wait_exit() == 0 and command.output.count("Incident: ") == len(shown)
    assert "Incident: exit, rank 1 (cpu on 127.0.0.1)." in command.output
    assert server.output.count("Incident: ") == len(shown)
    assert SECRET not in stored + server.output


@pytest.mark.slow
def test_a_request_that_kills_the_group_is_refused_and_the_others_finish(server, faults, bodies, undisturbed):
    deadly = []
    faults.set("deadly-token", 31_337)
    request = {"prompt": [5, 31_337, 6], "max_tokens": 4}
    others = faults.disturb(server, bodies, lambda: deadly.append(Transcript().follow(server.url, request)))
    faults.clear("deadly-token")
    assert others == undisturbed and "twice when it ran alone" in deadly[0].error


@pytest.mark.slow
def test_a_busy_server_that_starts_to_give_gibberish_is_replaced(server, faults, bodies, undisturbed, verdicts):
    known = len(incidents(server))
    faults.plant("gibberish", 0, "logits")
    faults.set("slow-0", 0.05)  # so that the stream is still open when the canary is due
    request = {"prompt": "1, 2,", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with HTTP.stream("POST", server.url + "/v1/completions", json=request, timeout=60) as stream:
        assert any(len(incidents(server)) > known for _ in stream.iter_lines())
    faults.clear("slow-0")
    assert verdicts(1) == [("wrong_answer", None)] and incidents(server)[-1]["num_requests"] == 1
    assert stream_all(server, bodies) == undisturbed


@pytest.mark.slow
def test_a_slow_rank_is_named_and_nothing_restarts(server, faults, bodies, undisturbed, verdicts):
    def slow_down_until_it_shows():
        faults.set("slow-1", 4)
        wait_until(lambda: server.replica()["state"] == "degraded", 120, lambda: server.output)
        assert server.get("/health").status_code == 200
        faults.clear("slow-1")

    assert faults.disturb(server, bodies, slow_down_until_it_shows) == undisturbed
    assert verdicts(0) == [] and (incidents(server)[-1]["kind"], incidents(server)[-1]["rank"]) == ("degraded", 1)


def test_a_burst_of_200_requests_raises_no_alarm(server, verdicts):
    with watching_health(server) as codes, ThreadPoolExecutor(200) as pool:
        requests = [{"prompt": tokens(6, seed), "max_tokens": 3, "ignore_eos": True} for seed in range(200)]
        usages = list(pool.map(lambda request: Transcript().follow(server.url, request).usage, requests))
    assert usages == [(6, 3)] * 200 and verdicts(0) == [] and set(codes) == {200}
