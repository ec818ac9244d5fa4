"""Adapters changed through one replica's routes, as the others' registries hold them."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import httpx
import pytest
import torch
from fastapi import FastAPI
from safetensors.torch import load_file, save_file

from tests.support.adapters import make_adapter
from tests.support.fleet import local_fleet
from tests.support.tiny_models import make_checkpoint
from xpuray.api.adapters import adapter_routes
from xpuray.api.errors import answer_errors
from xpuray.api.reading import BodyReader
from xpuray.config.settings import LoraModule, parse_settings
from xpuray.lora.registry import AdapterRegistry
from xpuray.lora.spool import Spool
from xpuray.serve.replicas.coordinator import UNCLAIMED_S, AdapterStore
from xpuray_worker.protocol.messages import AdapterPart


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    make_checkpoint(root / "base")
    for seed, name in enumerate("abc"):
        make_adapter(root / name, root / "base", seed)
    return root


@pytest.fixture(scope="module")
def settings(root):
    lora = {"enable_lora": True, "lora_modules": [f"first={root / 'c'}"], "runtime_lora_dir": str(root)}
    return parse_settings({"model": str(root / "base"), "data_parallel_size": 2, **lora})


@pytest.fixture(autouse=True)
def small_parts_and_short_waits(monkeypatch):
    monkeypatch.setattr("xpuray_worker.loading.lora.parts.PART_BYTES", 10_000)
    monkeypatch.setattr("xpuray.serve.replicas.coordinator.SILENT_S", 1.0)
    monkeypatch.setattr("xpuray.serve.replicas.coordinator.HEARTBEAT_S", 0.0)
    monkeypatch.setattr("xpuray.serve.replicas.agent.HEARTBEAT_S", 0.1)


@pytest.fixture
def digests(root, settings):
    """As a lone replica reads them from their files."""
    registry = AdapterRegistry(settings, Spool())
    return {name: registry.load(LoraModule(name=name, path=str(root / name))).adapter.digest for name in "abc"}


class Routes:
    def __init__(self, replica, settings):
        self.replica = replica
        self.registry = AdapterRegistry(settings, replica.supervisor.spool)
        replica.agent.equip(self.registry, [])
        self._app = FastAPI()
        answer_errors(self._app)
        self._app.include_router(adapter_routes(replica.agent, settings.runtime_lora_dir, BodyReader()))

    @property
    def held(self):
        return {served.name: served.adapter.digest for served in self.registry.adapters}

    async def post(self, verb, name, **fields):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self._app), base_url="http://route") as http:
            return await http.post(f"/v1/{verb}_lora_adapter", json={"lora_name": name, **fields})


@asynccontextmanager
async def two_fronts(settings):
    async with asyncio.timeout(60), local_fleet(settings, is_open=False) as fleet:
        yield fleet, *[await asyncio.to_thread(Routes, replica, settings) for replica in fleet.replicas]


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.02)


def test_a_change_has_reached_every_replica_when_it_is_answered(settings, digests):
    async def scene():
        async with two_fronts(settings) as (_, one, other):
            assert (await one.post("load", "x", lora_path="a")).status_code == 200
            assert one.held == other.held == {"first": digests["c"], "x": digests["a"]}
            assert (await other.post("load", "x", lora_path="b")).status_code == 400
            assert (await other.post("load", "x", lora_path="b", load_inplace=True)).status_code == 200
            assert (await other.post("unload", "first")).status_code == 200
            assert one.held == other.held == {"x": digests["b"]}
            assert (await one.post("unload", "first")).status_code == 404
            assert (await one.post("load", "y", lora_path="base")).status_code == 400
            assert one.held == other.held == {"x": digests["b"]}

    asyncio.run(scene())


def test_every_replica_knows_that_an_adapter_changes_the_vision_tower(root, settings):
    path = shutil.copytree(root / "a", root / "seeing") / "adapter_model.safetensors"
    tower = {"base_model.model.model.visual.merger.linear_fc1.lora_B.weight": torch.ones(4, 8)}
    save_file(load_file(path) | tower, path)

    async def scenario():
        async with two_fronts(settings) as (_, one, other):
            for name in ("a", "seeing"):
                (await one.post("load", name, lora_path=str(root / name))).raise_for_status()
            assert one.held == other.held
            assert [other.registry.find(name).adapter.changes_tower for name in ("a", "seeing")] == [False, True]

    asyncio.run(scenario())


def test_of_two_loads_under_one_name_at_once_one_wins_everywhere(settings, digests):
    async def scene():
        async with two_fronts(settings) as (_, one, other):
            answers = await asyncio.gather(one.post("load", "x", lora_path="a"), other.post("load", "x", lora_path="b"))
            winner = {(200, 400): "a", (400, 200): "b"}[tuple(answer.status_code for answer in answers)]
            assert one.held["x"] == other.held["x"] == digests[winner]

    asyncio.run(scene())


def test_a_replacement_gets_every_change_though_the_files_and_the_first_coordinator_are_gone(root, settings, digests):
    async def scene():
        async with two_fronts(settings) as (fleet, one, other):
            shutil.copytree(root / "a", root / "brief")
            await one.post("load", "x", lora_path="brief")
            shutil.rmtree(root / "brief")
            fleet.replace_coordinator()
            await other.replica.stop()
            new = await fleet.add()
            answer = await one.post("unload", "first")
            assert answer.status_code == 202 and "Replica 1 is starting" in answer.text
            assert (await asyncio.to_thread(Routes, new, settings)).held == {"x": digests["a"]}

    asyncio.run(scene())


def test_an_unreachable_replica_is_named_in_the_answer_and_follows_on_its_return(settings, digests):
    async def scene():
        async with two_fronts(settings) as (_, one, other):
            other.replica.is_cut_off = True
            assert (await other.post("load", "y", lora_path="b")).status_code == 503
            answer = await one.post("load", "x", lora_path="a")
            assert answer.status_code == 202 and "Replica 1 cannot be reached" in answer.text
            other.replica.is_cut_off = False
            await eventually(lambda: "x" in other.held)
            assert other.held == {"first": digests["c"], "x": digests["a"]}

    asyncio.run(scene())


def test_a_replica_with_a_full_disk_says_so_and_follows_when_there_is_room(settings, digests):
    def fail(parts, **_options):
        raise OSError("No space left on device")

    async def scene():
        async with two_fronts(settings) as (_, one, other):
            other.registry.spool.keep = fail
            answer = await one.post("load", "x", lora_path="a")
            assert answer.status_code == 202 and "No space left" in answer.text
            assert "No space left" in (await one.replica.agent.status())["replicas"][1]["fallbacks"][0]
            del other.registry.spool.keep
            await eventually(lambda: "x" in other.held)
            assert other.held["x"] == digests["a"]

    asyncio.run(scene())


def test_the_store_drops_what_was_unloaded_or_abandoned_and_keeps_an_upload_under_way():
    store, names = AdapterStore(), ["kept", "unloaded", "abandoned", "young"]
    for name in names:
        store.put(AdapterPart(name, 0, 1, name.encode()), UNCLAIMED_S if name in ("young", "unloaded") else 0)
    store.clear({"kept", "unloaded"}, {"kept"}, UNCLAIMED_S + 1)
    assert [store.get(name, 0).data for name in names] == [b"kept", b"", b"", b"young"]
