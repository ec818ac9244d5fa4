"""From one rank's measurements and a link, to the speed of a group. Pure."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from benchmarks.scaling_rank import HALVES_PATTERN
from benchmarks.shapes import SHAPES
from xpuray.hardware.planning.hardware import Product, Rates
from xpuray.hardware.planning.links import LINKS, Interconnect
from xpuray.hardware.planning.speed import Group, Speed
from xpuray_worker.config import EngineConfig
from xpuray_worker.models import read_architecture
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.protocol.messages import Link
from xpuray_worker.scheduling.footprint import footprints
from xpuray_worker.scheduling.splitting import choose_split

Record = dict[str, Any]

QUANTIZATION = "sym_int4"
CARD_BYTES = 32 << 30  # of the cards for which the layers are split
_ITEM_BYTES = 2
_LEAST_SPEEDUP = 1.05  # at which a start turns the overlap on


def tensor_parallel(rank: Record, interconnect: Interconnect, *, is_release: bool) -> Speed:
    """The release, with today's kernels, gathers a row's logits, broadcasts the token, and overlaps nothing."""
    size, link = rank["tp"], interconnect.among(rank["tp"])

    def sums_s(traffic: dict[str, int]) -> float:
        layers_s = link.time_s(traffic.get("layer_calls", 0), traffic.get("layer_bytes", 0))
        if is_release and size > 1:  # a gather sends half of what an all-reduce of its result would
            return layers_s + link.time_s(2, SHAPES[rank["shape"]]["vocab_size"] * _ITEM_BYTES / 2 + 8)
        return layers_s + link.time_s(traffic.get("sampling_calls", 0), traffic.get("sampling_bytes", 0))

    decode_ms = rank["decode_ms" if interconnect.can_record or size == 1 else "decode_eager_ms"]
    prefill_s = sum(rank["chunks_ms"]) / 1e3 + sums_s(rank["prefill"])
    if not is_release and (halves := rank.get("halves")):
        overlapped_s = sum(halves["chunks_ms"]) / 1e3 + sums_s(halves["prefill"]) + waits_s(halves, link)
        prefill_s = overlapped_s if prefill_s / overlapped_s >= _LEAST_SPEEDUP else prefill_s
    return Speed(1 / (decode_ms / 1e3 + sums_s(rank["decode"])), rank["prompt"] / prefill_s)


def waits_s(halves: Record, link: Link) -> float:
    """How long the card waits for sums that run beside it, one after the other, and that do not slow it."""
    calls = halves["prefill"]["started_calls"]
    sum_s = link.time_s(1, halves["prefill"]["started_bytes"] / calls)
    now = link_free = waited = 0.0
    ends: deque[float] = deque()
    for event, gap_ms in zip(HALVES_PATTERN, halves["gaps_ms"], strict=True):
        now += gap_ms / 1e3
        if event == "S":
            ends.append(link_free := max(link_free, now) + sum_s)
        else:
            wait = max(0.0, ends.popleft() - now)
            now, waited = now + wait, waited + wait
    return waited * calls / HALVES_PATTERN.count("S")


def pipeline(first: Record, last: Record, handoff: Link) -> Speed:
    """A stage in between is the first, in proportion to its layers. There is a hand-off into each stage."""
    layers, row_bytes = first["layers"], SHAPES[first["shape"]]["hidden_size"] * _ITEM_BYTES
    stages = [(first, count / layers[0]) for count in layers[:-1]] + [(last, 1.0)]
    decode_s = sum(share * stage["decode_alone_ms"] / 1e3 + handoff.time_s(1, row_bytes) for stage, share in stages)
    done = [0.0] * len(stages)
    for index, start in enumerate(range(0, first["prompt"], first["chunk"])):
        handoff_s, left = handoff.time_s(1, min(first["chunk"], first["prompt"] - start) * row_bytes), 0.0
        for place, (stage, share) in enumerate(stages):
            left = done[place] = max(done[place], left + handoff_s) + share * stage["chunks_ms"][index] / 1e3
    return Speed(1 / decode_s, first["prompt"] / done[-1])


def planned(rank: Record, measured: Record, interconnect: Interconnect) -> Speed:
    """By the formula of `xpuray plan`. What was not measured is as it assumes for this kind of card."""
    usual = Product(measured["device"], measured["kind"], CARD_BYTES, 1.0).rates
    assert isinstance(usual, Rates)
    attention = measured["matmul_flops_s"] * usual.attention_flops_s / usual.matmul_flops_s
    own = {name: measured[name] for name in ("bytes_s", "matmul_flops_s", "launch_s")}
    architecture, cards = read_architecture(SHAPES[rank["shape"]]), rank["tp"] * rank["pp"]
    stages = {"pipeline_parallel_size": rank["pp"], "layer_partition": tuple(rank["layers"])}
    config = EngineConfig(model=rank["shape"], device="xpu", quantization=QUANTIZATION, **stages)
    split = choose_split(config, architecture, [CARD_BYTES] * cards)
    held = footprints(config, architecture, read_scheme(None, QUANTIZATION), split, _ITEM_BYTES)
    rates = [replace(usual, attention_flops_s=attention, **own)] * cards
    group = Group(architecture, split, held, rates, interconnect, is_int4=True, unpacks=True)
    return group.speed(rank["prompt"], rank["chunk"])


def tables(records: Iterable[Record]) -> Iterator[str]:
    """In Markdown. A layout that was not wholly measured is left out."""
    ranks: dict[tuple[str, int, int, bool], Record] = {}
    rates = None
    for record in records:
        rates = record.get("rates", rates)
        if "shape" in record:
            ranks.setdefault((record["shape"], record["pp"], record["tp"], record["is_last"]), {}).update(record)
    ranks = {key: rank for key, rank in sorted(ranks.items()) if "decode_ms" in rank}
    yield f"A model, from one {rates['device'] if rates else 'device'}. Tokens a second of one stream."
    for shape in dict.fromkeys(key[0] for key in ranks):
        yield f"\n{shape}\n\n| Layout | Link | Decode before | after | plan | Prefill before | after | plan |"
        yield "|---" * 8 + "|"
        for (own, pp, tp, is_last), rank in ranks.items():
            first = ranks.get((own, pp, tp, False))
            if own != shape or not is_last or (pp > 1 and not first):
                continue
            for name, link in LINKS.items() if tp > 1 else [("any", LINKS["p2p"])]:
                before = None if first else tensor_parallel(rank, link, is_release=True)
                after = pipeline(first, rank, link.handoff) if first else tensor_parallel(rank, link, is_release=False)
                plan = planned(rank, rates, link) if rates else None
                cells = [cell for place in (0, 1) for cell in _cells(place, before, after, plan)]
                layout = f"PP {pp}" if first else f"TP {tp}" if tp > 1 else "1 card"
                yield f"| {' | '.join([layout, name, *cells])} |"


def _cells(place: int, before: Speed | None, after: Speed, plan: Speed | None) -> list[str]:
    form = ",.0f" if place else ".1f"
    formula = f"{plan[place]:{form}} ({plan[place] / after[place] - 1:+.0%})" if plan else ""
    return [f"{before[place]:{form}}" if before else "", f"{after[place]:{form}}", formula]
