"""Messages and responses send a conversation in small blocks, and a chat template wants whole turns."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from xpuray.errors import RequestError
from xpuray.text.conversation import Turn
from xpuray.text.image_marks import join_parts

MAX_BLOCKS = 65_536

_PACKED = "xpuray:"


def join_turns(pieces: Iterable[Turn]) -> tuple[Turn, ...]:
    """Instructions that come late stay where they are: to move them to the top would lose the cached prefix."""
    placed: list[Turn] = []
    for count, piece in enumerate(pieces):
        if count > MAX_BLOCKS:
            raise RequestError(f"A conversation may have at most {MAX_BLOCKS:,} blocks or items. Shorten it.")
        if piece.role not in ("system", "developer"):
            placed.append(piece)
        elif piece.content:
            placed.append(replace(piece, role="system"))
    turns: list[Turn] = []
    for role, group in groupby(placed, lambda piece: piece.role):
        run = list(group)
        turns += run if role == "tool" else [_joined(run)]
    return tuple(turns)


def _joined(run: list[Turn]) -> Turn:
    return Turn(
        run[0].role,
        join_parts(piece.content for piece in run if piece.content),
        "\n".join(piece.reasoning for piece in run if piece.reasoning) or None,
        tuple(call for piece in run for call in piece.tool_calls),
    )


def pack_reasoning(text: str) -> str:
    """For the opaque field that clients send back with the next turn, even those that drop the text. No secret."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None) -> str:
    """Empty for what another provider wrote, so that a conversation begun there can go on here."""
    if packed is None or not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        raise RequestError("A signature or encrypted_content is damaged. Send it back as it was given.") from None
