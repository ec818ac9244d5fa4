# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""A quantized matrix, in the layout of `quantized.py`, times one vector, without the matrix engines.

A thread takes one unit of each of its rows, and reads that unit's inputs once for all of them. A weight costs a mask
and a multiply-add: its field stays where it is in the word, and the input is scaled down to match.
"""

import triton
import triton.language as tl

from xpuray_kernels.backends.triton.jit.quantized import (
    _decode_fp8,
    _first_columns,
    _place_e2m1,
    _scale_of_plane,
    _widen_half,
)


@triton.jit
def _multiply_field(words, inputs, SHIFT: tl.constexpr, KIND: tl.constexpr, IS_NVIDIA: tl.constexpr):
    BITS: tl.constexpr = 4 if KIND == "int4" else 8
    PLACE: tl.constexpr = SHIFT if SHIFT + BITS <= 24 else SHIFT - 8
    if KIND == "fp8":
        products = _decode_fp8(words >> SHIFT) * inputs
    else:
        fields = (words >> (SHIFT - PLACE)) & (((1 << BITS) - 1) << PLACE)
        if IS_NVIDIA:
            # Read as a float32, an integer below 2**24 is itself times 2**-149, which saves the conversion.
            products = fields.to(tl.float32, bitcast=True) * (inputs * 2.0 ** (80 - PLACE))
        else:
            products = fields.to(tl.float32) * (inputs * 2.0**-PLACE)
    return products


@triton.jit
def _multiply_fp4(words, starts, scale, inside, KIND: tl.constexpr):
    """[units, rows] of scaled sums, times 2**-14. A unit is one chunk."""
    for plane in tl.static_range(4):
        inputs = tl.load(starts + plane * 8, inside, 0.0).to(tl.float32)
        low, high = inputs.reshape(words.shape[0], 1, 4, 2).split()
        placed = _place_e2m1(words, plane)
        if plane == 0 or (plane == 2 and KIND == "nvfp4"):
            sums = _widen_half(placed) * low
        else:
            sums += _widen_half(placed) * low
        sums += _widen_half(placed >> 16) * high
        if plane == 1 and KIND == "nvfp4":
            first_group = tl.sum(sums, 2) * _scale_of_plane(scale, 0, KIND)
    products = tl.sum(sums, 2) * _scale_of_plane(scale, 3, KIND)
    if KIND == "nvfp4":
        products += first_group
    return products


@triton.jit
def quantized_matvec(
    x, values, scales, zeros, bias, output,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, CHUNK: tl.constexpr,
    HAS_ZEROS: tl.constexpr, HAS_BIAS: tl.constexpr, IS_NVIDIA: tl.constexpr,
    HAS_FP8: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    IS_FP4: tl.constexpr = KIND == "mxfp4" or KIND == "nvfp4"
    BITS: tl.constexpr = 4 if KIND == "int4" or IS_FP4 else 8
    PLANES: tl.constexpr = 16 // BITS
    UNIT: tl.constexpr = 128 // BITS
    ROW_UNITS: tl.constexpr = INPUTS // UNIT
    GROUPS: tl.constexpr = INPUTS // GROUP
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    safe_rows = (rows if OUTPUTS % ROWS == 0 else tl.minimum(rows, OUTPUTS - 1))[None, :]
    if KIND == "fp8" and HAS_FP8:
        values = values.to(tl.pointer_type(tl.float8e4nv)) + safe_rows[:, :, None] * INPUTS
    else:
        values = values.to(tl.pointer_type(tl.int32)) + safe_rows[:, :, None] * (ROW_UNITS * 4)
    ELEMENTS: tl.constexpr = 16 if KIND == "fp8" and HAS_FP8 else 4
    totals = tl.zeros([UNITS, ROWS], tl.float32)
    for first in tl.range(0, ROW_UNITS, UNITS, num_stages=STAGES):
        units = first + tl.arange(0, UNITS)[:, None]
        inside = units < ROW_UNITS if ROW_UNITS % UNITS != 0 else tl.full([UNITS, 1], True, tl.int1)
        sources = values + units[:, :, None] * ELEMENTS + tl.arange(0, ELEMENTS)[None, None, :]
        words = tl.load(sources, inside[:, :, None], 0.0, eviction_policy="evict_first")
        groups = safe_rows * GROUPS + units // (GROUP // UNIT)
        if GROUPS > 1 and not IS_FP4:
            scale = tl.load(scales + groups, inside, 0.0).to(tl.float32)
        starts = x + _first_columns(units, CHUNK // 8, PLANES) * 8 + tl.arange(0, 8)[None, :]
        if IS_FP4:
            products = _multiply_fp4(words, starts, tl.load(scales + groups, inside, 0), inside, KIND)
        elif ELEMENTS == 16:
            inputs = tl.join(tl.load(starts, inside, 0.0), tl.load(starts + CHUNK // 2, inside, 0.0))
            products = tl.sum(words.to(tl.float32) * inputs.to(tl.float32).reshape(UNITS, 1, 16), 2)
        else:
            for plane in tl.static_range(PLANES):
                inputs = tl.load(starts + plane * (CHUNK // PLANES), inside, 0.0).to(tl.float32)
                low, high = inputs.reshape(UNITS, 1, 4, 2).split()
                if plane == 0:
                    sums, input_sums = _multiply_field(words, low, 0, KIND, IS_NVIDIA), low + high
                else:
                    sums += _multiply_field(words, low, plane * BITS, KIND, IS_NVIDIA)
                    input_sums += low + high
                sums += _multiply_field(words, high, plane * BITS + 16, KIND, IS_NVIDIA)
            products = tl.sum(sums, 2)
        if KIND == "int4" or KIND == "int8":
            zero = tl.load(zeros + groups, inside, 0).to(tl.float32) if HAS_ZEROS else 2.0 ** (BITS - 1)
            products = products * (2.0**69 if IS_NVIDIA else 1.0) - zero * tl.sum(input_sums, 2)
        totals += products * scale if GROUPS > 1 and not IS_FP4 else products
    total = tl.sum(totals, 0)
    if IS_FP4:
        total *= 2.0**14
        if KIND == "nvfp4":
            total *= tl.load(zeros + rows, rows < OUTPUTS, 0.0)
    elif GROUPS == 1:
        total *= tl.load(scales + rows, rows < OUTPUTS, 0.0).to(tl.float32)
    if HAS_BIAS:
        total += tl.load(bias + rows, rows < OUTPUTS, 0.0).to(tl.float32)
    tl.store(output + rows, total, rows < OUTPUTS)
