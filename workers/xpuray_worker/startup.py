"""From a config to a runner that is ready for steps. Every rank does the same."""

from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from xpuray_kernels.interface import Kernels
from xpuray_kernels.selection import BackendUnavailableError, select_kernels
from xpuray_worker import sizing
from xpuray_worker.architecture import Architecture, read_architecture
from xpuray_worker.checkpoint import locate, read_config
from xpuray_worker.collectives.interface import Collective
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.device import Device, choose_dtype, is_out_of_memory
from xpuray_worker.models import Model, load_model
from xpuray_worker.protocol import Capacity, Loading, Ready
from xpuray_worker.running.runner import Runner
from xpuray_worker.running.warm_up import warm_up_plans
from xpuray_worker.work import slowest_costs_s

Report = Callable[[Loading], None]

_CGROUP_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@torch.inference_mode()
def start_runner(config: EngineConfig, device: Device, collective: Collective, report: Report) -> tuple[Runner, Ready]:
    dummy = config.load_format == "dummy"
    report(Loading("download"))
    folder = locate(config.model, config.revision, weights=not dummy)
    architecture = read_architecture(read_config(folder))
    limits = sizing.choose_limits(config, architecture)
    dtype = choose_dtype(config.dtype, architecture.checkpoint_dtype, device)
    try:
        kernels, fallbacks = select_kernels(config.kernels, device.torch_device)
    except BackendUnavailableError as error:
        raise ConfigError(str(error)) from error

    try:
        model = load_model(
            architecture,
            None if dummy else folder,
            kernels=kernels,
            collective=collective,
            device=device.torch_device,
            dtype=dtype,
            max_model_len=limits.max_model_len,
            on_progress=lambda done, total: report(Loading("weights", done, total)),
        )
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(
            f"The weights do not fit on {device.name}. Raise --tensor-parallel-size, or free the card's memory."
        ) from error

    report(Loading("cache"))
    obstacle = _graph_obstacle(device, kernels, collective)
    if obstacle and device.kind != "cpu" and not config.enforce_eager:
        fallbacks.append(f"Decode steps run eagerly, which is slower, because {obstacle}.")
    capacity = Capacity(
        max_model_len=limits.max_model_len,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        block_size=limits.block_size,
        num_pages=_measure_pages(config, architecture, limits, model, device, collective),
        vocab_size=architecture.vocab_size,
        graph_buckets=() if obstacle or config.enforce_eager else sizing.graph_buckets(limits.max_num_seqs),
    )
    try:
        runner = Runner(model, kernels, collective, device, capacity)
        _prepare(runner, capacity, device, report)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(
            f"{capacity.num_pages:,} cache pages leave {device.name} no room to compute. Lower "
            "--gpu-memory-utilization, --num-gpu-blocks-override or --max-num-batched-tokens."
        ) from error
    return runner, Ready(
        capacity=capacity,
        device=device.name,
        dtype=str(dtype).removeprefix("torch."),
        kernels=kernels.names(),
        collective=collective.name,
        fallbacks=fallbacks,
        slowest_costs_s=slowest_costs_s(architecture, device.kind),
    )


def _graph_obstacle(device: Device, kernels: Kernels, collective: Collective) -> str | None:
    if not device.has_graphs:
        return f"torch {torch.__version__} has no graphs for this device"
    if not collective.capturable:
        return f"a graph cannot record {collective.name}"
    if kernels.attention.name == "reference" and device.kind != "cpu":
        return "under a graph the reference attention would read the longest context for every sequence"
    return None


def _measure_pages(
    config: EngineConfig,
    architecture: Architecture,
    limits: sizing.Limits,
    model: Model,
    device: Device,
    collective: Collective,
) -> int:
    def gather(value: int) -> list[int]:
        return collective.all_gather(device.upload([value])).flatten().tolist()

    # This also waits for the ranks that share the card, whose weights must be in the measurement.
    page_bytes = gather(sum(shape.page_bytes(limits.block_size) for shape in model.cache_shapes))
    if (memory := device.free_and_total_bytes()) is None:
        share = sizing.HOST_MEMORY_SHARE * page_bytes[collective.rank] / sum(page_bytes)
        cache_bytes = int(share * _host_memory_bytes())
    else:
        item_bytes = model.cache_shapes[0].dtype.itemsize
        step_bytes = sizing.working_bytes(architecture, limits, collective.world_size, item_bytes)
        cache_bytes = sizing.card_cache_bytes(config, *memory, step_bytes)
    return sizing.count_pages(config, limits, gather(cache_bytes), page_bytes)


def _host_memory_bytes() -> int:
    limits = [path.read_text().strip() for path in _CGROUP_MEMORY_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def _prepare(runner: Runner, capacity: Capacity, device: Device, report: Report) -> None:
    for done, bucket in enumerate(reversed(capacity.graph_buckets)):
        report(Loading("graphs", done, len(capacity.graph_buckets)))
        runner.graphs.capture(bucket)
    if device.kind != "cpu":  # the CPU compiles nothing
        plans = list(warm_up_plans(capacity))
        for done, plan in enumerate(plans):
            report(Loading("warm-up", done, len(plans)))
            runner.launch(plan).wait()
