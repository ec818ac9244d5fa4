# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""Multiplies each block of pairs by its expert.

The weights are the left operand. Matrix engines take that one from registers, where it is unpacked, and want more
rows of it than a batch has tokens for one expert.
"""

import triton
import triton.language as tl

from xpuray_kernels.backends.triton.jit.activations import _activate
from xpuray_kernels.backends.triton.jit.experts_vector import _finish, _fp8_as_halves, _load
from xpuray_kernels.backends.triton.jit.quantized import _decode_fp4_scale, _describe, _scale_pairs, _wait_for


@triton.jit
def _field(words, FIELD: tl.constexpr, BITS: tl.constexpr, KIND: tl.constexpr, BASES: tl.constexpr, PTX: tl.constexpr):
    """One field of both halves of each word, as int16 [rows, words, 2]. Integers are laid over BASES."""
    if KIND == "fp8":
        pairs = _fp8_as_halves(words << (8 - 8 * FIELD))
    elif PTX and BASES != 0:
        # NVIDIA's compiler would make two instructions of it.
        CODE: tl.constexpr = "lop3.b32 $0, $1, 0x000F000F, $2, 0xEA;"
        operands = [words >> (4 * FIELD), tl.full(words.shape, BASES, tl.int32)]
        pairs = tl.inline_asm_elementwise(CODE, "=r,r,r", operands, tl.int32, True, 1)
    else:
        pairs = ((words >> (BITS * FIELD)) & (((1 << BITS) - 1) * 0x10001)) | BASES
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _fp4_field(words, FIELD: tl.constexpr, IS_BFLOAT16: tl.constexpr):
    """As float16 numbers that are 2**14 times too small, or as bfloat16, 2**126 times."""
    words <<= 12 - 4 * FIELD
    pairs = (words & -0x7FFF8000) | ((words >> 6) & 0x01C001C0 if IS_BFLOAT16 else (words >> 3) & 0x0E000E00)
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _in_order(fields, BITS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr):
    """Makes [rows, DEPTH // SPAN, SPAN] of the joined fields."""
    ROWS: tl.constexpr = fields.shape[0]
    CHUNK: tl.constexpr = 128 // BITS
    fields = tl.permute(tl.reshape(fields, [ROWS, DEPTH // CHUNK, 8, CHUNK // 8]), [0, 1, 3, 2])
    return tl.reshape(fields, [ROWS, DEPTH // SPAN, SPAN])


@triton.jit
def _span_groups(rows, first, STORED: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr):
    starts = first + SPAN * tl.arange(0, DEPTH // SPAN)[None, :]
    return rows * (STORED // GROUP) + tl.minimum(starts // GROUP, STORED // GROUP - 1)


@triton.jit
def _difference(left, right, dtype: tl.constexpr, PTX: tl.constexpr):
    """Of 16-bit floats, given as their bits. NVIDIA's compiler would swap each two of them, and swap them back."""
    if PTX:
        BFLOAT16: tl.constexpr = "{ .reg .b32 m; mov.b32 m, 0xBF80BF80; fma.rn.bf16x2 $0, $2, m, $1; }"
        CODE: tl.constexpr = BFLOAT16 if dtype == tl.bfloat16 else "sub.rn.f16x2 $0, $1, $2;"
        result = tl.inline_asm_elementwise(CODE, "=r,r,r", [left, right], tl.int16, True, 2).to(dtype, bitcast=True)
    else:
        result = left.to(dtype, bitcast=True) - right.to(dtype, bitcast=True)
    return result


@triton.jit
def _dequantize(
    words, scales, zeros, rows, first, dtype: tl.constexpr,
    BITS: tl.constexpr, KIND: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr,
    DEPTH: tl.constexpr, SPAN: tl.constexpr, PTX: tl.constexpr, SCALES_SUMS: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH], where SPAN columns share a scale, which SCALES_SUMS leaves out.

    Triton unpacks in the registers of the matrix engines only what is made of loads and constants alone. With a range
    or a scalar argument among them, every weight would pass through shared memory.
    """
    IS_ALIKE: tl.constexpr = scales.dtype.element_ty == dtype
    IS_SCALE_NARROW: tl.constexpr = scales.dtype.element_ty != tl.float32
    NEEDS_NO_FLOAT32: tl.constexpr = (SCALES_SUMS or IS_ALIKE) or (PTX and IS_SCALE_NARROW)
    IS_NARROW: tl.constexpr = (BITS == 4 and dtype != tl.float32) and NEEDS_NO_FLOAT32
    # Under the exponent of 128 in bfloat16, or of 1024 in float16, the lowest bit is worth 1.
    BASES: tl.constexpr = (0x43004300 if dtype == tl.bfloat16 else 0x64006400) if IS_NARROW else 0
    fields = tl.join(_field(words, 0, BITS, KIND, BASES, PTX), _field(words, 8 // BITS, BITS, KIND, BASES, PTX))
    if BITS == 4:
        odd = tl.join(_field(words, 1, BITS, KIND, BASES, PTX), _field(words, 3, BITS, KIND, BASES, PTX))
        fields = tl.join(fields, odd)
    halves = _in_order(fields, BITS, DEPTH, SPAN)

    groups = _span_groups(rows, first, STORED, GROUP, DEPTH, SPAN)
    scale = tl.load(scales + groups)[:, :, None]
    zero = tl.full(halves.shape, 1 << (BITS - 1), tl.int16)
    if zeros is not None:
        zero = tl.broadcast_to(tl.load(zeros + groups)[:, :, None], halves.shape).to(tl.int16)
    if KIND == "fp8":
        weights = halves.to(tl.float16, bitcast=True).to(tl.float32) * (scale * 256.0)
    elif IS_NARROW:
        weights = _difference(halves, zero | (BASES >> 16), dtype, PTX)
        if not SCALES_SUMS:
            weights = weights * scale if IS_ALIKE else _scale_pairs(weights, scale)
    else:
        offset = (zero.to(tl.int32) | (150 << 23)).to(tl.float32, bitcast=True)
        weights = ((halves.to(tl.int32) | (150 << 23)).to(tl.float32, bitcast=True) - offset) * scale.to(tl.float32)
    return tl.reshape(weights.to(dtype), [rows.shape[0], DEPTH])


@triton.jit
def _dequantize_fp4(
    words, scales, rows, first, dtype: tl.constexpr,
    KIND: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """The same without the scales of rows, which leaves every weight exact in 16 bits."""
    IS_BFLOAT16: tl.constexpr = PTX and dtype == tl.bfloat16  # only NVIDIA is sure to multiply its denormal numbers
    even = tl.join(_fp4_field(words, 0, IS_BFLOAT16), _fp4_field(words, 2, IS_BFLOAT16))
    odd = tl.join(_fp4_field(words, 1, IS_BFLOAT16), _fp4_field(words, 3, IS_BFLOAT16))
    halves = _in_order(tl.join(even, odd), 4, DEPTH, GROUP)
    codes = tl.load(scales + _span_groups(rows, first, STORED, GROUP, DEPTH, GROUP))
    scale = _decode_fp4_scale(codes.to(tl.int32), KIND)[:, :, None]
    if IS_BFLOAT16 or dtype == tl.float16:
        numbers = halves.to(dtype, bitcast=True) * tl.full([], 2.0**126 if IS_BFLOAT16 else 16384.0, dtype)
        weights = numbers * scale.to(dtype)
    else:
        weights = halves.to(tl.float16, bitcast=True).to(tl.float32) * (scale * 16384.0)
    return tl.reshape(weights.to(dtype), [rows.shape[0], DEPTH])


@triton.jit
def _weights(
    source, scales, zeros, rows, first_row, first, dtype: tl.constexpr,
    BITS: tl.constexpr, KIND: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr, PITCH: tl.constexpr,
    DEPTH: tl.constexpr, SPAN: tl.constexpr, PTX: tl.constexpr, SCALES_SUMS: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH] of one expert. With DESCRIPTORS, `source` is one, and `rows` are those from `first_row` on."""
    PACKED: tl.constexpr = 1 if scales is None else 32 // BITS
    # Written as a product, from which a compiler can tell that it is aligned.
    start = first // DEPTH * (DEPTH // PACKED) if PACKED > 1 else first
    if DESCRIPTORS:
        weights = source.load([first_row, start])
    else:
        places = start + tl.arange(0, DEPTH // PACKED)[None, :]
        weights = _load(source + rows * PITCH, places, PITCH, STORED % DEPTH != 0, "")
    if KIND == "mxfp4" or KIND == "nvfp4":
        weights = _dequantize_fp4(weights, scales, rows, first, dtype, KIND, STORED, GROUP, DEPTH, PTX)
    elif scales is not None:
        weights = _dequantize(
            weights, scales, zeros, rows, first, dtype, BITS, KIND, STORED, GROUP, DEPTH, SPAN, PTX, SCALES_SUMS
        )
    return weights.to(dtype)


@triton.jit
def _add_product(
    total, weights, factors, scales, rows, first,
    STORED: tl.constexpr, GROUP: tl.constexpr, PTX: tl.constexpr, SCALES_SUMS: tl.constexpr,
):  # fmt: skip
    if SCALES_SUMS:
        scale = tl.load(scales + rows * (STORED // GROUP) + first // GROUP)
        total += tl.dot(weights, factors) * scale.to(tl.float32)
    else:
        total = tl.dot(weights, factors, total, input_precision="ieee")
        if PTX and scales is not None:
            total = _wait_for(total)
    return total


@triton.jit(do_not_specialize=["num_blocks"])
def multiply_blocks(
    x, output, members, blocks, num_blocks, x_stride, limit, ACTIVATION: tl.constexpr,
    values, scales, zeros, columns, row_scales, biases,
    BITS: tl.constexpr, KIND: tl.constexpr, OUTPUTS: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr,
    IS_GATED: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SPAN: tl.constexpr, PTX: tl.constexpr,
    SCALES_SUMS: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """Neighbouring programs take neighbouring blocks, which find their expert's rows in the cache.

    SCALES_SUMS applies an int4's scale to each step's sums and not to the weights. It needs SPAN = DEPTH, and 16 bits.

    DESCRIPTORS is for the weights alone, as a block's tokens lie anywhere. A descriptor loads neighbouring rows, so the
    gate and up are then two products.
    """
    block = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    entry = blocks + 3 * tl.minimum(block, num_blocks - 1)
    expert, start, length = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if (block < num_blocks) & (length > 0):
        WIDTH: tl.constexpr = OUTPUTS // 2 if IS_GATED else OUTPUTS
        RESULTS: tl.constexpr = ROWS // 2 if IS_GATED else ROWS
        PITCH: tl.constexpr = STORED if scales is None else (STORED * BITS + 127) // 128 * 4
        IS_SPLIT: tl.constexpr = IS_GATED and DESCRIPTORS
        places = tl.arange(0, TOKENS)
        is_pair = places < length
        pairs = tl.load(members + start + places, is_pair, 0)
        sources = x + (pairs // PAIRS_PER_ROW).to(tl.int64)[None, :] * x_stride
        first_row = tl.program_id(1) * RESULTS
        rows = tl.arange(0, RESULTS if IS_SPLIT else ROWS)[:, None]
        if IS_GATED and not IS_SPLIT:  # a row of the gate, then its row of up
            rows = tl.minimum(first_row + rows // 2, WIDTH - 1) + rows % 2 * WIDTH
        else:
            rows = tl.minimum(first_row + rows, WIDTH - 1)
        source = values + expert * OUTPUTS * PITCH
        if DESCRIPTORS:
            STEP: tl.constexpr = DEPTH if scales is None else DEPTH * BITS // 32
            source = _describe(source, OUTPUTS, PITCH, PITCH, RESULTS, STEP)
        if scales is not None:
            scales += expert * OUTPUTS * (STORED // GROUP)
            if zeros is not None:
                zeros += expert * OUTPUTS * (STORED // GROUP)

        total = tl.zeros([rows.shape[0], TOKENS], tl.float32)
        up_total = tl.zeros_like(total)
        for first in range(0, STORED, DEPTH):
            inputs = first + tl.arange(0, DEPTH)
            weights = _weights(
                source, scales, zeros, rows, first_row, first, x.dtype.element_ty,
                BITS, KIND, STORED, GROUP, PITCH, DEPTH, SPAN, PTX, SCALES_SUMS, DESCRIPTORS,
            )  # fmt: skip
            is_read = is_pair[None, :]
            if STORED % DEPTH != 0:
                is_read &= (inputs < STORED)[:, None]
            if columns is not None:
                inputs = _load(columns + expert * STORED, inputs, STORED, STORED % DEPTH != 0, "")
            factors = tl.load(sources + inputs[:, None], is_read, 0.0)
            total = _add_product(total, weights, factors, scales, rows, first, STORED, GROUP, PTX, SCALES_SUMS)
            if IS_SPLIT:
                weights = _weights(
                    source, scales, zeros, rows + WIDTH, first_row + WIDTH, first, x.dtype.element_ty,
                    BITS, KIND, STORED, GROUP, PITCH, DEPTH, SPAN, PTX, SCALES_SUMS, DESCRIPTORS,
                )  # fmt: skip
                up_total = _add_product(
                    up_total, weights, factors, scales, rows + WIDTH, first, STORED, GROUP, PTX, SCALES_SUMS
                )

        rows += expert * OUTPUTS
        results = tl.trans(_finish(total, row_scales, biases, rows, 1))
        if IS_GATED:
            if IS_SPLIT:
                gate, up = results, tl.trans(_finish(up_total, row_scales, biases, rows + WIDTH, 1))
            else:
                gate, up = tl.split(tl.reshape(results, [TOKENS, RESULTS, 2]))
            results = _activate(gate, up, limit, ACTIVATION)
        outputs = first_row + tl.arange(0, RESULTS)[None, :]
        tl.store(output + pairs.to(tl.int64)[:, None] * WIDTH + outputs, results, is_pair[:, None] & (outputs < WIDTH))
