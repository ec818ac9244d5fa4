"""Which images rank 0 holds and which it fetches: first as pixels, and from their first step on as embeddings.

An image is fetched only when a sequence is about to compute its tokens. Until it comes, that sequence alone waits.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from xpuray_worker.protocol.messages import Capacity, FetchImage, ImageSpan
from xpuray_worker.scheduling.admission import turn
from xpuray_worker.scheduling.images.spans import spans_between
from xpuray_worker.scheduling.plan import ImagePart
from xpuray_worker.scheduling.sequence import NO_ROW, Sequence

DEADLINE_S = 30.0  # for some answer to come
_LONGEST_TICK_S = 1.0  # nobody reads the answers during a long step
_LARGEST_IMAGES_HELD = 4
_STEPS_AHEAD = 2


def held_tokens(capacity: Capacity) -> int:
    """Of all the images that rank 0 holds or has asked for."""
    return max(_LARGEST_IMAGES_HELD * capacity.max_image_tokens, _STEPS_AHEAD * capacity.max_num_batched_tokens)


@dataclass
class _Held:
    length: int
    is_encoded: bool = False


class ImagePlaces:
    def __init__(self, capacity: Capacity) -> None:
        self._most_tokens = held_tokens(capacity)
        self._step_tokens = capacity.max_num_batched_tokens
        self.held: OrderedDict[bytes, _Held] = OrderedDict()  # the least recently used first
        self.asked: dict[bytes, ImageSpan] = {}
        self.wanting: dict[int, tuple[Sequence, int]] = {}  # each with the position from which it goes on
        self._quiet_s = 0.0

    def may_start(self, sequence: Sequence, start: int) -> bool:
        """From this position. If its first step would stop short of an image, that image is fetched first."""
        images = spans_between(sequence.sampling.images, start, start + self._step_tokens)
        if images and images[0].digest not in self.held:
            self.wanting[sequence.id] = sequence, start
            return False
        return True

    def reach(self, sequence: Sequence, most: int) -> int:
        """How many of a running sequence's next `most` tokens come before the first image that is missing."""
        start = sequence.num_computed_tokens
        images = spans_between(sequence.sampling.images, start, start + most)
        return next((max(0, span.start - start) for span in images if span.digest not in self.held), most)

    def take_parts(self, chunks: list[tuple[Sequence, int]], num_decodes: int) -> list[ImagePart]:
        """Of a step whose chunks have just been advanced."""
        parts, offset = [], num_decodes
        for sequence, count in chunks:
            if images := sequence.sampling.images:
                start = (end := sequence.num_computed_tokens) - count
                for span in spans_between(images, start, end):
                    held, first = self.held[span.digest], max(start, span.start)
                    size, is_new = min(end, span.end) - first, not held.is_encoded
                    parts.append(ImagePart(span, first - span.start, size, offset + first - start, is_new))
                    held.is_encoded = True
                    self.held.move_to_end(span.digest)
                self.forget(sequence.id)
                if end < images[-1].end:
                    self.wanting[sequence.id] = sequence, end
            offset += count
        return parts

    def forget(self, sequence_id: int) -> None:
        self.wanting.pop(sequence_id, None)

    def next_fetch(self) -> FetchImage | None:
        """It makes room by dropping images that are not needed before this one."""
        sooner: set[bytes] = set()
        for span in self._upcoming():
            if span.digest not in self.held and span.digest not in self.asked:
                return self._ask(span, sooner)
            sooner.add(span.digest)
        return None

    def receive(self, digest: bytes, *, is_usable: bool) -> list[Sequence]:
        """Takes the answer to a fetch. Returns the sequences that cannot go on."""
        span, self._quiet_s = self.asked.pop(digest), 0.0
        if is_usable:
            self.held[digest] = _Held(span.length)
            return []
        return [
            sequence
            for sequence, start in self.wanting.values()
            if any(each.digest == digest and each.end > start for each in sequence.sampling.images)
        ]

    def overdue(self, elapsed_s: float) -> list[bytes]:
        self._quiet_s += min(elapsed_s, _LONGEST_TICK_S)
        return list(self.asked) if self._quiet_s > DEADLINE_S else []

    def _upcoming(self) -> Iterator[ImageSpan]:
        """Running sequences come first, and the next image of each before the later ones of any."""
        places = []
        for sequence, start in self.wanting.values():
            is_waiting = sequence.row == NO_ROW
            images = spans_between(sequence.sampling.images, start, start + _STEPS_AHEAD * self._step_tokens)
            for index, span in enumerate(images):
                gives_way = is_waiting or span.digest not in self.held  # one that is half computed keeps its place
                places.append(((is_waiting, index, gives_way, turn(sequence)), span))
        return (span for _, span in sorted(places, key=lambda place: place[0]))

    def _ask(self, span: ImageSpan, sooner: set[bytes]) -> FetchImage | None:
        upcoming = {each.digest for each in self._upcoming()}
        droppable = sorted((each for each in self.held if each not in sooner), key=upcoming.__contains__)
        lacking = span.length - self._most_tokens + sum(each.length for each in self.asked.values())
        lacking += sum(each.length for each in self.held.values())
        if lacking > sum(self.held[digest].length for digest in droppable):
            return None
        for digest in droppable:
            if lacking > 0:
                lacking -= self.held.pop(digest).length
        if not self.asked:
            self._quiet_s = 0.0
        self.asked[span.digest] = span
        return FetchImage(span.digest)
