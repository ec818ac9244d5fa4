"""From the settings to the widths and sources that a group speculates with."""

from xpuray_worker.config import SpeculativeConfig
from xpuray_worker.models.drafters import DrafterArchitecture
from xpuray_worker.protocol.messages import Speculation
from xpuray_worker.scheduling.sizing import LARGE_CARD_BYTES, Limits

# Each width has a graph for each size of batch, which takes time to record and to check.
_DRAFTER_WIDTHS = (2, 3, 4, 5, 8)
_TEXT_WIDTHS = (2, 4, 8, 16)
_MAX_ROWS = 32  # a larger batch keeps a card's matrix engines busy without drafts
_MAX_TOKENS, _MAX_TOKENS_ON_A_LARGE_CARD = 64, 160  # likewise; each also takes memory in a delta net's log
_SHORTEST_MATCH, _SHORTEST_FIXED_MATCH, _LONGEST_MATCH = 2, 4, 24


def choose_speculation(
    config: SpeculativeConfig, drafter: DrafterArchitecture | None, limits: Limits, card_bytes: int
) -> Speculation | None:
    """None if there is nothing to draft with, or no room for a draft."""
    matches_text = config.method in ("ngram", "suffix") or (config.method == "auto" and config.model is None)
    fixed = config.num_speculative_tokens
    if config.method == "none" or not (drafter or matches_text):
        return None
    max_rows = min(_MAX_ROWS, limits.max_num_seqs)
    if fixed:
        own = wanted = {1 + min(fixed, drafter.max_fixed_drafts if drafter else fixed)}
        max_tokens = max_rows * max(wanted)
    else:
        own = {min(width, drafter.max_drafts + 1) for width in _DRAFTER_WIDTHS} if drafter else set()
        wanted = own.union(_TEXT_WIDTHS if matches_text else ())
        max_tokens = _MAX_TOKENS_ON_A_LARGE_CARD if card_bytes >= LARGE_CARD_BYTES else _MAX_TOKENS
    max_tokens = min(max_tokens, max_rows * max(wanted), limits.max_num_batched_tokens)
    reach = drafter.reach if drafter else 0
    # The self-check needs a prompt and two steps.
    widths = sorted(width for width in wanted if width <= max_tokens and 4 * max(width, reach) <= limits.max_model_len)
    if not widths:
        return None
    return Speculation(
        method=config.method,
        widths=tuple(widths),
        max_tokens=max_tokens,
        max_rows=max_rows,
        is_adaptive=not fixed,
        match_lengths=_match_lengths(config) if matches_text else None,
        drafter=drafter.method if drafter else None,
        draft_lengths=tuple(sorted(width - 1 for width in own if width <= widths[-1])) if drafter else (),
        drafter_reach=reach,
    )


def _match_lengths(config: SpeculativeConfig) -> tuple[int, int]:
    """With a fixed length every match is used, so a short one would mostly waste the step."""
    longest = config.prompt_lookup_max or config.suffix_decoding_max_tree_depth or _LONGEST_MATCH
    usual = _SHORTEST_FIXED_MATCH if config.num_speculative_tokens else _SHORTEST_MATCH
    shortest = config.prompt_lookup_min or min(usual, longest)
    return shortest, max(shortest, longest)
