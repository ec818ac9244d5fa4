"""Where a prompt's images lie among its tokens. They are in order, and do not overlap."""

from bisect import bisect_right
from operator import attrgetter

from xpuray_worker.protocol.messages import Capacity, ImageSpan, Submit

Spans = tuple[ImageSpan, ...]


def spans_between(images: Spans, start: int, end: int) -> Spans:
    """Those with a token at a position from `start` up to `end`."""
    first = bisect_right(images, start, key=attrgetter("end"))
    return images[first : bisect_right(images, end - 1, key=attrgetter("start"))]


def end_of_image(images: Spans, end: int) -> int:
    """Of the one that a chunk with this end would cut. `end` itself if it cuts none."""
    return max([end, *(span.end for span in spans_between(images, end - 1, end))])


def image_refusal(request: Submit, capacity: Capacity) -> str | None:
    if not capacity.max_image_tokens:
        return "The workers have no vision tower, so they take no images. The server's log and /status say why."
    end = 0
    for span in request.sampling.images:
        if span.length > (most := capacity.max_image_tokens):
            return f"An image has {span.length:,} tokens, and the vision tower takes {most:,}. Send a smaller one."
        if span.start < end or min(span.grid) < 1 or span.length != span.grid[0] * span.grid[1]:
            return "The images do not match the prompt's tokens. Check the chat template."
        end = span.end
    # The last token may be computed as a decode, which takes no embedding.
    return "The prompt ends inside an image. Add text after it." if end >= len(request.prompt) else None
