"""Puts images into a prompt: first a placeholder for each in its text, then each image's tokens in its ids."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from xpuray.errors import RequestError, image_error
from xpuray.images.image import Image
from xpuray.images.processing import Processor
from xpuray.requests.queries import LastQuery
from xpuray.text.image_marks import SLOT, marked, with_images
from xpuray.text.tokenizer import Tokenizer
from xpuray_worker.protocol.messages import ImageSpan

# Whose images the template is left to word, in the order in which it is tried. Some lose those in a tool's result.
_ROLES_WITH_PARTS = (("user", "tool"), ("user",), ())


class Rendered(NamedTuple):
    text: str
    # For each placeholder in the text, its image. None is one that a caller typed, and stays an ordinary token.
    placeholders: Sequence[Image | None] = ()
    query: LastQuery = LastQuery()


def render_with_images(
    messages: list[dict[str, Any]],
    images: Sequence[Image],
    render: Callable[..., str],
    tokenizer: Tokenizer,
    processor: Processor,
) -> Rendered:
    ids = processor.token_id, *processor.template_frame
    placeholder, *frame = (tokenizer.backend.id_to_token(each) or "" for each in ids)
    if placeholder not in tokenizer.added_tokens or not all(frame):
        raise image_error("The tokenizer lacks the model's tokens for images. Serve the model with its own tokenizer.")
    order = marked(message.get("content") for message in messages)
    for roles in _ROLES_WITH_PARTS:
        try:
            text = render(with_images(messages, roles, SLOT.join(frame) or SLOT), swap=(placeholder, SLOT))
        except RequestError:
            if roles:
                continue
            raise
        if len(stretches := text.split(SLOT)) == len(order) + 1:
            placeholders: list[Image | None] = [None] * stretches[0].count(placeholder)
            for index, stretch in zip(order, stretches[1:], strict=True):
                placeholders += [images[index], *[None] * stretch.count(placeholder)]
            return Rendered(placeholder.join(stretches), placeholders)
    raise image_error("The chat template leaves out its message. Check that each tool result follows its call.")


def expand(
    prompt: memoryview, placeholders: Sequence[Image | None], processor: Processor
) -> tuple[memoryview, tuple[ImageSpan, ...]]:
    ids = np.asarray(prompt)
    places = np.flatnonzero(ids == processor.token_id).tolist()
    if len(places) != len(placeholders):
        raise image_error("The tokenizer splits the token for images. Serve the model with its own tokenizer.")
    before, after = processor.frame[:1], processor.frame[1:]
    parts, spans, done, added = [], [], 0, 0
    for place, image in zip(places, placeholders, strict=True):
        if image is not None:
            tokens = np.array([*before, *[processor.token_id] * image.num_tokens, *after], ids.dtype)
            parts += [ids[done:place], tokens]
            spans.append(ImageSpan(image.digest, place + added + len(before), image.num_tokens, image.grid))
            done, added = place + 1, added + len(tokens) - 1
    return memoryview(np.concatenate([*parts, ids[done:]]).tobytes()).cast("i"), tuple(spans)


def after_truncation(spans: Sequence[ImageSpan], num_cut: int) -> tuple[ImageSpan, ...]:
    if any(span.start < num_cut < span.start + span.length for span in spans):
        message = "truncate_prompt_tokens would cut through an image. Leave that image out, or keep more."
        raise RequestError(message, "truncate_prompt_tokens")
    return tuple(replace(span, start=span.start - num_cut) for span in spans if span.start >= num_cut)
