"""Run as a module in a `Sandbox` that has a head: scenes among Ray nodes that differ only by loopback address."""

import asyncio
import contextlib
import ctypes
import json
import logging
import os
import sys

import psutil
import pytest

from tests.support.server import is_alive
from tests.support.simulation import generate
from xpuray.cluster.runtime import find_cluster, ray_runtime
from xpuray.config.settings import parse_settings
from xpuray_worker.config import ConfigError
from xpuray_worker.protocol.messages import Sampling

DEADLINE_S = 120
PR_SET_CHILD_SUBREAPER = 36
SEQUENCES = [([1, 2, 3], Sampling(max_tokens=200, temperature=1, seed=seed)) for seed in range(2)]


async def until(condition):
    async with asyncio.timeout(DEADLINE_S):
        while not condition():
            await asyncio.sleep(0.1)


class Node:
    """To the others, a frozen node is one behind a cut link."""

    @classmethod
    async def join(cls, address, **resources):
        """As `ray.cluster_utils` adds one. `ray start` would need the mode in which Ray probes a public address."""
        from ray._private.node import Node as RayNode
        from ray._private.parameter import RayParams

        from xpuray.cluster.hosts import living_nodes

        ports = dict.fromkeys(
            ["node_manager_port", "dashboard_agent_listen_port", "min_worker_port", "max_worker_port"], 0
        )
        parameters = RayParams(
            gcs_address=find_cluster(),
            node_ip_address=address,
            object_store_memory=100_000_000,
            include_log_monitor=False,
            **ports,
            **resources,
        )
        started, node = RayNode(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False), cls()
        node.id, node.root = started.node_id, psutil.Process(started.all_processes["raylet"][0].process.pid)
        await until(lambda: any(each["NodeID"] == node.id for each in living_nodes()))
        return node

    def each_process(self, method):
        for process in [self.root, *self.root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                method(process)

    async def die(self, sparing=None):
        from xpuray.cluster.hosts import living_nodes

        self.each_process(lambda process: process == sparing or process.kill())
        await until(lambda: all(each["NodeID"] != self.id for each in living_nodes()))


async def replicas_at_once(settings):
    """Prints the masks of groups that were placed together. There is to be room for no more."""
    from xpuray.cluster.placement import place
    from xpuray.cluster.ray_internals import count_free_slots

    placements = await asyncio.gather(*(place(settings, os.environ) for _ in range(settings.data_parallel_size)))
    with pytest.raises(ConfigError, match="other work in the Ray cluster holds"):
        await place(settings, os.environ)
    released = placements.pop()
    released.release()
    await until(
        lambda: count_free_slots().total() >= released.local_host.num_slots - len(placements) * len(released.ranks)
    )
    for placement in [*placements, await place(settings, os.environ)]:
        for rank in placement.environments:
            print("mask", rank.variables["ZE_AFFINITY_MASK"])


async def print_fallbacks(settings):
    """Those that `/status` shows of the place."""
    from xpuray.cluster.ray_executor import RayExecutor

    executor = RayExecutor(settings, os.environ)
    await executor.open()
    for fallback in executor.fallbacks:
        print("fallback", fallback)
    executor.close()


async def cards_move(settings):
    """The head has two cards."""
    from xpuray.cluster.hosts import HostInventory
    from xpuray.cluster.placement import place, place_again

    def placements(placement):
        return [(each.node, each.card.index) for each in placement.ranks]

    inventory, node = HostInventory(settings.device), await Node.join("127.0.0.2", num_cpus=1, num_gpus=1)
    old = await place(settings, {}, inventory)
    assert placements(old) == [("127.0.0.1", 0), ("127.0.0.1", 1), ("127.0.0.2", 0)]
    assert "No host has enough free cards, so the group spans 2 hosts: 127.0.0.1, 127.0.0.2." in old.fallbacks[0]

    await node.die()
    with pytest.raises(ConfigError, match="needs 3 of the cluster's cards, with 2 free"):
        await place_again(settings, {}, old, await inventory.hosts())
    with pytest.raises(ConfigError, match="No host can take the group"):
        await place_again(settings, {}, old, [])
    assert not old.is_released

    await Node.join("127.0.0.3", num_cpus=1, num_gpus=1)
    new = await place_again(settings, {}, old, await inventory.hosts())
    assert placements(new) == [("127.0.0.1", 0), ("127.0.0.1", 1), ("127.0.0.3", 0)] and old.is_released


async def hosts_come_and_go(settings):
    """The head has one CPU."""
    from xpuray.serve.supervisor import supervise_on_ray

    def replica():
        return supervisor.status()["replicas"][0]

    def is_waiting():
        return "The host 127.0.0.2 does not answer. The group needs 2" in (replica()["cause"] or "")

    async def freeze_amid_streams():
        rank = psutil.Process(replica()["workers"][1]["pid"])
        streams = asyncio.create_task(generate(supervisor, SEQUENCES))
        await asyncio.sleep(0.05)
        node.each_process(psutil.Process.suspend)
        return rank, streams

    async def finish(streams):
        """A group that gave up ends its streams with an error, which is another fault than a changed token."""
        for (tokens, ending), (expected, _) in zip(await streams, undisturbed, strict=True):
            assert tokens == expected[: len(tokens)], f"The tokens changed from {expected} to {tokens}."
            assert (ending, len(tokens)) == ("length", len(expected)), f"After {len(tokens)} tokens: {ending}"

    def thaw_all_but(rank):
        node.each_process(lambda process: process == rank or process.resume())

    node, supervisor = await Node.join("127.0.0.2", num_cpus=1), supervise_on_ray(settings)
    await supervisor.start()
    assert [worker["node"] for worker in replica()["workers"]] == ["127.0.0.1", "127.0.0.2"]
    undisturbed = await generate(supervisor, SEQUENCES)

    print("The link is cut, and heals.", flush=True)
    rank, streams = await freeze_amid_streams()
    await until(is_waiting)
    thaw_all_but(rank)
    await finish(streams)
    assert not is_alive(rank)

    print("The node dies, and rejoins under a new id.", flush=True)
    rank, streams = await freeze_amid_streams()
    await node.die(sparing=rank)
    await until(is_waiting)
    assert is_alive(rank)
    node = await Node.join("127.0.0.2", num_cpus=1)
    await finish(streams)
    assert not is_alive(rank)

    print("The link is cut, and there is a spare host.", flush=True)
    await Node.join("127.0.0.3", num_cpus=1)
    rank, streams = await freeze_amid_streams()
    await finish(streams)
    assert [worker["node"] for worker in replica()["workers"]] == ["127.0.0.1", "127.0.0.3"]
    assert any("moved from 127.0.0.1, 127.0.0.2 to 127.0.0.1, 127.0.0.3" in each for each in replica()["fallbacks"])
    await node.die(sparing=rank)
    assert is_alive(rank)
    await Node.join("127.0.0.2", num_cpus=1)
    await until(lambda: not is_alive(rank))

    assert [(each["kind"], each["rank"]) for each in supervisor.status()["incidents"]] == [("unreachable", 1)] * 3
    await supervisor.stop()


async def an_unload_outlasts_its_host(settings):
    """The head has one CPU."""
    from xpuray.serve.on_demand.supervisor import OnDemandSupervisor
    from xpuray.serve.supervisor import supervise_on_ray

    node, model = await Node.join("127.0.0.2", num_cpus=1), OnDemandSupervisor(lambda: supervise_on_ray(settings))
    assert (await model.follow("load", 1)).state == "loaded"
    undisturbed = await generate(model, SEQUENCES)
    rank = psutil.Process(model.status()["replicas"][0]["workers"][1]["pid"])
    node.each_process(psutil.Process.suspend)
    assert (await model.follow("unload", 1)).state == "stuck"
    await node.die(sparing=rank)
    assert (await model.follow("load", 1)).state == "stuck" and is_alive(rank)

    await Node.join("127.0.0.2", num_cpus=1)
    await until(lambda: model.status()["replicas"][0]["state"] == "unloaded")
    assert not is_alive(rank) and (await model.follow("load", 1)).state == "loaded"
    assert await generate(model, SEQUENCES) == undisturbed
    await model.stop()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # or a frozen rank gets SIGHUP when its raylet dies
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    given = parse_settings(json.loads(sys.argv[2]))
    with ray_runtime(given.device):
        asyncio.run(globals()[sys.argv[1]](given))
