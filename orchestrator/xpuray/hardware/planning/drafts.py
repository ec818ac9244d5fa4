"""What speculation would take of a card, and what it would gain at an assumed acceptance. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from msgspec import Struct, structs

from xpuray.hardware.planning.hardware import Product
from xpuray.hardware.planning.speed import Group
from xpuray_worker.config import ConfigError, EngineConfig
from xpuray_worker.loading.drafters import Search, unusable
from xpuray_worker.models.blocks import Mixture
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.models.drafters.found import FoundDrafter, with_precision
from xpuray_worker.models.quantization import read_scheme
from xpuray_worker.models.split import Part, Split
from xpuray_worker.scheduling.footprint import Footprint, drafter_footprint, footprints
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


def ceiling(split: Split, cards: Sequence[Product], rank_bytes: Sequence[int]) -> float | None:
    """How often a group could read these bytes in a second. Stages take turns, and CPU ranks share one memory."""
    bandwidths = [card.bandwidth_bytes_s or 0 for card in cards]
    if not all(bandwidths):
        return None
    if cards[0].kind == "cpu":
        return bandwidths[0] / sum(rank_bytes)
    times = list(zip(split, (size / rate for size, rate in zip(rank_bytes, bandwidths, strict=True)), strict=True))
    return 1 / sum(max(own for part, own in times if part.stage == stage) for stage in range(split[0].stage + 1))


@dataclass(frozen=True)
class DraftedStep:
    """With a trained drafter, which is on the ranks of the last stage. Those come first."""

    found: FoundDrafter
    num_drafts: int
    target: list[Footprint]  # for a step that wide
    drafter: list[Footprint]

    @property
    def acceptance_length(self) -> float:
        return sum(ACCEPTANCE**place for place in range(self.num_drafts + 1))

    @property
    def passes(self) -> int:
        return 1 if self.found.architecture.reach else self.num_drafts

    def tokens_s(self, plain: Group, context: int) -> float:
        own = self.found.architecture.own
        split = tuple(Part(0, range(own.num_layers), each.shard, True) for each in self.drafter)
        drafter = replace(
            plain, architecture=own, split=split, footprints=self.drafter, rates=plain.rates[: len(split)]
        )
        verify_s = replace(plain, footprints=self.target).decode_s(context, self.num_drafts + 1)
        return self.acceptance_length / (verify_s + self.passes * drafter.decode_s(context))


def drafted_step(room: Room, fit: Fit, plain: list[Footprint]) -> DraftedStep | None:
    config, target, speculation = room.config, room.architecture, fit.capacity.speculation
    if not (fit.found and speculation and speculation.draft_lengths):
        return None
    count = min(speculation.draft_lengths, key=lambda length: abs(length - USUAL_DRAFTS))
    wide, scheme = plain, read_scheme(target.quantization_config, config.quantization)
    if target.blocks_of(Mixture):  # more tokens read more experts
        wide = footprints(config, target, scheme, room.split, room.item_bytes, count + 1)
    shards = (part.shard for part in room.split if part.is_last)
    drafter = [drafter_footprint(config, target, fit.found, shard, room.item_bytes) for shard in shards]
    return DraftedStep(fit.found, count, wide, drafter)


def describe_drafts(
    split: Split, cards: Sequence[Product], fit: Fit, plain: list[Footprint], step: DraftedStep | None
) -> Drafts | None:
    if (speculation := fit.capacity.speculation) is None:
        return None
    memory_bytes = [own.fixed_bytes for own in fit.needs]
    for rank, own in enumerate(step.drafter if step and not step.found.architecture.reads else ()):
        share = own.token_bytes / max(1, own.token_bytes + plain[rank].token_bytes)
        memory_bytes[rank] += int(share * fit.layouts[rank].num_bytes(fit.capacity.num_slabs))
    drafts = Drafts(
        method=speculation.method,
        drafter=speculation.drafter,
        matches_text=speculation.match_lengths is not None,
        memory_bytes=max(memory_bytes),
    )
    if step is None:
        return drafts
    # A state is read once more, to replay the accepted tokens.
    read = [own.step_bytes + own.slot_bytes for own in step.target]
    for rank, own in enumerate(step.drafter):
        read[rank] += step.passes * own.step_bytes
    paced = [replace(card, bandwidth_bytes_s=card.bandwidth_bytes_s or 1.0) for card in cards]
    with_drafts, without = ceiling(split, paced, read), ceiling(split, paced, [own.step_bytes for own in plain])
    assert with_drafts and without
    return structs.replace(
        drafts,
        num_drafts=step.num_drafts,
        acceptance_length=step.acceptance_length,
        speed_up=step.acceptance_length * with_drafts / without,
        tokens_s_ceiling=step.acceptance_length * with_drafts if ceiling(split, cards, read) else None,
    )
