"""The front's swapper and real supervisors, over fake ranks in virtual time."""

import asyncio
import contextvars
import random

import anthropic
import httpx2
import openai
import pytest

from tests.support.fake_executor import FakeExecutor, Fault
from tests.support.hash_model import expected_output
from tests.support.simulation import generate, until
from tests.support.virtual_time import run_in_virtual_time
from xpuray.api.errors import error_response
from xpuray.config.settings import parse_settings
from xpuray.errors import RequestError
from xpuray.serve.on_demand.supervisor import OnDemandSupervisor
from xpuray.serve.on_demand.swapper import Swapper
from xpuray.supervision.supervisor import Supervisor
from xpuray_worker.protocol.messages import Sampling

PROMPT, SAMPLING = [1, 2, 3], Sampling(max_tokens=20, seed=1)


class Card:
    """Room for one of the models a and b. It notes if ranks of both are ever alive at once."""

    def __init__(self):
        self.groups, self.broken, self.was_shared = [], set(), False
        self.replicas = {name: self.new_replica(name) for name in "ab"}
        self.front = self.new_front()

    def new_replica(self, name):
        def make():
            executor = FakeExecutor(random.Random(len(self.groups)))
            executor.on_launch = self._note_launch
            executor.hosts_without_the_model = {"host0"} if name in self.broken else set()
            return Supervisor(parse_settings({"model": name}), executor, lambda _: None)

        return OnDemandSupervisor(make)

    def new_front(self):
        follows = {name: lambda *order, name=name: self.replicas[name].follow(*order) for name in "ab"}
        return Swapper(follows, lambda names: len(names) <= 1)

    def state(self, name):
        return self.replicas[name].status()["replicas"][0]["state"]

    async def ask(self, name, path="/v1/completions", *, is_streamed=False, leaves_s=1e6, refusal=None, hold_s=0):
        """The status and the body."""
        sent, scope = [], {"type": "http", "path": path, "headers": []}

        async def receive():
            await asyncio.sleep(leaves_s)
            return {"type": "http.disconnect"}

        async def send(message):
            sent.append(message)

        async def forward(send):
            if refusal:
                await error_response(refusal, scope)(scope, receive, send)
                return
            stream = self.replicas[name].open([(PROMPT, SAMPLING)])
            await asyncio.sleep(hold_s)
            [(tokens, ending)] = await generate(self.replicas[name], [(PROMPT, SAMPLING)])
            stream.close()
            assert (tokens, ending) == expected_output(PROMPT, SAMPLING)
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"answer"})

        await self.front.serve(name, scope, receive, send, forward, is_streamed=is_streamed)
        assert sum("status" in each for each in sent) <= 1
        return sent[0]["status"] if sent else None, b"".join(each.get("body", b"") for each in sent)

    def _note_launch(self, group):
        self.was_shared |= not all(each.ended for each in self.groups)
        self.groups.append(group)


def on_a_card(scene, broken=""):
    async def run():
        card = Card()
        card.broken = set(broken)
        card.replicas |= {name: card.new_replica(name) for name in broken}
        result = await scene(card)
        await card.front.close()
        for replica in card.replicas.values():
            await replica.stop()
        assert not card.was_shared and all(group.ended for group in card.groups)
        return result

    return run_in_virtual_time(run())


def test_two_models_alternate_and_keep_their_counts_and_incidents():
    async def scene(card):
        assert card.state("a") == "unloaded" and card.replicas["a"].healthy and not card.groups
        await card.ask("a")
        card.groups[0].inject(Fault("kill", 1))
        await until(lambda: len(card.groups) == 2 and card.state("a") == "ready")
        for name in "babab":
            assert await card.ask(name) == (200, b"answer")
        [now], status = card.replicas["a"].metrics(), card.replicas["a"].status()
        assert (now.state, now.is_healthy, now.num_restarts, sum(now.incidents.values())) == ("unloaded", False, 1, 1)
        assert (now.traffic.num_loads, now.traffic.num_unloads, now.traffic.endings["length"] >= 3) == (3, 3, True)
        assert len(status["incidents"]) == 1 and status["replicas"][0]["workers"] == [] and card.replicas["a"].healthy

    on_a_card(scene)


def test_a_new_front_finds_a_load_under_way_and_the_old_one_is_no_longer_obeyed():
    async def scene(card):
        old = card.front
        first = asyncio.create_task(card.ask("a"))
        await until(lambda: card.groups)
        card.front = card.new_front()
        assert await card.ask("b") == await first == (200, b"answer")
        new, card.front = card.front, old
        assert (await card.ask("a"))[0] == 503 and card.state("b") == "ready"
        await old.close()
        card.front = new

    on_a_card(scene)


def test_a_new_front_does_not_cut_a_stream_of_the_old_one():
    async def scene(card):
        await card.ask("a")
        card.groups[0].executor.slowdown = 4
        stream = asyncio.create_task(generate(card.replicas["a"], [(PROMPT, Sampling(max_tokens=300))]))
        await card.front.close()
        card.front = card.new_front()
        await card.ask("b")
        assert (await stream)[0][1] == "length"

    on_a_card(scene)


def test_a_replaced_replica_is_loaded_again_by_the_next_request():
    async def scene(card):
        await card.ask("a")
        await card.replicas["a"].stop()
        card.replicas["a"] = card.new_replica("a")
        assert await asyncio.gather(card.ask("a"), card.ask("a"), card.ask("b")) == [(200, b"answer")] * 3

    on_a_card(scene)


