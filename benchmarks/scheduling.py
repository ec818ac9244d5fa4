"""Host time to plan a step of 256 decodes, prepare its inputs and retire it, as the queue and the context grow.

    python -m benchmarks.scheduling

The model does nothing, so what is timed is everything else. Figures are means. The whole step also waits for the
device, retires the step and encodes the report.
"""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from msgspec.structs import replace

from xpuray.hardware.cards import resolve_device
from xpuray_kernels.backends.registry import load_backend
from xpuray_kernels.ops.interface import Batch, Kernels, KVCache
from xpuray_worker.config import EngineConfig
from xpuray_worker.device import Device, open_device
from xpuray_worker.distributed.interface import Alone
from xpuray_worker.engine.loop import Engine
from xpuray_worker.layers.model import Kept, Model
from xpuray_worker.models.sharding import Shard
from xpuray_worker.protocol.channel import frame
from xpuray_worker.protocol.messages import CacheGroup, Capacity, Ready, Sampling, Submit
from xpuray_worker.running.runner import Runner
from xpuray_worker.running.structured_output.vocabulary import Vocabulary
from xpuray_worker.scheduling.layout import GroupLayout, Layout

RUNNING, WARM_UP, STEPS, VOCABULARY = 256, 4, 256, 16
NO_LAYERS = Layout((CacheGroup(),), (GroupLayout(1, 1, 0),), (), num_planes=1, state_bytes=0, stride=1, first_slab=1)


class NoModel(Model):
    num_collectives = 0

    def __init__(self) -> None:
        self.cache_shapes, self.is_last, self.adapters, self.dtype = [], True, None, torch.float32
        self.hidden_size, self.parts = VOCABULARY, SimpleNamespace(shard=Shard(0, 1))

    def forward(
        self,
        token_ids: torch.Tensor,
        batch: Batch,
        caches: Sequence[KVCache],
        kept: Kept | None,
        taps: object = None,
        on_layer: object = None,
    ) -> torch.Tensor:
        return torch.zeros(len(token_ids if kept is None else kept.tokens), VOCABULARY, device=token_ids.device)

    def logits(self, hidden: torch.Tensor, routing: object = None) -> torch.Tensor:
        return hidden


class FreeGraphs(Device):
    """Stands in for a card, on which a replay costs the host next to nothing."""

    def capture(self, compute: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        output = compute()
        return lambda: output


@torch.inference_mode()
def step_us(device: Device, requests: int, context: int) -> dict[str, float]:
    length = context + 2 * STEPS
    limits = {"max_num_seqs": RUNNING, "max_num_batched_tokens": RUNNING * context, "max_model_len": length}
    capacity = Capacity(block_size=64, num_pages=RUNNING * (length // 64 + 1), vocab_size=VOCABULARY, **limits)
    backend = load_backend("reference" if device.kind == "cpu" else "triton", device.torch_device)
    runner = Runner(NoModel(), Kernels.all_from(backend), Alone(), device, capacity, NO_LAYERS)
    runner.decoder.capture(RUNNING, 1)
    about = {"device": "", "dtype": "", "kernels": {}, "collective": "", "fallbacks": []}
    ready = Ready(capacity=replace(capacity, graph_buckets=(RUNNING,)), **about)
    config = EngineConfig(model="none")
    engine = Engine(config, runner, ready, device, lambda _: None, Vocabulary(config, VOCABULARY))
    for number in range(requests):
        engine.submit(
            Submit(number, [number % VOCABULARY, number // VOCABULARY] * (context // 2), Sampling(max_tokens=2 * STEPS))
        )
    parts: dict[str, list[float]] = {"plan_us": [], "prepare_and_launch_us": [], "whole_step_us": []}

    def timed(call: Callable[..., Any], name: str) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = call(*arguments)
            parts[name].append(1e6 * (time.perf_counter() - start))
            return result

        return run

    engine._scheduler.plan = timed(engine._scheduler.plan, "plan_us")
    runner.launch = timed(runner.launch, "prepare_and_launch_us")
    step = timed(lambda: (report := engine.step()) and frame(report), "whole_step_us")
    for _ in range(WARM_UP + STEPS):
        step()
    assert engine.load.num_running == RUNNING
    return {name: round(statistics.mean(times_us[WARM_UP:])) for name, times_us in parts.items()}


def main() -> None:
    kind = resolve_device("auto")
    device = FreeGraphs() if kind == "cpu" else None
    for requests, context in ((256, 1024), (2560, 1024), (256, 10_240)):
        figures = step_us(device or open_device(kind, 0), requests, context)
        print(json.dumps({"device": kind, "requests": requests, "context": context, **figures}), flush=True)


if __name__ == "__main__":
    main()
