import asyncio

import pytest

from xpuray import edge
from xpuray.api.limits import MAX_BODY_BYTES
from xpuray.cluster.runtime import PROXY_HOOK, PROXY_HOOK_VARIABLE
from xpuray.edge import MAX_UNREAD_BYTES, Edge
from xpuray.serve.proxy_errors import proxy_fallbacks

MIB = bytes(2**20)
START = {"type": "http.response.start", "status": 200, "headers": []}


def part(body, more=True):
    return {"type": "http.response.body", "body": body, "more_body": more}


async def never(*_):
    await asyncio.Future()


def run(app, receive=never, send=never, headers=()):
    asyncio.run(asyncio.wait_for(Edge(app)({"type": "http", "path": "/", "headers": headers}, receive, send), 30))


@pytest.mark.parametrize(("declared", "passed"), [(None, MAX_BODY_BYTES + len(MIB)), (10 * MAX_BODY_BYTES, 0)])
def test_no_more_of_a_huge_body_is_passed_on_than_shows_that_it_is_too_large(declared, passed):
    arrivals = iter([{"type": "http.request", "body": MIB, "more_body": True}] * 160 + [{"type": "http.disconnect"}])
    sizes = []

    async def receive():
        return next(arrivals)

    async def app(scope, receive, send):
        while (message := await receive())["type"] == "http.request":
            sizes.append(len(message["body"]))

    run(app, receive, headers=[(b"content-length", b"%d" % declared)] if declared else [])
    assert sum(sizes) == passed


def test_a_client_that_reads_gets_every_byte_of_an_answer_beyond_the_limit():
    bodies, got = [b"", bytes(range(256)) * (MAX_UNREAD_BYTES // 256) + b"odd", b"event", MIB], []

    async def send(message):
        got.append(message)
        await asyncio.sleep(0)

    async def app(scope, receive, send):
        for message in (START, *map(part, bodies[:-1]), part(bodies[-1], more=False)):
            await send(message)

    run(app, send=send)
    assert got[0] == START
    assert b"".join(message["body"] for message in got[1:]) == b"".join(bodies)
    assert [message["more_body"] for message in got[1:]] == [True] * (len(got) - 2) + [False]


def test_a_stream_that_outruns_its_reader_is_told_that_the_client_has_gone(caplog):
    sent = []

    async def app(scope, receive, send):
        gone = asyncio.create_task(receive())
        await send(START)
        while not gone.done():
            await send(part(MIB))
            sent.append(len(MIB))
            await asyncio.sleep(0.001)
        assert gone.result() == {"type": "http.disconnect"}

    run(app)
    assert MAX_UNREAD_BYTES < sum(sent) < 2 * MAX_UNREAD_BYTES
    assert "16 MiB" in caplog.text


def test_a_whole_answer_that_nobody_reads_is_dropped_at_the_deadline(monkeypatch, caplog):
    monkeypatch.setattr(edge, "STALL_DEADLINE_S", 0.01)
    written = []

    async def send(message):
        if sum(written):
            await never()
        written.append(len(message.get("body", b"")))

    async def app(scope, receive, send):
        await send(START)
        await send(part(MIB * 4, more=False))

    run(app, send=send)
    assert sum(written) < len(MIB)
    assert "read nothing" in caplog.text


def test_a_cluster_without_the_bounds_is_told_how_to_get_them():
    assert proxy_fallbacks({PROXY_HOOK_VARIABLE: PROXY_HOOK}) == []
    assert f"{PROXY_HOOK_VARIABLE}={PROXY_HOOK}" in proxy_fallbacks({})[0]
