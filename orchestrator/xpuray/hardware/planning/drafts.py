"""What speculation would take of a card, and what it would gain at an assumed acceptance. Pure."""

from dataclasses import replace

from msgspec import Struct, structs

from xpuray.hardware.planning.hardware import Product
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.loading.drafters import Search, unusable
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.drafters.found import with_precision
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.scheduling.footprint import drafter_footprint, footprints
from xpuray_worker.scheduling.speculation.fitting import Fit, Room

ACCEPTANCE = 0.78  # of a draft, if those before it stand. Four drafts then give 3.2 tokens a step.
USUAL_DRAFTS = 4


class Drafts(Struct, frozen=True, kw_only=True):
    method: str
    drafter: str | None
    matches_text: bool
    memory_bytes: int  # of the rank that has the most, with the drafter's share of the cache
    num_drafts: int | None = None  # this and the rest are for a trained drafter
    acceptance_length: float | None = None  # assumed
    speed_up: float | None = None  # of one request, if only memory bandwidth counted
    tokens_s_ceiling: float | None = None


def drafter_on(config: EngineConfig, drafter: DrafterArchitecture | None, world_size: int) -> Search:
    asked = config.speculative_config
    if drafter is None:
        return Search(asked, None, [])
    try:
        drafter.own.shard(0, world_size)
    except ConfigError as error:
        return Search(asked.without_drafter(), None, [unusable(asked, error)])
    return Search(asked, with_precision(config, drafter, None), [])


def describe_drafts(room: Room, fit: Fit, product: Product) -> Drafts | None:
    config, target, capacity = room.config, room.architecture, fit.capacity
    if (speculation := capacity.speculation) is None:
        return None
    scheme = read_scheme(target.quantization_config, config.quantization)
    plain = footprints(config, target, scheme, room.split, room.item_bytes)
    drafting = (
        [drafter_footprint(config, target, fit.found, own.shard, room.item_bytes) for own in plain] if fit.found else []
    )
    share = drafting[0].token_bytes / (drafting[0].token_bytes + plain[0].token_bytes) if drafting else 0
    shares = [int(share * layout.num_bytes(capacity.num_slabs)) for layout in fit.layouts]
    drafts = Drafts(
        method=speculation.method,
        drafter=speculation.drafter,
        matches_text=speculation.match_lengths is not None,
        memory_bytes=max(own.fixed_bytes + cache for own, cache in zip(fit.needs, shares, strict=True)),
    )
    if not (fit.found and speculation.draft_lengths):
        return drafts
    count = min(speculation.draft_lengths, key=lambda length: abs(length - USUAL_DRAFTS))
    length = sum(ACCEPTANCE**place for place in range(count + 1))
    passes = 1 if fit.found.architecture.reach else count
    wide = footprints(config, target, scheme, room.split, room.item_bytes, count + 1)
    # A state is read once more, to replay the accepted tokens.
    step = [own.step_bytes + own.slot_bytes + passes * by.step_bytes for own, by in zip(wide, drafting, strict=True)]
    unit = replace(product, bandwidth_bytes_s=1.0)
    with_drafts, without = unit.steps_s(step), unit.steps_s([own.step_bytes for own in plain])
    assert with_drafts and without
    return structs.replace(
        drafts,
        num_drafts=count,
        acceptance_length=length,
        speed_up=length * with_drafts / without,
        tokens_s_ceiling=length * with_drafts * product.bandwidth_bytes_s if product.bandwidth_bytes_s else None,
    )
