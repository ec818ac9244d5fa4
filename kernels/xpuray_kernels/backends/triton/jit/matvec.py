# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A matrix times a vector. It only streams the weights, so matrix engines would be no help."""

import triton
import triton.language as tl


@triton.jit
def matvec(
    x, weight, bias, output, token_stride,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HAS_BIAS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each token reads the matrix again, so for several it should be small."""
    x += tl.program_id(1).to(tl.int64) * token_stride
    output += tl.program_id(1) * OUTPUTS
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    starts = weight + (rows if OUTPUTS % ROWS == 0 else tl.minimum(rows, OUTPUTS - 1))[:, None] * INPUTS
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        # Each weight is read once a step, so it should not push activations out of the cache.
        if INPUTS % COLUMNS == 0:
            weights, inputs = tl.load(starts + columns, eviction_policy="evict_first"), tl.load(x + columns)
        else:
            weights = tl.load(starts + columns, columns < INPUTS, 0.0, eviction_policy="evict_first")
            inputs = tl.load(x + columns, columns < INPUTS, 0.0)
        sums += weights.to(tl.float32) * inputs.to(tl.float32)
    totals = tl.sum(sums, 1)
    if HAS_BIAS:
        totals += tl.load(bias + rows, rows < OUTPUTS, 0.0).to(tl.float32)
    tl.store(output + rows, totals, rows < OUTPUTS)
