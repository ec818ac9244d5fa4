"""A plan in words and tables. Pure."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from xpuray.config.settings import MAX_REPLICAS
from xpuray.hardware.planning.estimate import Estimate
from xpuray.hardware.planning.hardware import Product
from xpuray.hardware.planning.host_estimate import HostEstimate
from xpuray.hardware.planning.ranking_report import ranking_as_data, ranking_as_text
from xpuray.hardware.planning.survey import Plan
from xpuray.hardware.planning.tables import shares, table, wrapped
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.scheduling.cache_size import ONLY_JUST_FITS
from xpuray_worker.scheduling.sizing import RUNTIME_BYTES
from xpuray_worker.scheduling.work import count_weights

_NEAR_MISS = 0.8  # of the context that was asked for


def as_text(plan: Plan, host: HostEstimate | None, model: str, notes: Sequence[str], command: str | None) -> str:
    architecture = plan.architecture
    heading = [
        f"{model}: {architecture.name}, {architecture.num_layers} layers, {_weights(plan)}, "
        f"up to {architecture.max_context:,} tokens",
        *(_cards(product, plan.hardware.count and count) for product, count in Counter(plan.hardware.cards).items()),
    ]
    ending = [f"Run:\n{command}"] if command else wrapped(_ways_out(plan))
    blocks = heading, _shard_table(plan), _estimate_table(plan), wrapped([_legend(plan)]), list(_verdicts(plan))
    remarks = wrapped([*_sharing(plan), *_host_cache(plan, host), *_speculation(plan), *notes])
    return "\n\n".join("\n".join(block) for block in (*blocks, *ranking_as_text(plan), remarks, ending) if block)


def as_data(plan: Plan, host: HostEstimate | None, notes: Sequence[str], command: str | None) -> dict[str, Any]:
    return {
        "device": plan.hardware.product,
        "count": plan.hardware.count,
        "cards": [card.name for card in plan.hardware.cards] if plan.hardware.is_counted else None,
        "request_len": plan.request_len,
        "estimates": plan.estimates,
        "chosen": plan.chosen,
        "replicas": plan.num_replicas,
        **ranking_as_data(plan),
        "host_cache": host,
        "notes": notes,
        "command": command,
    }


def caveats(plan: Plan) -> Iterator[str]:
    yield from plan.hardware.notes
    scheme = read_scheme(plan.architecture.quantization_config, None)
    if scheme and len(scheme.kinds) > 1 and not scheme.targets:
        yield f"The checkpoint mixes widths, and all are counted as {scheme.kind}, so its weights will differ."
    if (chosen := plan.chosen) is None:
        return
    yield from chosen.fallbacks
    if chosen.tower_bytes and chosen.capacity:
        yield (
            f"The vision tower takes {_gib(chosen.tower_bytes)} GiB of rank 0's card, for images of up to "
            f"{chosen.capacity.max_image_tokens:,} tokens. With --language-model-only, the cache gets that memory."
        )
    if chosen.width != plan.estimates[0].width:
        yield f"The command rounds the weights to {chosen.width} as they load, which costs some accuracy."
    if plan.has_tried_fp8_cache:
        yield "Nothing fits without --kv-cache-dtype fp8, so all figures are for that. It costs some accuracy."
    if plan.max_model_len and not chosen.has_margin and ONLY_JUST_FITS not in chosen.fallbacks:
        yield (
            "The context only just fits. If the start is refused, raise --gpu-memory-utilization, "
            "lower --max-num-seqs or pass --kv-cache-dtype fp8."
        )
    if chosen.capacity and not plan.max_model_len and chosen.capacity.max_model_len < plan.architecture.max_context:
        yield f"The command's context will be about {chosen.capacity.max_model_len:,} tokens, which is all that fits."
    if plan.num_replicas > 1:
        yield f"The figures are those of one of the command's {plan.num_replicas} replicas."
    hardware, num_used = plan.hardware, plan.num_replicas * chosen.world_size
    num_idle = (hardware.count or 0) - num_used
    if plan.num_replicas == MAX_REPLICAS and num_idle > 0:
        yield (
            f"A server has at most {MAX_REPLICAS} replicas, which leaves {num_idle:,} of the cards idle. "
            "Raise --tensor-parallel-size, or start another server on them."
        )
    elif num_idle > 0:
        yield f"The command leaves {num_idle:,} of the cards idle."
    if hardware.mask(num_used) and not hardware.mask_entries:
        yield "Its mask numbers the cards as --cards lists them. Compare that with `xpuray doctor`."
    if plan.num_replicas > 1 and len(set(hardware.at(hardware.best(num_used)))) > 1:
        yield "A replica may get any of the cards, so the figures are for the smallest."


def _weights(plan: Plan) -> str:
    architecture = plan.architecture
    embedding = 0 if architecture.tied_embeddings else architecture.vocab_size * architecture.hidden_size
    count = count_weights(architecture).stored + embedding
    return f"{count / 1e9:.1f}B weights" if count >= 1e9 else f"{count / 1e6:.3g}M weights"


def _cards(product: Product, count: int | None) -> str:
    bandwidth = f", {product.bandwidth_bytes_s / 1e9:,.0f} GB/s" if product.bandwidth_bytes_s else ""
    figures = f"{_gib(product.memory_bytes)} GiB{bandwidth}"
    if product.kind == "cpu":
        return f"CPU: {figures}"
    name = f"{product.name} tile" if product.num_tiles > 1 else product.name
    return f"{count} x {name}: {figures} each" if count else f"Cards of {figures} each"


def _shard_table(plan: Plan) -> list[str]:
    listed = [
        each for each in plan.estimates if each.pipeline_parallel_size == plan.estimates[0].pipeline_parallel_size
    ]
    # Unlike cards get shards that depend on the width, and the chosen one counts.
    rows = {each.tensor_parallel_size: each for each in listed}
    rows |= {each.tensor_parallel_size: each for each in listed if plan.chosen and each.width == plan.chosen.width}
    cells = [[str(size), *(shares(own[:size]) for own in row.shards.values())] for size, row in rows.items()]
    return table([["TP", *plan.estimates[0].shards], *cells])


def _estimate_table(plan: Plan) -> list[str]:
    head = [
        ["", "", "weights", "step", "cache", "cache", "longest", "requests", "tok/s ceiling", "", ""],
        [
            "TP",
            "width",
            "GiB",
            "GiB",
            "GiB",
            "tokens",
            "context",
            f"of {plan.request_len:,}",
            "(estimate)",
            "drafts",
            "",
        ],
    ]
    if any(each.pipeline_parallel_size > 1 for each in plan.estimates):
        head[1][0] = "TPxPP"
    return table([*head, *(_row(each, plan) for each in plan.estimates)])


def _row(each: Estimate, plan: Plan) -> list[str]:
    stages = f"x{each.pipeline_parallel_size}" if each.pipeline_parallel_size > 1 else ""
    start = [f"{each.tensor_parallel_size}{stages}", each.width, _gib(each.weight_bytes)]
    longest = f"{each.longest_context:,}" if each.longest_context else "-"
    if each.capacity is None:
        return [*start, "-", "-", "-", longest, "-", "-", "-", "does not fit"]
    memory = [_gib(each.working_bytes), _gib(each.cache_bytes), f"{each.cache_tokens:,}"]
    ceiling = "-" if each.tokens_s_ceiling is None else f"{each.tokens_s_ceiling:,.0f}"
    drafts = each.drafts.drafter or "text" if each.drafts else "none"
    verdict = "chosen" if each is plan.chosen else ""
    return [*start, *memory, longest, str(each.concurrent_requests), ceiling, drafts, verdict]


def _legend(plan: Plan) -> str:
    product = plan.hardware.product
    unit = "rank" if product.kind == "cpu" else "card"
    ceiling = "The ceiling is one request's, without drafts, from memory bandwidth alone: expect less."
    return (
        f"All figures are estimates. Memory is that of the fullest {unit}, which also keeps {_gib(RUNTIME_BYTES)} GiB "
        f"for the runtime. {ceiling if product.bandwidth_bytes_s else 'Speeds need --device-bandwidth.'}"
    )


def _sharing(plan: Plan) -> Iterator[str]:
    if not (plan.chosen and (capacity := plan.chosen.capacity)):
        return
    if capacity.num_state_slots:
        yield (
            f"Tokens and recurrent states share the cache by need. A state takes {plan.chosen.slab_bytes / 2**20:,.0f} "
            f"MiB, as much as {capacity.tokens_in(1):,} tokens. Each running request has one, and a conversation "
            f"keeps up to three more to resume from. Up to {capacity.max_num_seqs} requests run at once."
        )
    windows = sorted({group.window for group in capacity.groups if group.window})
    if windows and windows[0] < capacity.max_model_len:
        sizes = " or ".join(f"{window:,}" for window in windows)
        if all(group.window for group in capacity.groups):
            yield f"A request holds only its window of {sizes} tokens and one step, so it can be longer than the cache."
        else:
            yield (
                f"Cache tokens are those of the layers with full attention. In the other layers, a request also holds "
                f"its window of {sizes} tokens and one step, which come out of the same memory."
            )


def _host_cache(plan: Plan, host: HostEstimate | None) -> Iterator[str]:
    if host is None:
        return
    if host.num_bytes:
        default = " That follows from this host's free memory, and --kv-offloading-size changes it."
        yield (
            f"The cache in host memory takes up to {_gib(host.num_bytes)} GiB for each replica, and holds about "
            f"{host.tokens:,} tokens.{default * host.is_default}"
        )
        if plan.chosen and plan.chosen.capacity and host.tokens <= plan.chosen.capacity.cache_tokens:
            yield (
                "It holds no more than the cards, so it helps after a fault, but not when conversations displace each "
                "other. For that, raise --kv-offloading-size or add host memory."
            )
    yield from (f"On this host: {each}" for each in host.fallbacks)


def _speculation(plan: Plan) -> Iterator[str]:
    if not (plan.chosen and (drafts := plan.chosen.drafts)):
        return
    sources = [f"the {drafts.drafter} drafter"] * bool(drafts.drafter) + ["text matches"] * drafts.matches_text
    text = f"Speculation (method {drafts.method}) drafts from {' and '.join(sources)}"
    text += "." if plan.hardware.product.kind == "cpu" else f", and takes {_gib(drafts.memory_bytes)} GiB of a card."
    if drafts.speed_up is None:
        yield f"{text} Its gain depends on how much of the output repeats the context."
        return
    ceiling = f", to {drafts.tokens_s_ceiling:,.0f} tok/s" if drafts.tokens_s_ceiling else ""
    yield (
        f"{text} If {drafts.num_drafts} drafts a step give an acceptance length of {drafts.acceptance_length:.1f}, "
        f"the ceiling changes by an estimated factor of {drafts.speed_up:.1f}{ceiling}. That length is an assumption."
    )


def _verdicts(plan: Plan) -> Iterator[str]:
    context = f" with {plan.max_model_len:,} tokens of context" if plan.max_model_len else ""
    for width in dict.fromkeys(each.width for each in plan.estimates):
        alike = [each for each in plan.estimates if each.width == width]
        fitting = next((each for each in alike if each.capacity), None)
        size = (fitting or alike[-1]).world_size
        place = "the CPU" if plan.hardware.product.kind == "cpu" else f"{size} card{'s' * (size > 1)}"
        yield f"{width}{context} {'fits' if fitting else 'does not fit'} on {place}."
        if not fitting and alike[-1].longest_context >= _NEAR_MISS * (plan.max_model_len or math.inf):
            yield from wrapped([f"It is close: {alike[-1].problem}"])


def _ways_out(plan: Plan) -> list[str]:
    nearest = max(reversed(plan.estimates), key=lambda each: each.longest_context)
    stages = f" in {nearest.pipeline_parallel_size} stages" if nearest.pipeline_parallel_size > 1 else ""
    return [
        f"Nothing fits. In {nearest.width} at TP {nearest.tensor_parallel_size}{stages}: {nearest.problem}",
        *["The FP8 cache does not make it fit either."] * plan.has_tried_fp8_cache,
        "Plan for more or larger cards, narrower weights, a shorter --max-model-len or a smaller model.",
    ]


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f}"
