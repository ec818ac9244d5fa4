"""Run as a module in a `Sandbox` with a cluster: several models' groups on real Ray. It takes a scene and a folder."""

import asyncio
import logging
import os
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.shapes import RANDOM_WEIGHTS, write_shape
from tests.support.node_scenes import SEQUENCES, Node, until
from tests.support.server import is_alive
from tests.support.simulation import generate
from xpuray.cluster.runtime import ray_runtime
from xpuray.config.models import parse_models
from xpuray.config.settings import parse_settings
from xpuray_worker.config import ConfigError


def listed(folder, entries, **shared):
    models = []
    for name, (shape, settings) in entries.items():
        (own := folder / name).mkdir(exist_ok=True)
        models.append({"model": write_shape(shape, own), "served_model_name": name, **settings})
    return {model.name: model for model in parse_models({"models": models, **RANDOM_WEIGHTS, **shared})}


async def on_four_cards(folder):
    from xpuray.cluster.actor import create_actor
    from xpuray.cluster.hosts import HostInventory
    from xpuray.cluster.lease import Lease, place_leased
    from xpuray.cluster.placement import place
    from xpuray.cluster.ray_internals import count_free_slots
    from xpuray.cluster.reservation import reserve

    async def start(name):
        settings = models[name].settings
        placement = await place_leased(settings, {}, Lease("ours", name), 0, HostInventory("auto"))
        actors = [create_actor(placement, rank, is_disk_full=False) for rank in range(settings.world_size)]
        processes = [psutil.Process((await actor.identify.remote()).pid) for actor in actors]
        return placement, actors, processes, [each.environ()["ZE_AFFINITY_MASK"] for each in processes]

    async def free_cards_become(count):
        await until(lambda: sum(count_free_slots().values()) == count)

    one_card = parse_settings({"model": "any"})
    other = await place(one_card, {"ZE_AFFINITY_MASK": "1"})
    entries = {"large": ("qwen2.5-32b", {"tensor_parallel_size": 2, "quantization": "sym_int4"})}
    models = listed(folder, entries | {"a": ("toy", {}), "b": ("toy", {})})
    waiting = asyncio.create_task(start("a"))
    reservation = await reserve("ours", list(models.values()), {})
    large, a, b = await start("large"), await waiting, await start("b")
    assert (large[3], a[3], b[3]) == (["0", "2"], ["3"], ["3"])
    await a[1][0].__ray_call__.remote(lambda _: print("said by a rank", flush=True))
    assert a[2][0].cmdline()[0].startswith("ray::Rank")
    config = one_card.engine_config("xpu")
    shares = [each[0].config_of(0, config).memory_share_bytes for each in (large, a, b)]
    assert shares[0] is None and shares[1] + shares[2] == pytest.approx(reservation.packing.places[2].memory_bytes)

    a[0].release()  # as when its replica is replaced
    await until(lambda: not is_alive(a[2][0]))
    await free_cards_become(0)
    a = await start("a")
    assert a[3] == ["3"]

    reservation.release()  # and the front
    other.release()
    await free_cards_become(4)
    with pytest.raises(ConfigError, match="holds 3"):
        await place(parse_settings({"model": "any", "tensor_parallel_size": 2}), {})
    again = await reserve("ours", list(models.values()), {})
    assert again.packing == reservation.packing and all(map(is_alive, [*large[2], *a[2], *b[2]]))
    await free_cards_become(1)

    with pytest.raises(ConfigError, match=r"large needs.*holds 3 of its 4 cards"):
        await reserve("theirs", list(models.values()), {})
    with pytest.raises(ConfigError, match="large needs"):
        await place_leased(one_card, {}, Lease("theirs", "a"), 0, HostInventory("auto"))
    for each in (large[0], a[0], b[0], again):
        each.release()
    await free_cards_become(4)
    await place(parse_settings({"model": "any", "tensor_parallel_size": 4}), {})
    with pytest.raises(ConfigError, match=r"Another xpuray server .* uses xpu:3"):
        await start("a")


async def on_two_hosts(folder):
    """The head has one card."""
    from xpuray.cluster.hosts import HostInventory
    from xpuray.cluster.lease import Lease, place_leased
    from xpuray.cluster.ray_internals import count_free_slots
    from xpuray.cluster.reservation import reserve

    async def ranks_of(name, inventory=None):
        placement = await place_leased(models[name].settings, {}, Lease("ours", name), 0, inventory)
        placement.release()
        return [(each.host.node_id, each.node, each.card.index) for each in placement.ranks]

    large = ("qwen2.5-32b", {"tensor_parallel_size": 2, "quantization": "sym_int4"})
    models = listed(folder, {"large": large, "small": ("toy", {})})
    node = await Node.join("127.0.0.2", num_cpus=1, num_gpus=2)
    await reserve("ours", list(models.values()), {})
    assert await ranks_of("large") == [(node.id, "127.0.0.2", card) for card in (0, 1)]

    await node.die()
    assert [rank[1:] for rank in await ranks_of("small")] == [("127.0.0.1", 0)]  # with no new look at the hosts
    with pytest.raises(ConfigError, match=r"127\.0\.0\.2, which cannot be used"):
        await ranks_of("large", HostInventory("auto"))

    node = await Node.join("127.0.0.2", num_cpus=1, num_gpus=2)
    assert await ranks_of("large", HostInventory("auto")) == [(node.id, "127.0.0.2", card) for card in (0, 1)]
    await until(lambda: count_free_slots().get(node.id) == 0)


async def on_the_cpu(folder):
    from xpuray.cluster.lease import Lease
    from xpuray.cluster.reservation import reserve
    from xpuray.serve.supervisor import supervise_on_ray

    models = listed(folder, {"a": ("toy", {}), "b": ("toy", {})}, device="cpu", max_model_len=512)
    reservation = await reserve("ours", list(models.values()), {})
    a, b = (supervise_on_ray(model.settings, {}, lease=Lease("ours", name)) for name, model in models.items())
    await asyncio.gather(a.start(), b.start())

    def rank_of(supervisor):
        return psutil.Process(supervisor.status()["replicas"][0]["workers"][0]["pid"])

    undisturbed, capacity, killed, spared = await generate(a, SEQUENCES), a.capacity, rank_of(a), rank_of(b)
    assert set(spared.cpu_affinity()) == os.sched_getaffinity(0)
    killed.kill()
    assert await asyncio.gather(generate(a, SEQUENCES), generate(b, SEQUENCES)) == [undisturbed] * 2
    assert rank_of(a) != killed and a.capacity == capacity
    await a.stop()
    assert await generate(b, SEQUENCES) == undisturbed
    assert rank_of(b) == spared and not b.status()["incidents"]
    await b.stop()
    reservation.release()


async def within_a_share(folder):
    """Each has half of 4 GiB. At 512 bytes a token, a cache for all its rows would take the whole."""
    from xpuray.cluster.lease import Lease
    from xpuray.cluster.reservation import reserve
    from xpuray.serve.supervisor import supervise_on_ray

    entries = {"a": ("toy", {}), "b": ("toy", {})}
    models = listed(folder, entries, device="cpu", cpu_memory_limit=4 << 30, max_num_seqs=256)
    reservation = await reserve("ours", list(models.values()), {})
    a = supervise_on_ray(models["a"].settings, {}, lease=Lease("ours", "a"))
    await a.start()
    assert 256 << 20 < a.capacity.cache_tokens * 512 < 2 << 30, a.capacity
    await a.stop()
    reservation.release()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    with ray_runtime():
        asyncio.run(globals()[sys.argv[1]](Path(sys.argv[2])))
