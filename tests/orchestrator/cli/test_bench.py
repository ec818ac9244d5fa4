import asyncio
import json
import threading

import pytest
from aiohttp import web

from tests.support.server import free_port
from xpuray.cli import main
from xpuray.cli.bench.figures import summarise, table
from xpuray.cli.bench.load import Point, Reply


class OtherServer:
    """Not xpuray: it fails prompts of 13 tokens and the key `wrong`, and notes what it was sent."""

    def __init__(self):
        self.bodies, self.keys = [], set()
        self.open = self.most_open = 0

    async def models(self, request):
        return web.json_response({"data": [{"id": "embedder", "task": "embed"}, {"id": "theirs"}]})

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.keys.add(request.headers.get("Authorization"))
        if request.headers.get("Authorization") == "Bearer wrong":
            return web.json_response({"error": "who?"}, status=401)
        if len(body["prompt"]) == 13 and body["max_tokens"] != 2:
            return web.Response(text="unlucky\x1b[2J", status=400)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(body["max_tokens"]):
            await asyncio.sleep(0.03)
            await response.write(b': comment\n\ndata: {"choices": [{"text": "a"}], "usage": null}\n\n')
        self.open -= 1
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
        await response.write(f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode())
        return response


@pytest.fixture
def server():
    server, port, loop = OtherServer(), free_port(), asyncio.new_event_loop()
    app = web.Application()
    app.add_routes([web.get("/v1/models", server.models), web.post("/v1/completions", server.complete)])
    runner = web.AppRunner(app)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", port).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server.url = f"127.0.0.1:{port}"
    yield server
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


def test_figures_follow_from_the_times_of_the_replies_that_came_whole():
    replies = [
        Reply(10.0, [10.5, 10.6, 11.0], 11.0, input_tokens=7, output_tokens=6),
        Reply(10.0, [11.5, 12.0], 12.0, input_tokens=7, output_tokens=2),
        Reply(10.0, [10.1], 14.0, error="cut"),
    ]
    figures = summarise(Point(7, 6, 3), replies)
    assert (figures.duration_s, figures.output_tok_s, figures.total_tok_s, figures.requests_s) == (4, 2, 5.5, 0.5)
    assert (figures.first_token_ms["p50"], figures.inter_token_ms["p50"], figures.per_token_ms["max"]) == (
        1000,
        400,
        500,
    )
    assert figures.errors == {"cut": 1}
    assert list(table([figures]).columns[-1].cells) == ["300.0"]  # 5 tokens in 0.5 s, and 1 in 0.5 s


def test_a_sweep_gives_a_table_json_and_a_plot(server, tmp_path, capsys):
    files = ["--json", str(tmp_path / "runs.json"), "--plot", str(tmp_path / "runs.png")]
    sweep = ["--input-len", "5", "9", "--output-len", "3", "--concurrency", "1", "4", "--num-requests", "6"]
    assert (
        main(["bench", "--url", server.url, *sweep, *files, "--api-key", "k3y", "--extra-body", '{"top_p": 0.5}']) == 0
    )
    text = (tmp_path / "runs.json").read_text()
    runs = json.loads(text)["runs"]
    assert [(run["point"]["input_len"], run["point"]["concurrency"]) for run in runs] == [
        (5, 1),
        (5, 4),
        (9, 1),
        (9, 4),
    ]
    assert [len(body["prompt"]) for body in server.bodies[1:]] == [5] * 12 + [9] * 12
    assert {(body["model"], body["top_p"]) for body in server.bodies} == {("theirs", 0.5)}
    assert 1 < server.most_open <= 4 and server.keys == {"Bearer k3y"} and "k3y" not in text
    assert capsys.readouterr().out.count(" open") == 4
    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")


def test_at_a_rate_requests_do_not_wait_for_each_other(server):
    assert (
        main(["bench", "--url", server.url, "--rate", "1000", "--num-requests", "8", "--output-len", "9", "--text"])
        == 0
    )
    assert server.most_open > 1 and len(server.bodies[-1]["prompt"].split()) == 128


def test_failed_requests_are_counted_and_explained(server, capsys):
    assert main(["bench", "--url", server.url, "--input-len", "13", "--output-len", "3"]) == 1
    output = capsys.readouterr().out
    assert "3/3" in output and r"HTTP 400: unlucky\x1b[2J" in output


def test_a_refused_key_is_not_blamed_on_the_model(server, capsys):
    assert main(["bench", "--url", server.url, "--model", "theirs", "--api-key", "wrong"]) == 1
    assert "--api-key" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "Check --url"),
        (["--model", "theirs"], "Check --url"),
        (["--plot", "a.txt"], ".png"),
        (["--json", "no/where"], "be written"),
        (["--json", f"{__file__}/runs.json"], "be written"),
        (["--concurrency", "1", "8", "--num-requests", "2"], "cannot keep 8 open"),
    ],
)
def test_mistakes_are_refused_before_any_load(flags, advice, capsys):
    assert main(["bench", "--url", f"127.0.0.1:{free_port()}", *flags]) == 1
    assert advice in capsys.readouterr().err
