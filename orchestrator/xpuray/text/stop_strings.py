"""Finds stop strings in text that arrives in parts."""


class StopScanner:
    """Releases text once it cannot be the start of a stop string, so that nothing sent is ever taken back.

    The match is the one that ends first, and of those the longest: no other rule is blind to how the text was split.
    """

    def __init__(self, stops: tuple[str, ...], *, keep_match: bool) -> None:
        self.match: str | None = None
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._keep_match = keep_match
        self._held = ""

    def feed(self, part: str, *, armed: bool = True) -> str:
        """Returns the text that is safe to send. A stop string that ends in an unarmed part does not count."""
        text = self._held + part
        if self._initials.isdisjoint(text):
            return text
        if armed and (found := self._search(text, len(self._held))):
            end, start = found
            self.match, self._held = text[start:end], ""
            return text[: end if self._keep_match else start]
        safe = next((start for start in range(len(text)) if self._may_begin(text, start)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _search(self, text: str, num_old: int) -> tuple[int, int] | None:
        starts = ((text.find(stop, max(0, num_old - len(stop) + 1)), len(stop)) for stop in self._stops)
        return min(((start + length, start) for start, length in starts if start >= 0), default=None)

    def _may_begin(self, text: str, start: int) -> bool:
        return text[start] in self._initials and any(stop.startswith(text[start:]) for stop in self._stops)
