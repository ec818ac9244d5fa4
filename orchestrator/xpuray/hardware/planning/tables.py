"""Tables and paragraphs for a terminal of 100 columns. Pure."""

import textwrap
from collections.abc import Container, Sequence

_LINE_WIDTH = 100


def table(rows: list[list[str]], left: Container[int] = ()) -> list[str]:
    """Cells stand to the right, except in the columns `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if column in left else '>'}{width}" for column, width in enumerate(widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def wrapped(paragraphs: Sequence[str]) -> list[str]:
    return [textwrap.fill(each, _LINE_WIDTH, break_on_hyphens=False, break_long_words=False) for each in paragraphs]


def shares(sizes: Sequence[int]) -> str:
    """One number where all are the same."""
    if len(set(sizes)) == 1:
        return f"{sizes[0]:,}"
    return "/".join(f"{size:,}" for size in sizes) if len(sizes) <= 4 else f"{min(sizes):,} to {max(sizes):,}"
