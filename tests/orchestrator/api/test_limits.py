import asyncio
import json
import threading

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import Request

from benchmarks.limits import cases
from tests.support.local_server import wait_until
from xpuray.api import limits, reading
from xpuray.api.limits import MAX_BODY_BYTES, MAX_JSON_DEPTH, MAX_JSON_NODES, check_json_limits
from xpuray.api.reading import BodyReader
from xpuray.errors import OverloadedError, RequestError
from xpuray.requests import grammar_check

TEXTS = st.text('[]{}:"\\,a雪', max_size=6)
VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(VALUES, st.sampled_from([3, 2**18]))
def test_the_depth_limit_is_exact_whatever_strings_hold(value, slice_bytes):
    room = MAX_JSON_DEPTH - depth_of(value)
    data = b"[" * room + json.dumps(value, ensure_ascii=False).encode() + b"]" * room
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_SLICE_BYTES", slice_bytes)
        check_json_limits(data)
        with pytest.raises(RequestError, match="64 levels"):
            check_json_limits(b"[%b]" % data)


def test_objects_arrays_and_keys_are_counted_and_brackets_in_text_are_not():
    check_json_limits(json.dumps([[]] * (MAX_JSON_NODES - 1)).encode())
    check_json_limits(json.dumps({"prompt": '{"a": [' * MAX_JSON_NODES}).encode())
    for value in ([[]] * MAX_JSON_NODES, dict.fromkeys(range(MAX_JSON_NODES))):
        with pytest.raises(RequestError, match="objects, arrays and keys"):
            check_json_limits(json.dumps(value).encode())


def request(parts, declared=None, *, ends=True):
    """One that does not end falls silent after its parts."""
    parts = iter(parts)

    async def receive():
        if (part := next(parts, None)) is None and not ends:
            await asyncio.Future()
        return {"type": "http.request", "body": part or b"", "more_body": part is not None}

    headers = [] if declared is None else [(b"content-length", b"%d" % declared)]
    return Request({"type": "http", "headers": headers}, receive)


def status_of(reader, request):
    with pytest.raises(RequestError) as refusal:
        asyncio.run(reader.read(request, len))
    return refusal.value.status


def test_a_body_may_reach_the_limit_and_is_refused_as_soon_as_it_is_known_to_pass_it():
    reader, parts = BodyReader(), [bytes(2**15)] * (MAX_BODY_BYTES // 2**15)
    assert asyncio.run(reader.read(request(parts), len)) == MAX_BODY_BYTES
    assert status_of(reader, request([*parts, b"a"], ends=False)) == 413
    assert status_of(reader, request([], MAX_BODY_BYTES + 1, ends=False)) == 413


def test_a_body_that_never_arrives_gives_up_its_place(monkeypatch):
    monkeypatch.setattr(reading, "BODY_DEADLINE_S", 0.01)
    monkeypatch.setattr(reading, "MAX_HELD_BYTES", 2**21)
    reader = BodyReader()
    assert [status_of(reader, request([bytes(2**21)], ends=False)) for _ in range(2)] == [408, 408]


def test_huge_bodies_fill_their_own_lane_even_after_hanging_up_and_small_ones_pass(monkeypatch):
    monkeypatch.setattr(reading, "MAX_HELD_BYTES", 2**22)
    reader, begun, may_end = BodyReader(), threading.Event(), threading.Event()

    def huge(work):
        return asyncio.create_task(reader.read(request([bytes(2**21)], 2**21), work))

    async def scenario():
        running = huge(lambda _: (begun.set(), may_end.wait(30)))
        waiting = huge(len)
        assert await asyncio.to_thread(begun.wait, 30)
        running.cancel()
        await asyncio.wait([running])
        with pytest.raises(OverloadedError, match="4 MiB"):
            await huge(len)
        assert [await reader.read(request([bytes(size)]), len) for size in (2, 2**19)] == [2, 2**19]
        assert not waiting.done()
        may_end.set()
        assert await waiting == 2**21
        assert await asyncio.gather(huge(len), huge(len)) == [2**21, 2**21]

    asyncio.run(scenario())


@pytest.mark.parametrize(("size", "stalled_s"), [(1_200_000, 1000), (MAX_BODY_BYTES, 0)], ids=["smaller", "as large"])
def test_eight_stalled_uploads_do_not_lock_out_a_request(monkeypatch, size, stalled_s):
    monkeypatch.setattr(reading, "STALLED_S", stalled_s)
    reader = BodyReader()

    async def scenario():
        stalled = [asyncio.create_task(reader.read(request([b"{"], MAX_BODY_BYTES, ends=False), len)) for _ in range(8)]
        await asyncio.sleep(0.01)
        assert await reader.read(request([bytes(size)], size), len) == size
        with pytest.raises(OverloadedError):
            await stalled[0]
        assert not any(each.done() for each in stalled[1:])

    asyncio.run(scenario())


def test_a_plain_request_passes_48_new_schemas_and_none_of_them_is_refused(script, scripted_url, monkeypatch):
    may_compile, compile_one, arrived = threading.Event(), grammar_check._Child.fault_of, []
    enqueue = grammar_check.GrammarChecker._enqueue
    monkeypatch.setattr(grammar_check._Child, "fault_of", lambda *all: may_compile.wait(60) and compile_one(*all))
    monkeypatch.setattr(grammar_check.GrammarChecker, "_enqueue", lambda *all: arrived.append(1) or enqueue(*all))
    schemas = [{"const": f"burst {number}"} for number in range(48)] + [{"type": "burst"}]
    bodies = [{"prompt": "Hi", "structured_outputs": {"json": schema}} for schema in schemas]

    async def scenario():
        async with httpx.AsyncClient(base_url=scripted_url, timeout=60, trust_env=False) as http:
            burst = [asyncio.create_task(http.post("/v1/completions", json=body)) for body in bodies]
            try:
                await asyncio.to_thread(wait_until, lambda: len(arrived) == len(bodies))
                assert (await http.post("/v1/completions", json={"prompt": "Hi"})).status_code == 200
                assert not any(each.done() for each in burst)
            finally:
                may_compile.set()
            return [answer.status_code for answer in await asyncio.gather(*burst)]

    assert asyncio.run(scenario()) == [200] * 48 + [400]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/tokenize"])
def test_every_protocol_refuses_deep_json(http, path):
    answer = http.post(path, content=b'{"unknown": %b}' % (b"[" * 640 + b"]" * 640))
    assert answer.status_code == 400
    assert "64 levels" in answer.json()["error"]["message"]


def test_ten_times_each_limit_on_a_body_is_refused_by_name(scripted_url):
    with httpx.Client(base_url=scripted_url, timeout=60, trust_env=False) as http:
        for case in (each for each in cases() if each.status == 400 and each.name != "queue"):
            answer = http.post(case.path, content=case.body)
            assert answer.status_code == 400 and case.says in answer.text, (case.name, answer.text)


def test_a_full_queue_says_when_to_retry_in_each_protocols_shape(http, service, monkeypatch):
    monkeypatch.setattr(service, "refusal", OverloadedError("Full."))
    body = {"model": "small", "max_tokens": 1, "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    ours, theirs = (http.post(path, json=body) for path in ("/v1/chat/completions", "/v1/messages"))
    assert [(each.status_code, each.headers["retry-after"]) for each in (ours, theirs)] == [(429, "1"), (429, "1")]
    assert theirs.json() == {"type": "error", "error": {"type": "rate_limit_error", "message": "Full."}}
