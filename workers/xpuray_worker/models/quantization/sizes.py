"""The bytes that quantized matrices take, in the form that `loading.packing` gives them."""

import random
from collections import Counter
from functools import lru_cache

from xpuray_worker.models.quantization.scheme import FP4_GROUP_SIZES, GROUP_UNIT, Scheme, stored_groups


def quantized_bytes(scheme: Scheme, height: int, width: int, columns: range) -> list[int]:
    """Of each tensor that holds `columns` of so many rows, which are `width` long."""
    num_groups, stored, is_in_place = _stored_row(scheme, width, columns)
    group_bytes = 1 if scheme.kind in FP4_GROUP_SIZES else 4 if scheme.kind == "fp8" else 2 + scheme.has_zeros
    inputs = 0 if is_in_place else 4 * stored  # an int32 for each column
    row_scales = 4 * height if scheme.kind == "nvfp4" else 0
    return [height * stored * scheme.bits // 8, height * num_groups * group_bytes, inputs, row_scales]


@lru_cache(maxsize=256)
def _stored_row(scheme: Scheme, width: int, columns: range) -> tuple[int, int, bool]:
    """Its groups, its columns with padding, and whether those are the inputs in order."""
    # A scheme gives groups of a size that the kernels do not take as padded ones of GROUP_UNIT.
    odd_size = next((size for size in scheme.group_sizes if size % GROUP_UNIT), None)
    has_odd_size = scheme.has_columns and scheme.group_size == GROUP_UNIT and odd_size is not None
    size = (odd_size if has_odd_size else scheme.group_size) or width
    if scheme.at_load and scheme.group_size:
        size = scheme.rounding_group_size(width)
    # Act-order's own permutation is in the weights. Any other cuts the groups much as it does.
    is_shuffled = scheme.has_columns and not has_odd_size and size < width
    inputs = random.Random(0).sample(range(width), len(columns)) if is_shuffled else columns
    stored_size, num_groups = stored_groups([list(Counter(column // size for column in inputs).values())], scheme.kind)
    return num_groups, num_groups * stored_size, num_groups * stored_size == len(columns) and not is_shuffled
