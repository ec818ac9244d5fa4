"""Groups and their supervisor, on a private Ray cluster, with a tiny model."""

import asyncio
import dataclasses
import os
import signal
from unittest.mock import patch

import psutil
import pytest

from tests.support.server import Sandbox
from tests.support.tiny_models import make_checkpoint
from xpuray.cluster.runtime import ray_runtime
from xpuray.service import OverloadedError, UnavailableError
from xpuray.settings import Settings
from xpuray_worker.protocol import Sampling, StepReport, Submit

WAIT_S = 120


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    make_checkpoint(model, max_position_embeddings=8192)
    with Sandbox() as sandbox, patch.dict(os.environ, sandbox.environ, clear=True), ray_runtime("cpu"):
        yield Settings(model=str(model), device="cpu", tensor_parallel_size=2, max_num_seqs=2, max_num_queued_seqs=1)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_queue_is_bounded_and_a_dead_rank_ends_every_open_stream_with_an_error(settings):
    from xpuray.supervisor import Supervisor

    long = ([1, 2, 3], Sampling(max_tokens=8000))

    async def scenario():
        supervisor = Supervisor(settings)
        with pytest.raises(UnavailableError, match="still loading"):
            supervisor.open([long])
        await supervisor.start()
        stream = supervisor.open([long] * 2)
        with pytest.raises(OverloadedError, match="limit of 3"):
            supervisor.open([long] * 2)
        assert await stream.read(WAIT_S)

        pids = [worker["pid"] for worker in supervisor.status()["replicas"][0]["workers"]]
        os.kill(pids[1], signal.SIGKILL)
        endings = {}
        while len(endings) < 2:
            outputs = await stream.read(WAIT_S)
            assert outputs
            endings |= {index: output.finish_reason for index, output in outputs if output.finish_reason}
        assert endings == {0: "error", 1: "error"}
        assert not supervisor.healthy
        assert not supervisor.live
        assert len(supervisor.status()["incidents"]) == 1
        with pytest.raises(UnavailableError, match="failed"):
            supervisor.open([long])
        await supervisor.stop()
        assert all(map(is_gone, pids))

    asyncio.run(scenario())


def test_a_second_group_in_the_same_placement_answers_alike_over_tcp_after_a_frozen_one_is_stopped(settings):
    from xpuray.cluster.group import WorkerGroup
    from xpuray.cluster.placement import place

    async def answer_and_freeze(placement):
        messages, losses, tokens = asyncio.Queue(), [], []
        group = WorkerGroup(
            placement, settings.engine_config("cpu"), lambda _, message: messages.put_nowait(message), losses.append
        )
        await group.start()
        group.send(Submit(0, [1, 2, 3], Sampling(max_tokens=8)))
        while len(tokens) < 8:
            if isinstance(message := await asyncio.wait_for(messages.get(), WAIT_S), StepReport):
                tokens += [token for output in message.outputs for token in output.token_ids]
        os.kill(group.pid(0), signal.SIGSTOP)
        assert await group.stop() == []
        assert is_gone(group.pid(0))
        assert is_gone(group.pid(1))
        assert losses == []
        return tokens

    async def scenario():
        placement = await place(settings, {})
        afar = dataclasses.replace(placement, front=dataclasses.replace(placement.front, node_id="another"))
        assert placement.is_local
        assert not afar.is_local
        assert await answer_and_freeze(placement) == await answer_and_freeze(afar)
        placement.release()

    with patch("xpuray.cluster.group.GENTLE_DEADLINE_S", 0.2):
        asyncio.run(scenario())
