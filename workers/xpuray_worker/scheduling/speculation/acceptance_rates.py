"""How likely a draft token is to be accepted, given that those before it were."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

_PRIOR_WEIGHT = 4.0
_MEMORY = 64.0  # tokens: an older one counts for ever less
_FORGETTING = 0.99  # for a step in which a kind of match was not tried, so that it is tried again in time
# From each length of a text match on, the share of next tokens that are right before any has been seen.
_MATCH_PRIORS = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 6: 0.7, 8: 0.8, 12: 0.88, 24: 0.95}
_MATCH_LENGTHS = tuple(_MATCH_PRIORS)


@dataclass(slots=True)
class Rate:
    accepted: float = 0.0
    tried: float = 0.0

    def estimate(self, prior: float) -> float:
        return (self.accepted + _PRIOR_WEIGHT * prior) / (self.tried + _PRIOR_WEIGHT)

    def add(self, accepted: int, tried: int) -> None:
        self.fade((1 - 1 / _MEMORY) ** tried)
        self.accepted += accepted
        self.tried += tried

    def fade(self, factor: float) -> None:
        self.accepted *= factor
        self.tried *= factor


class MatchRates:
    """By the length of the text match, which grows with each token that is accepted."""

    def __init__(self) -> None:
        self._rates = [Rate() for _ in _MATCH_LENGTHS]
        self._estimates = list(_MATCH_PRIORS.values())

    def chances(self, length: int, count: int) -> list[float]:
        """That the first token after a match is right, that the first two are, and so on."""
        return list(accumulate((self._estimates[_kind(length + place)] for place in range(count)), mul))

    def learn(self, length: int, accepted: int, drafted: int) -> None:
        for place in range(min(accepted + 1, drafted)):
            self._rates[_kind(length + place)].add(place < accepted, 1)

    def pass_a_step(self, *, was_tried: bool) -> None:
        for rate in () if was_tried else self._rates:
            rate.fade(_FORGETTING)
        self._estimates = list(map(Rate.estimate, self._rates, _MATCH_PRIORS.values()))


def _kind(length: int) -> int:
    return bisect_right(_MATCH_LENGTHS, length) - 1
