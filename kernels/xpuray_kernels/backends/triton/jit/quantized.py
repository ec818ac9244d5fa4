# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Products of several tokens with a quantized matrix, which is unpacked in registers on its way to the matrix engines.

A row of the matrix is cut into chunks of CHUNK columns, each within one group, and a chunk into four planes of 4 bits
or two of 8. Bit field p of a chunk's 16-bit halves holds plane p. So a plane comes out by elementwise work alone, is
multiplied by a run of neighbouring inputs, and nothing has to move between threads.

For fp4, CHUNK and GROUP are 32, so nvfp4's two scales pass for one of 16 bits. Its `zeros` are its row scales.

IS_NVIDIA allows PTX, and arithmetic on denormal numbers, which is exact and fast there.
"""

import triton
import triton.language as tl


@triton.jit
def _decode_fp8(fields):
    """The float32 of the lowest byte of each int32, by way of normal numbers alone."""
    as_normal = (((fields & 127) << 20) + (120 << 23)).to(tl.float32, bitcast=True)
    size = tl.minimum(as_normal, 2 * as_normal - 0.015625)  # the second is the smaller just where the exponent is 0
    return (size.to(tl.int32, bitcast=True) | ((fields >> 7) << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _decode_fp4_scale(fields, KIND: tl.constexpr):
    """The float32 of the lowest byte of each int32. Its product with an E2M1 number is exact in 16 bits for nvfp4."""
    if KIND == "mxfp4":
        scales = ((fields & 255) << 23).to(tl.float32, bitcast=True)
    else:
        scales = _widen_half(((fields.to(tl.int32) << 24) >> 17) & 0xBF80) * 256.0
    return scales


@triton.jit
def _widen_half(words):
    """The float32 of the float16 in the low half of each word. Every card converts denormal ones too."""
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _place_e2m1(words, PLANE: tl.constexpr):
    """Makes each half of an int32 the float16 of its field's value * 2**-14. The sum carries the sign up."""
    PLACE: tl.constexpr = PLANE % 2 * 4
    fields = (words >> (PLANE * 4 - PLACE)).to(tl.uint32) & (0x000F000F << PLACE)
    return (fields * (512 >> PLACE) + 0x70007000) & 0x8E008E00


