"""How an image keeps its place in a conversation's text, through all joining of turns and through the template.

A mark holds a secret of this process, so no text of a caller's is taken for one.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any

SLOT = secrets.token_hex(16)  # where the rendered prompt has an image

_MARK = re.compile(rf"{SLOT}:(\d+):{SLOT}")


def add_image(images: list[Any], source: object) -> str:
    """Appends it, and gives the text that stands for it."""
    images.append(source)
    return f"{SLOT}:{len(images) - 1}:{SLOT}"


def join_parts(parts: Iterable[str]) -> str:
    """With a line break between two texts, and none beside an image, as a template joins them."""
    text = "\n".join(parts := list(parts))
    if len(parts) < 2 or SLOT not in text:
        return text
    gaps = ("" if before.endswith(SLOT) or part.startswith(SLOT) else "\n" for before, part in pairwise(parts))
    return parts[0] + "".join(gap + part for gap, part in zip(gaps, parts[1:], strict=True))


def marked(texts: Iterable[object]) -> list[int]:
    """The images that stand in these, in order."""
    return [int(index) for text in texts if isinstance(text, str) and SLOT in text for index in _MARK.findall(text)]


def with_images(messages: Sequence[dict[str, Any]], as_parts: Collection[str], wording: str) -> list[dict[str, Any]]:
    """For the roles in `as_parts` the template gets a list of parts. For others an image is `wording` in the text."""

    def content(role: str, text: str) -> object:
        texts = _MARK.split(text)[::2]
        if role not in as_parts:
            return wording.join(texts)
        parts = [part for each in texts for part in ({"type": "image"}, {"type": "text", "text": each})]
        return [part for part in parts[1:] if part.get("text") != ""]

    return [
        each | {"content": content(each["role"], each["content"])} if marked([each.get("content")]) else each
        for each in messages
    ]
