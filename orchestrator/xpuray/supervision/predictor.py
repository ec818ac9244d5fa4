"""How long a step should take: a cost for each kind of work, timed at start-up and then learnt from healthy steps."""

from collections.abc import Sequence

from xpuray_worker.protocol.messages import Timing

SLOW_RATIO = 6.0  # a step this far over its prediction teaches nothing

# A cost is never lowered to where it explains less than this share of a step that it was lowered on. No kind of
# work can have taken longer than that whole step, so a cost stays above this share of the true one, however the
# kinds were mixed. Without it, many decodes would wear the cost of prefill down to nothing.
_LEAST_SHARE = 0.25
_FALL = 0.5
_RISE = 0.02


class Predictor:
    def __init__(self, costs_s: Sequence[float], mark_shares: Sequence[float]) -> None:
        self._costs_s = list(costs_s)
        self._mark_shares = mark_shares

    def predict_s(self, work: Sequence[float]) -> float:
        return sum(cost * amount for cost, amount in zip(self._costs_s, work, strict=True))

    def predict_gap_s(self, work: Sequence[int], weight: float = 1.0) -> float:
        """The longest time between two signs of progress, where a layer takes `weight` times the average one's."""
        shares = [min(1.0, weight * share) for share in self._mark_shares]
        return self.predict_s([amount * share for amount, share in zip(work, shares, strict=True)])

    def alone_s(self, timing: Timing, last_share: float) -> float:
        """What a step would have taken with no other in flight, which is what the costs are for.

        That is no less than the time since the step before it. It is no more than its whole time in flight, nor than
        if the last stage, which has `last_share` of the work, had been busy all along. In between, the costs stand.
        """
        most_s = min(timing.took_s + timing.overlap_s, timing.took_s / last_share)
        return max(timing.took_s, min(self.predict_s(timing.work), most_s))

    def learn(self, work: Sequence[int], took_s: float) -> None:
        predicted_s = self.predict_s(work)
        ratio = took_s / predicted_s
        if not 0 < ratio < SLOW_RATIO:
            return
        for kind, amount in enumerate(work):
            if amount:
                cost = self._costs_s[kind]
                share = cost * amount / predicted_s
                if ratio > 1:
                    self._costs_s[kind] = cost * ratio ** (_RISE * share)
                else:
                    lowest = min(cost, _LEAST_SHARE * took_s / amount)
                    fall = _FALL if ratio > _FALL else 1.0
                    self._costs_s[kind] = max(lowest, cost * ratio ** (fall * share))
