"""The memory that speculation takes of each rank, beside the model and the cache. Pure."""

from dataclasses import dataclass, replace

from xpuray_worker.config import EngineConfig
from xpuray_worker.models import Architecture
from xpuray_worker.models.blocks import State
from xpuray_worker.models.drafters.found import FoundDrafter
from xpuray_worker.models.sharding import Shard
from xpuray_worker.models.split import Part
from xpuray_worker.protocol.messages import Speculation
from xpuray_worker.scheduling.footprint import drafter_footprint
from xpuray_worker.scheduling.plan import MAX_TURN_TOKENS
from xpuray_worker.scheduling.sizing import DEQUANTIZING_BYTES, LOGIT_COPIES, SCORED_ROWS, Limits

PARTIALS_BYTES = 140 << 20  # the most that split attention holds for the tokens of a step with drafts


@dataclass(frozen=True)
class Needs:
    weight_bytes: int = 0  # of the drafter, with its copy of the head and its table of rotations
    buffer_bytes: int = 0  # that stay in place: the delta nets' logs, and the results of a step with drafts
    step_bytes: int = 0

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.buffer_bytes + self.step_bytes


def speculation_needs(
    config: EngineConfig,
    target: Architecture,
    found: FoundDrafter | None,
    speculation: Speculation,
    limits: Limits,
    part: Part,
    item_bytes: int,
) -> Needs:
    num_stages = config.pipeline_parallel_size
    taps = [tap for tap in found.architecture.taps if 0 <= tap < part.layers.stop] if found and num_stages > 1 else []
    handed = limits.max_num_batched_tokens * len(taps) * target.hidden_size * item_bytes  # they travel with the input
    logs = speculation.max_tokens * _logged_bytes(target, found, part, item_bytes)
    if not part.is_last:  # it keeps a copy of the logs of each step that is not verified yet
        return Needs(buffer_bytes=(1 + num_stages) * logs + handed, step_bytes=PARTIALS_BYTES + handed)
    own = _of_last_stage(config, target, found, speculation.max_tokens, limits, part.shard, item_bytes)
    return replace(own, buffer_bytes=own.buffer_bytes + logs + handed)


def _logged_bytes(target: Architecture, found: FoundDrafter | None, part: Part, item_bytes: int) -> int:
    """For one token."""
    layers = list(target.layers.values())[part.layers.start : part.layers.stop]
    layers += found.architecture.own.layers.values() if found and part.is_last else ()
    caches = (layer.mixer.cache(part.shard) for layer in layers)
    return sum(each.logged_bytes(item_bytes) for each in caches if isinstance(each, State))


def _of_last_stage(
    config: EngineConfig,
    target: Architecture,
    found: FoundDrafter | None,
    tokens: int,
    limits: Limits,
    own: Shard,
    item_bytes: int,
) -> Needs:
    logits = 4 * max(0, tokens - limits.max_num_seqs) * len(own.aligned(target.vocab_size))
    sampling = 4 * LOGIT_COPIES * max(0, tokens - max(limits.max_num_seqs, SCORED_ROWS)) * target.vocab_size
    if found is None:
        return Needs(buffer_bytes=logits, step_bytes=PARTIALS_BYTES + sampling)

    drafter = drafter_footprint(config, target, found, own, item_bytes)
    feature_bytes = len(found.architecture.taps) * target.hidden_size * item_bytes  # of one token
    features = (max(tokens, limits.max_num_seqs) + MAX_TURN_TOKENS + limits.max_num_seqs + 1) * feature_bytes
    taps = 2 * limits.max_num_batched_tokens * feature_bytes  # each by itself, and then joined
    unpacks = (found.rounding or found.scheme) and not (config.quantization or target.quantization_config)
    return Needs(
        weight_bytes=drafter.weight_bytes + drafter.rounding_bytes + drafter.position_bytes * limits.max_model_len,
        buffer_bytes=logits + features,
        step_bytes=PARTIALS_BYTES + sampling + taps + (DEQUANTIZING_BYTES if unpacks else 0),
    )
