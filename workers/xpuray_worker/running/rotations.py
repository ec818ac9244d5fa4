"""Qwen3.5's positions in a prompt with images: one each for time, row and column, which are alike for text.

An image takes as many positions as its longer side has tokens. So text after it has a position below its index.
"""

import numpy as np
from numpy.typing import NDArray

from xpuray_worker.scheduling.images.spans import Spans


def final_offset(images: Spans) -> int:
    """From the index of a token after the last image to its position."""
    return sum(max(span.grid) - span.length for span in images)


def three_positions(images: Spans, start: int, count: int) -> NDArray[np.int64]:
    """[count, 3], of the tokens from `start` on."""
    indices = np.arange(start, start + count)
    positions, offset = indices[:, None].repeat(3, axis=1), 0
    for span in images:
        own = slice(max(0, span.start - start), max(0, span.end - start))
        rows, columns = np.divmod(indices[own] - span.start, span.grid[1])
        positions[own] = span.start + offset + np.stack((0 * rows, rows, columns), axis=1)
        positions[own.stop :] += final_offset((span,))
        offset += final_offset((span,))
    return positions


def axes_of_columns(sections: tuple[int, ...], width: int) -> list[int]:
    """For each column of a rotation table, the axis that it turns with. The pairs take the three by turns."""
    return 2 * [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(width // 2)]
