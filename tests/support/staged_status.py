"""The real API over a service whose status and metrics a test sets."""

import copy
import json
from contextlib import contextmanager
from pathlib import Path

from tests.support.local_server import serve
from tests.support.scripted import TEMPLATE, ScriptedService
from xpuray.config.settings import Settings
from xpuray.metrics.snapshot import Snapshot, Traffic

INCIDENTS = Path(__file__).parents[1] / "orchestrator/supervision/incidents-v1.jsonl"
KEY = "staged-secret"
MODEL = 'odd {model} "name" 7'


def worker(rank, **changes):
    return {
        "rank": rank,
        "stage": 0,
        "pid": 4100 + rank,
        "node": "bench-1",
        "device": f"xpu:{rank}",
        "device_name": "Arc Pro B60",
        "dtype": "bfloat16",
        "quantization": None,
        "kernels": {"attention": "triton", "norm": "triton", "rope": "reference"},
        "collective": "xccl",
    } | changes


def replica(index=0, **changes):
    return {
        "index": index,
        "state": "ready",
        "cause": None,
        "loading": None,
        "restarts": 0,
        "workers": [worker(0), worker(1)],
        "stages": [],
        "load": {"num_running": 3, "num_open": 5, "num_used_pages": 250},
        "capacity": {"num_pages": 1000, "block_size": 16, "cache_tokens": 16_000, "max_model_len": 4096},
        "fallbacks": [],
        "checks": ["The kernels agree."],
    } | changes


def pipeline():
    workers = [worker(rank, stage=1 - rank // 2, device=f"xpu:{(rank + 2) % 4}") for rank in range(4)]
    stages = [{"first_layer": first, "num_layers": size, "decode_s": 0.01} for first, size in ((0, 35), (35, 1))]
    return replica(workers=workers, stages=stages)


def linked(**overlap):
    link = {"latency_s": 42e-6, "bytes_per_s": 10.3e9, "estimated_share": {"decode": 0.29, "prefill": None}}
    overlap = {"min_tokens": None, "speedup": None, "off_reason": None} | overlap
    return replica(link=link | {"overlap": overlap}, handoff={"latency_s": 1.2e-3, "bytes_per_s": 2e9})


def unreachable(index):
    load = {"num_running": 0, "num_open": 0, "num_used_pages": 0}
    return replica(index, state="unreachable", cause="It does not answer.", workers=[], capacity=None, load=load)


def incident(**changes):
    return json.loads(INCIDENTS.read_text().splitlines()[0]) | {"replica": 0} | changes


def several_models():
    """An embedder, an unloaded model and one that serves, as the front lists them."""
    pooling = {"num_pages": 0, "cache_tokens": 0, "max_model_len": 512, "pooled_size": 384}
    unloaded = unreachable(0) | {"state": "unloaded", "cause": None, "on_demand": True}
    return [
        {"model": "embedder", "task": "embed", "replicas": [replica(capacity=pooling)], "incidents": [incident()]},
        {"model": "resting", "task": "generate", "replicas": [unloaded], "incidents": []},
        {"model": "chat", "task": "generate", "replicas": [replica()], "incidents": []},
    ]


class StagedService(ScriptedService):
    """Between two scrapes, each of two engines gives 10 tokens 20 ms apart, and a first token after 250 ms."""

    def __init__(self, folder):
        super().__init__(folder)
        self.reset()

    def reset(self):
        self.model, self.replicas, self.incidents = MODEL, [replica()], []
        self.reply, self.error, self.is_down = "", None, False
        self.models = None
        self._traffic = Traffic()

    def status(self):
        if self.is_down:
            raise RuntimeError("A staged outage.")
        if self.models:
            return {"models": self.models}
        return copy.deepcopy({"model": self.model, "replicas": self.replicas, "incidents": self.incidents})

    def metrics(self):
        self._traffic.generation_tokens += 10
        self._traffic.first_token_s.observe(0.25)
        for _ in range(10):
            self._traffic.between_tokens_s.observe(0.02)
        shared = {"model_name": self.model, "state": "ready", "is_healthy": True, "traffic": self._traffic}
        return [Snapshot(engine=engine, **shared) for engine in "01"]


@contextmanager
def serve_staged(folder, **settings):
    service = StagedService(folder)
    with serve(Settings(model=folder, device="cpu", chat_template=TEMPLATE, **settings), service) as url:
        yield service, url
