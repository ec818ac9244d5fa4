"""Whether the next group may use what was saved to host memory since the last good canary. Pure."""

from collections.abc import Sequence

from xpuray.supervision.blame import Witness, had_card_reset


class Trust:
    """One for all of a replica's groups, as a doubt lasts until a group has acted on it. It begins in doubt."""

    def __init__(self) -> None:
        self._num_doubts = 1
        self._num_before_canary = 0
        self._num_cleared = 0

    @property
    def is_in_doubt(self) -> bool:
        return self._num_doubts > self._num_cleared

    def doubt(self) -> None:
        self._num_doubts += 1

    def canary_asked(self) -> None:
        self._num_before_canary = self._num_doubts

    def canary_passed(self) -> None:
        """In a group that has the cache. It says nothing of what happened after it was asked for."""
        self._num_cleared = self._num_before_canary

    def group_failed(self, witnesses: Sequence[Witness]) -> None:
        """A copy from a card that is being reset may end as if it were whole."""
        if had_card_reset(witnesses) or any(each.failure and each.failure.kind == "wrong_answer" for each in witnesses):
            self.doubt()
