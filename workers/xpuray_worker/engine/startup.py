"""From a config to a runner that has proved itself. Every rank does the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from msgspec.structs import replace

from xpuray_kernels.autotune.trial.records import Shapes
from xpuray_kernels.ops.interface import Kernels, UnsupportedError
from xpuray_kernels.out_of_memory import is_out_of_memory
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.device import Device
from xpuray_worker.distributed.check import check_collective, check_larger_recording, check_recording
from xpuray_worker.distributed.interface import Collective
from xpuray_worker.distributed.link import in_a_graph, measure_handoff, measure_link
from xpuray_worker.distributed.numbers import gather_numbers
from xpuray_worker.engine.capacity import dtype_on, limits_on, measure_room, shortfalls
from xpuray_worker.engine.drafter_choice import choose_drafter
from xpuray_worker.engine.kernel_agreement import loading_again_if_refused
from xpuray_worker.engine.kernel_choice import Chosen, choose_kernels
from xpuray_worker.engine.kernel_shapes import kernel_shapes, with_drafter, with_options
from xpuray_worker.engine.overlap_choice import choose_overlap
from xpuray_worker.engine.proving import Proving
from xpuray_worker.engine.self_check import SelfCheck
from xpuray_worker.engine.step_check import StepCheck
from xpuray_worker.engine.tower_choice import TowerChoice
from xpuray_worker.layers.classifier import load_classifier
from xpuray_worker.layers.model import Model, load_model
from xpuray_worker.loading.checkpoint import locate, read_config
from xpuray_worker.loading.drafters import search_drafter
from xpuray_worker.loading.lora.bank import AdapterBank
from xpuray_worker.loading.pooling import label_ids, read_decoder
from xpuray_worker.models import Architecture
from xpuray_worker.models.quantization import Scheme, read_scheme
from xpuray_worker.models.split import stages_of
from xpuray_worker.offloading.fingerprint import describe_content
from xpuray_worker.offloading.opening import StoreUnavailableError, open_store
from xpuray_worker.protocol.messages import Capacity, HostSegment, Loading, Ready, Stage, Sums
from xpuray_worker.running.pooling import PoolingRunner
from xpuray_worker.running.runner import Runner
from xpuray_worker.running.stages import EarlierStage, LastStage, Pipeline, StageRunner
from xpuray_worker.running.warm_up import warm_up_plans
from xpuray_worker.scheduling.pooling import without_generation
from xpuray_worker.scheduling.sizing import Limits, graph_buckets
from xpuray_worker.scheduling.splitting import choose_split
from xpuray_worker.scheduling.work import mark_shares

Report = Callable[[Loading], None]
Loaded = tuple[Model, Chosen, Shapes]


@torch.inference_mode()
def start_runner(
    config: EngineConfig,
    device: Device,
    collective: Collective,
    report: Report,
    segment: HostSegment | None = None,
    pipeline: Pipeline | None = None,
) -> tuple[Runner, Ready]:
    """With a `segment` that works on every rank, the runner has a `host_store`, which the caller closes.

    In a `pipeline`, the `collective` is that of this rank's stage.
    """
    group = pipeline.group if pipeline else collective
    report(Loading("download"))
    has_weights = config.load_format != "dummy"
    folder = locate(config.model, config.revision, weights=has_weights, download_dir=config.download_dir)
    architecture, stated = read_decoder(folder, config), read_config(folder, config.hf_overrides)
    if pooler := architecture.pooler:
        config = without_generation(config)
    labels = label_ids(pooler, config) if pooler else None
    scheme = read_scheme(architecture.quantization_config, config.quantization)
    search = search_drafter(config, architecture, folder, collective.world_size)
    vision = TowerChoice(config, folder, stated, device)
    has_fp8_cache = config.kv_cache_dtype == "fp8"
    if group.world_size > 1:  # before the first collective, so that a hang in it is put down to this phase
        report(Loading("collectives"))
    dtype = dtype_on(device, config, architecture, group)
    split = choose_split(config, architecture, gather_numbers(device.memory_bytes, device, group))
    limits, fallbacks = limits_on(device, config, architecture, group, dtype, split)
    chunk = limits.max_num_batched_tokens, architecture.hidden_size
    check_collective(collective, device, chunk, dtype)
    link = link_in_graphs = measure_link(collective, group, device, chunk, dtype) if collective.world_size > 1 else None
    handoff = pipeline and measure_handoff(pipeline.ring, group, config.pipeline_parallel_size, device, chunk, dtype)

    obstacle = _graph_obstacle(device, collective)
    if collective.world_size > 1 and not config.enforce_eager:
        obstacle = _try_recording(obstacle, architecture, limits, dtype, device, collective, report)
    if pipeline:
        obstacle = _on_any_rank(obstacle, device, group)
    if link and not obstacle and not config.enforce_eager:
        link_in_graphs = in_a_graph(link, collective, group, device, architecture.hidden_size, dtype)
    part = split[group.rank]
    own = part.shard
    has_graphs = not obstacle and not config.enforce_eager
    has_images = bool(vision.tower) and config.kernels in ("auto", "triton")  # a vendor's that was named stays
    shapes = kernel_shapes(architecture, own, dtype, limits.block_size, has_graphs, has_images)
    shapes = with_drafter(shapes, search.found.architecture if search.found else None)
    source = None if config.load_format == "dummy" else folder

    def load(refusal: str | None = None) -> Loaded:
        adapters = AdapterBank(config.max_loras, config.max_lora_rank, device, dtype) if config.enable_lora else None
        lora_rank = adapters.lora_rank if adapters else 0
        tried = with_options(
            shapes, scheme, lora_rank, has_fp8_cache=has_fp8_cache, folder=source, architecture=architecture
        )
        chosen = choose_kernels(
            config, device, collective, tried, architecture, own, source, scheme, limits, report, refusal
        )
        model = load_model(
            architecture,
            source,
            kernels=chosen.kernels,
            collective=collective,
            device=device.torch_device,
            dtype=dtype,
            max_model_len=limits.max_model_len,
            on_progress=lambda done, total: report(Loading("weights", done, total)),
            adapters=adapters,
            scheme=scheme,
            cache_dtype=torch.float8_e4m3fn if has_fp8_cache else dtype,
            release_memory=device.release_memory,
            part=part,
        )
        if adapters:
            adapters.fill_with_dummy()
        if pooler and pooler.task == "score":
            model.classifier = load_classifier(model.parts, labels, is_tied=bool(stated.get("tie_word_embeddings")))
        return model, chosen, tried

    with _explaining(_weights_advice(config, architecture, device, scheme)):
        model, chosen, shapes = (
            loading_again_if_refused(load, device, collective) if config.kernels == "auto" else load()
        )
    kernels, graph_problem = chosen.kernels, chosen.graph_problem
    fallbacks += [*chosen.fallbacks, *model.parts.fallbacks]

    report(Loading("cache"))
    room = measure_room(config, architecture, limits, model, device, group, split, has_tower=bool(vision.tower))
    drafter, fit = choose_drafter(search, room, model, device, group, report)
    fit = vision.load(room, fit, model, group, report)
    capacity, layout = fit.capacity, fit.layouts[group.rank]
    fallbacks += [*(fit.losses or shortfalls(capacity, limits)), *fit.fallbacks]
    if capacity.speculation and shapes.delta and (slower := kernels.delta.tentative_fallback()):
        fallbacks.append(slower)
    if not all(gather_numbers(kernels.attention.capturable and not graph_problem, device, group)):
        obstacle = obstacle or graph_problem or "one of a rank's backends is of no use under a graph"
    with _explaining(_cache_advice(capacity, device)):
        kind = (LastStage if part.is_last else EarlierStage) if pipeline else PoolingRunner if pooler else Runner
        runner = kind(model, kernels, collective, device, capacity, layout, drafter, vision.images)
        if pipeline and isinstance(runner, StageRunner):
            runner.join(pipeline, capacity, fit.found.architecture.taps if fit.found else ())
        report(Loading("self-check"))
        model.pin_routes(True)
        check = SelfCheck(runner, capacity, collective, dtype, has_fp8_cache=has_fp8_cache, group=group)
        steps = StepCheck(runner, capacity, group, device, dtype, has_fp8_cache=has_fp8_cache)
        turn_obstacle = partial(_turn_obstacle, kernels, capacity, architecture, dtype, device, collective, group)
        proving = Proving(runner, capacity, check, steps, group, report, turn_obstacle)
        capacity, problem = proving.prove(may_record=not obstacle and not config.enforce_eager, device=device)
        obstacle = obstacle or problem
        overlap, refusals = choose_overlap(config, model, capacity, check, device, group, report)
        fallbacks += [*proving.fallbacks, *refusals]
        model.pin_routes(False)
        if device.kind != "cpu":  # the CPU compiles nothing
            _warm_up(runner, capacity, report)
        capacity = vision.prove(runner, capacity, group)

    if obstacle and not config.enforce_eager and (device.kind != "cpu" or device.has_graphs):
        fallbacks.append(f"Decode steps run eagerly, which is slower, because {obstacle}.")
    ready = Ready(
        capacity=capacity,
        device=device.name,
        dtype=shapes.dtype,
        kernels=kernels.names(shapes.operations),
        collective=collective.name,
        fallbacks=list(dict.fromkeys([*fallbacks, *filter(None, [vision.off_reason]), *device.fallbacks])),
        mark_shares=mark_shares(architecture, vision.tower.num_layers if vision.tower else 1),
        quantization=scheme.name if scheme else None,
        stages=tuple(Stage(layers.start, len(layers)) for layers in stages_of(split)) if pipeline else (),
        link=link_in_graphs if capacity.graph_buckets else link,
        sums=Sums(1 + 2 * architecture.num_layers, architecture.hidden_size * dtype.itemsize) if link else Sums(),
        overlap=overlap,
        handoff=handoff,
        checks=[*chosen.proofs, *check.proofs, *vision.proofs],
        images_off_reason=vision.off_reason,
    )
    wants_host_store = config.enable_prefix_caching and (not pooler or config.kv_offloading_size)
    if segment and wants_host_store:  # last, since its threads may not run while graphs are recorded
        report(Loading("self-check"))
        content = describe_content(config, folder, architecture, part, limits.max_model_len, fit.found, ready)
        ready = _add_host_store(runner, ready, segment, content, device, group)
    return runner, ready


def _add_host_store(
    runner: Runner, ready: Ready, segment: HostSegment, content: object, device: Device, collective: Collective
) -> Ready:
    try:
        store, num_slabs = open_store(
            segment, content, runner.storage.planes, runner.storage.layout, device, collective
        )
    except StoreUnavailableError as error:
        return replace(ready, fallbacks=[*ready.fallbacks, str(error)])
    runner.host_store = store
    proof = f"The cache came back unchanged from host memory, at {store.bytes_per_s / 1e9:.1f} GB/s."
    return replace(ready, capacity=replace(ready.capacity, num_host_slabs=num_slabs), checks=[*ready.checks, proof])


def _weights_advice(config: EngineConfig, architecture: Architecture, device: Device, scheme: Scheme | None) -> str:
    less = "lower --max-loras or --max-lora-rank" if config.enable_lora else "free memory"
    narrower = "" if scheme else ", or pass --quantization fp8 or sym_int4"
    more = "--tensor-parallel-size" + ("" if architecture.pooler else " or --pipeline-parallel-size")
    return f"The weights do not fit on {device.name}. Raise {more}, or {less}{narrower}."


def _cache_advice(capacity: Capacity, device: Device) -> str:
    return (
        f"{capacity.num_pages:,} cache pages leave {device.name} no room to compute. Lower "
        "--gpu-memory-utilization, --kv-cache-memory-bytes, --num-gpu-blocks-override or --max-num-batched-tokens."
    )


@contextmanager
def _explaining(advice: str) -> Iterator[None]:
    """Turns a lack of memory into a `ConfigError` with `advice`, and a kernel's refusal into one of its own."""
    try:
        yield
    except UnsupportedError as error:
        raise ConfigError(f"The chosen kernels cannot run this model, as {error}. Pass --kernels triton.") from error
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise ConfigError(advice) from error
        raise