def test_a_model_that_fails_to_load_backs_off_and_displaces_nothing_meanwhile():
    async def scene(card):
        status, body = await card.ask("a")
        assert status == 503 and b"There is no folder" in body
        assert card.state("a") == "failed" and card.replicas["a"].healthy
        assert [each[0] for each in await asyncio.gather(card.ask("b"), card.ask("a"))] == [200, 503]
        assert len(card.groups) == 2

    on_a_card(scene, broken="a")


def test_no_model_is_loaded_beside_a_rank_that_would_not_end():
    async def scene(card):
        await card.ask("a")
        card.groups[0].executor.lingers_until_s = 1e9
        status, body = await card.ask("b")
        assert status == 503 and b"Rank 0 of a could not be seen to end" in body and len(card.groups) == 1
        await card.replicas["a"].stop()
        card.replicas["a"] = card.new_replica("a")  # which knows nothing of the rank
        await asyncio.sleep(100)
        status, body = await card.ask("b")
        assert status == 503 and b"its replica is gone" in body and len(card.groups) == 1 and card.front.is_stuck("a")
        card.groups.clear()

    on_a_card(scene)


@pytest.mark.parametrize("first", "ab")
@pytest.mark.parametrize("cause", ["a slow end", "a lost host"])
def test_the_models_serve_again_once_a_stuck_rank_has_ended(cause, first):
    async def scene(card):
        await card.ask("a")
        executor, clock = card.groups[0].executor, asyncio.get_running_loop().time
        await asyncio.sleep(100)
        ends_s = clock() + 300
        if cause == "a slow end":
            executor.lingers_until_s = ends_s
        else:
            executor.cut_until_s["host0"] = ends_s
        for name in "bab":
            assert (await card.ask(name))[0] == 503 and card.front.is_stuck("a") and card.replicas["a"].live
            await asyncio.sleep(20)
        await asyncio.sleep(ends_s + 10 - clock())
        assert not card.front.is_stuck("a") and card.state("a") == "unloaded"
        assert [await card.ask(name) for name in first + "ab"] == [(200, b"answer")] * 3

    on_a_card(scene)


def test_a_client_that_hangs_up_while_it_waits_displaces_nothing():
    async def scene(card):
        await card.ask("a")
        answers = await asyncio.gather(card.ask("a", hold_s=60), card.ask("b", leaves_s=20))
        await asyncio.sleep(100)
        assert answers == [(200, b"answer"), (None, b"")] and card.state("a") == "ready"

    on_a_card(scene)


def test_a_load_is_not_cancelled_with_the_request_that_began_it():
    calls = contextvars.ContextVar("calls")  # as Serve and Ray keep those of a request, to cancel them with it

    async def scene(card):
        replica, own_calls = card.replicas["a"], []

        async def follow(order, epoch):
            calls.get([]).append(asyncio.current_task())
            return await OnDemandSupervisor.follow(replica, order, epoch)

        async def request():
            calls.set(own_calls)
            await card.ask("a")

        await card.ask("b")
        await asyncio.sleep(100)
        replica.follow, leaving = follow, asyncio.create_task(request())
        await until(lambda: len(card.groups) == 2)
        for task in (leaving, *own_calls):
            task.cancel()
        assert await card.ask("a") == await card.ask("b") == (200, b"answer")

    on_a_card(scene)


def test_ranks_are_not_started_in_the_context_of_the_order():
    order, seen = contextvars.ContextVar("order", default=None), []

    async def scene():
        executor = FakeExecutor(random.Random(0))
        executor.on_launch = lambda _: seen.append(order.get())
        replica = OnDemandSupervisor(lambda: Supervisor(parse_settings({"model": "a"}), executor, lambda _: None))
        order.set("load")
        assert (await replica.follow("load", 1)).state == "loaded" and seen == [None]
        await replica.stop()

    run_in_virtual_time(scene())


def test_a_stream_gets_keep_alives_and_then_its_answer():
    status, body = on_a_card(lambda card: card.ask("a", is_streamed=True))
    assert status == 200 and body.startswith(b": keep-alive\n\n") and body.endswith(b"\n\nanswer")


def read_with_its_client(path, body):
    reply = httpx2.Response(200, content=body, headers={"content-type": "text/event-stream"})
    options = {"api_key": "-", "base_url": "http://127.0.0.1"}
    options["http_client"] = httpx2.Client(transport=httpx2.MockTransport(lambda _: reply))
    asked = {"model": "a", "stream": True}
    if path == "/v1/messages":
        return list(anthropic.Anthropic(**options).messages.create(messages=[], max_tokens=1, **asked))
    if path == "/v1/responses":
        return list(openai.OpenAI(**options).responses.create(input="", **asked))
    return list(openai.OpenAI(**options).chat.completions.create(messages=[], **asked))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("cause", ["There is no folder", "Too long"])
def test_after_keep_alives_the_official_clients_raise_a_failed_load_or_a_refusal(path, cause):
    async def scene(card):
        await card.ask("b")
        asked = card.ask("a", path, is_streamed=True, refusal=RequestError("Too long."))
        return (await asyncio.gather(card.ask("b", hold_s=20), asked))[1]

    status, body = on_a_card(scene, broken="a" * (cause != "Too long"))
    assert status == 200 and body.startswith(b"event: ping" if path == "/v1/messages" else b": keep-alive")
    with pytest.raises((openai.APIError, anthropic.APIError), match=cause):
        read_with_its_client(path, body)