@triton.jit
def _scale_of_plane(scales, PLANE: tl.constexpr, KIND: tl.constexpr):
    """Of fp4, in float32. An nvfp4 chunk has two bytes, of which the first is for its first two planes."""
    return _decode_fp4_scale(scales.to(tl.int32) >> (PLANE // 2 * 8 if KIND == "nvfp4" else 0), KIND)


@triton.jit
def _unpack_fp4(halves, scale, PLANE: tl.constexpr, dtype: tl.constexpr, IS_NVIDIA: tl.constexpr):
    """value * scale of one plane, where [rows, runs] of float32 scales stand for equal runs."""
    if IS_NVIDIA and dtype != tl.float32:
        numbers = _place_pairs(halves, PLANE, "fp4", dtype)
        numbers *= tl.full([], 2.0**126 if dtype == tl.bfloat16 else 2.0**14, dtype)
        weights = numbers * _spread(scale.to(dtype), halves.shape[1])
    else:
        weights = _widen_half(_place_e2m1(halves.to(tl.int32), PLANE)) * _spread(scale * 2.0**14, halves.shape[1])
    return weights.to(dtype)


@triton.jit
def _place_pairs(halves, PLANE: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr):
    """Moves a field to where a 16-bit float reads it, for two halves at once, which the compiler would not do.

    An int4 becomes 128 + value in bfloat16, or 1024 + value. An fp8 becomes value * 2**-120, or value * 2**-8.
    An fp4 becomes value * 2**-126, or value * 2**-14.
    """
    IS_BFLOAT16: tl.constexpr = dtype == tl.bfloat16
    if KIND == "int4":
        SHIFT: tl.constexpr = "0" if PLANE == 0 else "4" if PLANE == 1 else "8" if PLANE == 2 else "12"
        BASE: tl.constexpr = "0x43004300" if IS_BFLOAT16 else "0x64006400"
        INT4: tl.constexpr = "shr.u32 $0, $1, " + SHIFT + "; lop3.b32 $0, $0, 0x000F000F, " + BASE + ", 0xEA;"
        placed = tl.inline_asm_elementwise(INT4, "=r,r", [halves], tl.int16, True, 2)
    elif KIND == "fp4":
        FIELD: tl.constexpr = "0x000F000F" if PLANE % 2 == 0 else "0x00F000F0"
        TAKE: tl.constexpr = "shr.u32 $0, $1, " + ("0" if PLANE < 2 else "8") + "; and.b32 $0, $0, " + FIELD
        FACTOR: tl.constexpr = ("64" if IS_BFLOAT16 else "512") if PLANE % 2 == 0 else ("4" if IS_BFLOAT16 else "32")
        CARRY: tl.constexpr = "0x7E007E00" if IS_BFLOAT16 else "0x70007000"
        MASK: tl.constexpr = "0x81C081C0" if IS_BFLOAT16 else "0x8E008E00"
        FP4: tl.constexpr = TAKE + "; mad.lo.u32 $0, $0, " + FACTOR + ", " + CARRY + "; and.b32 $0, $0, " + MASK + ";"
        placed = tl.inline_asm_elementwise(FP4, "=r,r", [halves], tl.int16, True, 2)
    else:
        BYTES: tl.constexpr = "0x4240" if PLANE == 0 else "0x4341"
        MOVE: tl.constexpr = "16, 0x78007800" if IS_BFLOAT16 else "128, 0x40004000"  # the sum carries the sign up
        KEPT: tl.constexpr = "0x87F087F0" if IS_BFLOAT16 else "0xBF80BF80"
        PICK: tl.constexpr = "prmt.b32 $0, $1, 0, " + BYTES
        FP8: tl.constexpr = PICK + "; mad.lo.u32 $0, $0, " + MOVE + "; and.b32 $0, $0, " + KEPT + ";"
        placed = tl.inline_asm_elementwise(FP8, "=r,r", [halves], tl.int16, True, 2)
    return placed.to(dtype, bitcast=True)


@triton.jit
def _unpack(halves, zeros, PLANE: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr, IS_NVIDIA: tl.constexpr):
    """value - zero of one plane, which is exact."""
    SHIFT: tl.constexpr = PLANE * (4 if KIND == "int4" else 8)
    IS_BFLOAT16: tl.constexpr = dtype == tl.bfloat16
    if IS_NVIDIA and (KIND != "int8" and dtype != tl.float32):
        numbers = _place_pairs(halves, PLANE, KIND, dtype)
        if KIND == "fp8":
            numbers *= tl.full([], 2.0**120 if IS_BFLOAT16 else 256.0, dtype)
        else:
            numbers -= (zeros + (128 if IS_BFLOAT16 else 1024)).to(dtype)
    elif KIND == "fp8":
        numbers = _decode_fp8(halves.to(tl.int32) >> SHIFT)
    else:
        integers = (halves.to(tl.int32) >> SHIFT) & (15 if KIND == "int4" else 255)
        numbers = (integers | 0x4B000000).to(tl.float32, bitcast=True) - (zeros + 2**23).to(tl.float32)
    return numbers.to(dtype)


@triton.jit
def _scale_pairs(numbers, scale):
    """NVIDIA only. Multiplies int4 numbers in one 16-bit type by a scale in the other, two at once."""
    exact = scale.to(tl.float32)
    high = exact.to(numbers.dtype)
    if numbers.dtype == tl.bfloat16:
        # The scale's other three bits times a number is exact, so only the sum is rounded.
        low = (exact - high.to(tl.float32)).to(tl.bfloat16)
        LOW: tl.constexpr = "{ .reg .b32 p; mov.b32 p, 0x80008000; fma.rn.bf16x2 p, $1, $3, p; "
        CODE: tl.constexpr = LOW + "fma.rn.bf16x2 $0, $1, $2, p; }"
        weights = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [numbers, high, low], tl.bfloat16, True, 2)
    else:
        weights = numbers * high  # float16 holds every bfloat16 scale from 2**-17 up
    return weights


@triton.jit
def _unpack_scaled(
    halves, zeros, scale, PLANE: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr, IS_NVIDIA: tl.constexpr
):
    """(value - zero) * scale of one plane. The product is rounded to `dtype`, and the scale is not."""
    IS_ALIKE: tl.constexpr = scale.dtype == dtype
    IS_SCALE_NARROW: tl.constexpr = scale.dtype != tl.float32
    IS_NARROW: tl.constexpr = dtype != tl.float32
    if KIND == "fp8" or IS_ALIKE:
        weights = _unpack(halves, zeros, PLANE, KIND, dtype, IS_NVIDIA) * scale
    elif (IS_NVIDIA and KIND == "int4") and (IS_NARROW and IS_SCALE_NARROW):
        weights = _scale_pairs(_unpack(halves, zeros, PLANE, KIND, dtype, IS_NVIDIA), scale)
    else:
        weights = _unpack(halves, zeros, PLANE, KIND, tl.float32, IS_NVIDIA) * scale.to(tl.float32)
    return weights.to(dtype)


@triton.jit
def _wait_for(sums):
    """NVIDIA only. A use makes Triton wait for the last product.

    Without one the product runs on into the next step, which may overwrite the registers that hold its weights.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], tl.float32, True, 1)


@triton.jit
def _spread(parts, COLUMNS: tl.constexpr):
    """Makes [rows, parts] fit [rows, COLUMNS], of which each part stands for an equal run."""
    ROWS: tl.constexpr = parts.shape[0]
    PARTS: tl.constexpr = parts.shape[1]
    if PARTS > 1:
        parts = parts[:, :, None].broadcast_to(ROWS, PARTS, COLUMNS // PARTS).reshape(ROWS, COLUMNS)
    return parts


@triton.jit
def _first_columns(halves, CHUNK: tl.constexpr, PLANES: tl.constexpr):
    """The column that each half holds in plane 0."""
    return halves // (CHUNK // PLANES) * CHUNK + halves % (CHUNK // PLANES)


@triton.jit
def _describe(start, height, width, pitch, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A tensor descriptor. Triton looks up attributes even in code that it skips, and 3.3 lacks this one."""
    return getattr(tl, "make_tensor_descriptor")(start, [height, width], [pitch, 1], [ROWS, COLUMNS])  # noqa: B009


@triton.jit
def _load_ahead(start, places, IS_OPERAND: tl.constexpr, IS_NVIDIA: tl.constexpr):
    """Scales or zeros. On NVIDIA, Triton fetches ahead of a loop only what is read four bytes at a time."""
    dtype: tl.constexpr = start.dtype.element_ty
    BITS: tl.constexpr = start.dtype.element_ty.primitive_bitwidth
    if BITS == 32 or not IS_NVIDIA:
        values = tl.load(start + places)
    else:
        words = start.to(tl.pointer_type(tl.int32)) + (places >> (1 if BITS == 16 else 2))
        shifts = (places * BITS) & 31
        if IS_OPERAND:
            # Triton builds an operand in the registers that need it only if all that goes into it comes from loads.
            # Otherwise the whole operand goes through shared memory. This load is never made.
            shifts = tl.load(words, places < 0, shifts)
        fields = tl.load(words) >> shifts
        values = fields.to(tl.int16).to(dtype, bitcast=True) if BITS == 16 else fields & 255
    return values


@triton.jit(do_not_specialize=["num_tokens"])
def quantized_matmul(
    x, values, scales, zeros, bias, output, num_tokens, token_stride,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, CHUNK: tl.constexpr,
    HAS_ZEROS: tl.constexpr, HAS_BIAS: tl.constexpr, IS_NVIDIA: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, FOLD: tl.constexpr,
    HAS_PARTS: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
    SCALES_SUMS: tl.constexpr, SHIFTS_SUMS: tl.constexpr, DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """Computes weight @ x.T for one part of the inputs, into [parts, tokens, outputs].

    The parts share the steps evenly, and a step takes FOLD * DEPTH inputs.

    RUN inputs in a row share a scale. With SCALES_SUMS, which needs RUN = DEPTH, it is applied to each step's sums and
    not to the weights. SHIFTS_SUMS does the same for an int4's zero.

    A step takes FOLD pieces of each row, and of each token, as if they were so many rows and tokens, and in the end
    keeps the products of like pieces. That puts the padding of a few tokens to use: a tile has few rows, so that there
    are enough programs with few parts or none, and a step reads a long run of each row.

    DESCRIPTORS needs FOLD = 1. The inputs of a plane are one block only where a step is one chunk, so otherwise just
    the weights are loaded that way.
    """
    IS_FP4: tl.constexpr = KIND == "mxfp4" or KIND == "nvfp4"
    PLANES: tl.constexpr = 4 if KIND == "int4" or IS_FP4 else 2
    WIDTH: tl.constexpr = DEPTH // PLANES
    GROUPS: tl.constexpr = INPUTS // GROUP
    ALL_STEPS: tl.constexpr = (INPUTS + FOLD * DEPTH - 1) // (FOLD * DEPTH)
    IS_EVEN: tl.constexpr = INPUTS % (FOLD * DEPTH) == 0
    HAS_INPUT_BLOCKS: tl.constexpr = DESCRIPTORS and CHUNK == DEPTH
    dtype: tl.constexpr = x.dtype.element_ty
    if DESCRIPTORS:
        weight_blocks = _describe(values, OUTPUTS, INPUTS // PLANES, INPUTS // PLANES, ROWS, WIDTH)
    if HAS_INPUT_BLOCKS:
        input_blocks = _describe(x, num_tokens, INPUTS, token_stride, TOKENS, WIDTH)
    token_tiles = tl.cdiv(num_tokens, TOKENS)
    first_row, first_token = tl.program_id(0) // token_tiles * ROWS, tl.program_id(0) % token_tiles * TOKENS
    first_step, steps = 0, ALL_STEPS
    if HAS_PARTS:
        first_step = tl.program_id(1) * ALL_STEPS // tl.num_programs(1)
        steps = (tl.program_id(1) + 1) * ALL_STEPS // tl.num_programs(1) - first_step
    start = first_step * (FOLD * WIDTH)  # in halves

    lines, places = tl.arange(0, ROWS * FOLD)[:, None], tl.arange(0, TOKENS * FOLD)[None, :]
    rows, tokens = first_row + lines // FOLD, first_token + places // FOLD
    if OUTPUTS % ROWS != 0:
        rows = tl.minimum(rows, OUTPUTS - 1)
    halves = start + lines % FOLD * WIDTH + tl.arange(0, WIDTH)[None, :]
    inputs = (start + places % FOLD * WIDTH) * PLANES + _first_columns(tl.arange(0, WIDTH), CHUNK, PLANES)[:, None]
    runs = (start + lines % FOLD * WIDTH) * PLANES + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    values += rows.to(tl.int64) * (INPUTS // PLANES) + halves
    x += tokens.to(tl.int64) * token_stride + inputs

    zero = tl.full([1, 1], 8 if KIND == "int4" else 128, tl.int32)
    if HAS_ZEROS and GROUPS == 1:
        zero = tl.load(zeros + rows).to(tl.int32)
    total = tl.zeros([ROWS * FOLD, TOKENS * FOLD], tl.float32)
    for step in tl.range(steps, num_stages=STAGES):
        done, has_input = step * (FOLD * DEPTH), tokens < num_tokens
        if DESCRIPTORS:
            packed = weight_blocks.load([first_row, start + step * WIDTH])
        elif IS_EVEN:
            packed = tl.load(values + step * (FOLD * WIDTH))
        else:
            packed = tl.load(values + step * (FOLD * WIDTH), halves < INPUTS // PLANES - step * (FOLD * WIDTH), 0)
        if not IS_EVEN:
            has_input = has_input & (inputs < INPUTS - done)
        group_zero = zero
        if GROUPS > 1 or IS_FP4:
            groups = (runs + done).to(tl.uint32) // GROUP
            groups = rows * GROUPS + (groups if IS_EVEN else tl.minimum(groups, GROUPS - 1)).to(tl.int32)
            scale = _load_ahead(scales, groups, not SCALES_SUMS, IS_NVIDIA)
            if HAS_ZEROS:
                group_zero = _spread(_load_ahead(zeros, groups, not SHIFTS_SUMS, IS_NVIDIA).to(tl.int32), WIDTH)
        sums = tl.zeros_like(total) if SCALES_SUMS else total
        input_sums = tl.zeros_like(total)
        for plane in tl.static_range(PLANES):
            if HAS_INPUT_BLOCKS:
                activations = input_blocks.load([first_token, start * PLANES + done + plane * WIDTH]).T
            else:
                activations = tl.load(x + (done + plane * (CHUNK // PLANES)), has_input, 0.0)
            if SHIFTS_SUMS:
                weights = _place_pairs(packed, plane, KIND, dtype)
                input_sums = tl.dot(tl.full(packed.shape, 1.0, dtype), activations, input_sums)
            elif IS_FP4:
                weights = _unpack_fp4(packed, _scale_of_plane(scale, plane, KIND), plane, dtype, IS_NVIDIA)
            elif GROUPS > 1 and not SCALES_SUMS:
                weights = _unpack_scaled(packed, group_zero, _spread(scale, WIDTH), plane, KIND, dtype, IS_NVIDIA)
            else:
                weights = _unpack(packed, group_zero, plane, KIND, dtype, IS_NVIDIA)
            sums = tl.dot(weights, activations, sums)
        if SHIFTS_SUMS:
            sums -= input_sums * (group_zero + (128 if dtype == tl.bfloat16 else 1024)).to(tl.float32)
        if SCALES_SUMS:
            total += sums * scale.to(tl.float32)
        elif IS_NVIDIA:
            total = _wait_for(sums)
        else:
            total = sums

    if FOLD > 1:
        total = tl.where(lines % FOLD == places % FOLD, total, 0.0)
        total = tl.sum(tl.sum(total.reshape(ROWS, FOLD, TOKENS, FOLD), 3), 1)
    rows, tokens = first_row + tl.arange(0, ROWS)[:, None], first_token + tl.arange(0, TOKENS)[None, :]
    if KIND == "nvfp4":
        total *= tl.load(zeros + rows, rows < OUTPUTS, 0.0)
    elif GROUPS == 1 and not IS_FP4:
        total *= tl.load(scales + rows, rows < OUTPUTS, 0.0).to(tl.float32)
    if HAS_BIAS:
        total += tl.load(bias + rows, rows < tl.where(start == 0, OUTPUTS, 0), 0.0).to(tl.float32)
    output += (tl.program_id(1) * num_tokens + tokens).to(tl.int64) * OUTPUTS + rows
    tl.store(output, total, (rows < OUTPUTS) & (tokens < num_tokens))


@triton.jit(do_not_specialize=["num_tokens"])
def add_parts(parts, output, num_tokens, OUTPUTS: tl.constexpr, PARTS: tl.constexpr, TILE: tl.constexpr):
    places, size = tl.program_id(0) * TILE + tl.arange(0, TILE), num_tokens * OUTPUTS
    total = tl.zeros([TILE], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + part * size + places, places < size, 0.0)
    tl.store(output + places, total, places < size)


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def dequantize(
    values, scales, zeros, output, first_row, num_rows,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, CHUNK: tl.constexpr, HAS_ZEROS: tl.constexpr,
    IS_NVIDIA: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Writes some rows of the matrix. They follow each other in all tensors, so they pass for one row."""
    IS_FP4: tl.constexpr = KIND == "mxfp4" or KIND == "nvfp4"
    PLANES: tl.constexpr = 4 if KIND == "int4" or IS_FP4 else 2
    WIDTH: tl.constexpr = CHUNK // PLANES
    chunks, places = tl.program_id(0) * CHUNKS + tl.arange(0, CHUNKS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside, first_row = chunks < num_rows * (INPUTS // CHUNK), first_row.to(tl.int64)
    packed = tl.load(values + first_row * (INPUTS // PLANES) + chunks * WIDTH + places, inside, 0)
    groups = first_row * (INPUTS // GROUP) + chunks // (GROUP // CHUNK)
    scale, zero = tl.load(scales + groups, inside, 0.0), tl.full([1, 1], 8 if KIND == "int4" else 128, tl.int32)
    if HAS_ZEROS:
        zero = tl.load(zeros + groups, inside, 0).to(tl.int32)
    if IS_FP4:
        row_scale = tl.load(zeros + first_row + chunks // (INPUTS // CHUNK), inside, 0.0) if KIND == "nvfp4" else 1.0
    for plane in tl.static_range(PLANES):
        if IS_FP4:
            weights = _unpack_fp4(packed, _scale_of_plane(scale, plane, KIND) * row_scale, plane, tl.float32, IS_NVIDIA)
        else:
            weights = _unpack_scaled(packed, zero, scale, plane, KIND, output.dtype.element_ty, IS_NVIDIA)
        tl.store(output + chunks * CHUNK + plane * WIDTH + places, weights, inside)