def _graph_obstacle(device: Device, collective: Collective) -> str | None:
    if not device.has_graphs:
        return f"torch {torch.__version__} has no graphs for this device"
    return collective.graph_obstacle


def _on_any_rank(obstacle: str | None, device: Device, group: Collective) -> str | None:
    """All ranks have graphs, or none has."""
    is_obstructed = any(gather_numbers(obstacle is not None, device, group))
    return (obstacle or "another rank cannot record graphs") if is_obstructed else None


def _try_recording(
    own_obstacle: str | None,
    architecture: Architecture,
    limits: Limits,
    dtype: torch.dtype,
    device: Device,
    collective: Collective,
    report: Report,
) -> str | None:
    """Why this group's sums cannot be in graphs. If it raises, the supervisor starts a group without them."""
    if obstacle := _on_any_rank(own_obstacle, device, collective):
        return obstacle
    report(Loading("recording"))
    return check_recording(
        collective,
        device,
        (limits.max_num_batched_tokens, architecture.hidden_size),
        dtype,
        max_rows=graph_buckets(limits.max_num_seqs)[-1],
        num_sums=1 + 2 * architecture.num_layers,
    )


def _turn_obstacle(
    kernels: Kernels,
    capacity: Capacity,
    architecture: Architecture,
    dtype: torch.dtype,
    device: Device,
    collective: Collective,
    group: Collective,
    num_tokens: int,
) -> str | None:
    """Why a group that has graphs for decodes cannot have them for steps of so many prompt tokens."""
    backends = {"attention": kernels.attention} | ({"delta net": kernels.delta} if capacity.num_state_slots else {})
    unable = [f"{backend.name}'s {name}" for name, backend in backends.items() if not backend.replays_prompts]
    if any(gather_numbers(bool(unable), device, group)):
        culprit = unable[0] if unable else "another rank's backend"
        return f"{culprit} takes no prompts under a graph, as those of --kernels triton do"
    if collective.world_size == 1 or num_tokens <= graph_buckets(capacity.max_num_seqs)[-1]:
        return None
    shape = num_tokens, architecture.hidden_size
    problem = check_larger_recording(collective, device, shape, dtype, num_sums=1 + 2 * architecture.num_layers)
    return _on_any_rank(problem, device, group)


def _warm_up(runner: Runner, capacity: Capacity, report: Report) -> None:
    plans = list(warm_up_plans(capacity))
    for done, plan in enumerate(plans):
        report(Loading("warm-up", done, len(plans)))
        runner.run(plan)
