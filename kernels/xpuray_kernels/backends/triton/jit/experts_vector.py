# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"
"""The whole mixture for a few tokens, in two launches that only stream the weights.

`triton/experts.py` describes the weights' arguments, and the order of the bits in a quantized word.
"""

import triton
import triton.language as tl

from xpuray_kernels.backends.triton.jit.activations import _activate
from xpuray_kernels.backends.triton.jit.experts_routing import _find_expert, _route
from xpuray_kernels.backends.triton.jit.quantized import _decode_fp4_scale, _widen_half


@triton.jit
def _load(pointers, places, END: tl.constexpr, IS_RAGGED: tl.constexpr, POLICY: tl.constexpr):
    if IS_RAGGED:
        values = tl.load(pointers + places, places < END, 0, eviction_policy=POLICY)
    else:
        values = tl.load(pointers + places, eviction_policy=POLICY)
    return values


@triton.jit
def _clamp(rows, END: tl.constexpr, TILE: tl.constexpr):
    """Where tiles fit evenly, the rows' addresses stay a constant apart."""
    return rows if END % TILE == 0 else tl.minimum(rows, END - 1)


@triton.jit
def _after_loads(UNROLL: tl.constexpr):
    """True, but no compiler knows it. To save registers, it would put off each earlier load until that is needed.

    An unrolled loop leaves the order to the compiler, which can then load the next step during the sums of this one.
    """
    is_true = True
    if UNROLL == 1:
        tl.debug_barrier()
        is_true = tl.program_id(0) < tl.num_programs(0)
    return is_true


@triton.jit
def _fp8_as_halves(words):
    """The high byte of each half becomes a float16, which is 256 times too small."""
    return (words & -0x7FFF8000) | ((words >> 1) & 0x3F803F80)


@triton.jit
def _finish(sums, row_scales, biases, rows, PARTS: tl.constexpr):
    """Scales the sums of `rows` of the whole stack, and adds their biases. A row's sum is in PARTS parts."""
    if row_scales is not None:
        sums *= tl.load(row_scales + rows)
    if biases is not None:
        sums += tl.load(biases + rows).to(tl.float32) * (1.0 / PARTS)
    return sums


@triton.jit
def _add_fp4_field(sums, words, factors, FIELD: tl.constexpr):
    """Each half becomes a float16 that is 2**14 times too small. Two fields share the sum that carries the sign up."""
    high_bytes = ((words >> (FIELD % 2 * 4)).to(tl.uint32) & 0x0F0F0F0F) * 2 + 0x70707070
    pairs = (high_bytes << (8 - FIELD // 2 * 8)) & 0x8E008E00
    even, odd = tl.split(factors)
    return tl.fma(_widen_half(pairs >> 16), odd, tl.fma(_widen_half(pairs), even, sums))


@triton.jit
def _fp4_products(words, factors, scale, KIND: tl.constexpr):
    """Sums chunks of [lanes, steps, rows, 4] words. For nvfp4 `scale` has two bytes, each for two of the fields.

    Field by field, each product joins its sum in one instruction, and few registers are in use at a time.
    """
    LANES: tl.constexpr = factors.shape[0]
    STEPS: tl.constexpr = factors.shape[1]
    by_field = tl.permute(tl.reshape(factors, [LANES, STEPS, 1, 2, 2, 4, 2]), [0, 1, 2, 5, 6, 4, 3])
    early, late = tl.split(by_field)
    first, second = tl.split(early)
    third, fourth = tl.split(late)
    nothing = tl.zeros(words.shape, tl.float32)
    sums = _add_fp4_field(_add_fp4_field(nothing, words, first, 0), words, second, 1)
    later = _add_fp4_field(_add_fp4_field(sums if KIND == "mxfp4" else nothing, words, third, 2), words, fourth, 3)
    if KIND == "mxfp4":
        total = tl.sum(later, 3) * _decode_fp4_scale(scale, KIND)
    else:
        total = tl.sum(sums, 3) * _decode_fp4_scale(scale, KIND)
        total += tl.sum(later, 3) * _decode_fp4_scale(scale >> 8, KIND)
    return total * 16384.0


@triton.jit
def _half_products(words, factors, BITS: tl.constexpr, KIND: tl.constexpr, DENORMALS: tl.constexpr):
    """Sums the fields in the low half of each word, which are [lanes, steps, rows, 1, 4], times their factors."""
    shifts = BITS * tl.arange(0, 16 // BITS)[None, None, None, :, None]
    bits = words & (((1 << BITS) - 1) << shifts)  # an integer is left where it lies
    if KIND == "fp8":
        products = _widen_half(words) * factors
    elif DENORMALS:  # as a float32 it is 2**(shift - 149) times itself, so the product is 2**69 times too small
        products = bits.to(tl.float32, bitcast=True) * (factors * ((207 - shifts) << 23).to(tl.float32, bitcast=True))
    else:  # under the exponent that makes its lowest bit worth 1
        exponents = (150 - shifts) << 23
        products = ((bits | exponents).to(tl.float32, bitcast=True) - exponents.to(tl.float32, bitcast=True)) * factors
    # Not as one axis: where small matrices spread those over threads, Triton 3.6 adds up the wrong threads.
    return tl.sum(tl.sum(products, 3), 3)


@triton.jit
def _quantized_products(
    x, values, scales, zeros, columns, experts, rows, starts,
    BITS: tl.constexpr, KIND: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr,
    IS_RAGGED: tl.constexpr, UNROLL: tl.constexpr, DENORMALS: tl.constexpr,
):  # fmt: skip
    CHUNK: tl.constexpr = 128 // BITS
    WORDS: tl.constexpr = (STORED + CHUNK - 1) // CHUNK * 4
    places = (starts // CHUNK * 4)[:, :, :, None] + tl.arange(0, 4)[None, None, None, :]
    words = _load(values + rows[:, :, :, None] * WORDS, places, WORDS, IS_RAGGED, "evict_first")
    whole = words[:, :, :, None, :]  # with an axis for the fields
    SPAN: tl.constexpr = CHUNK if KIND == "nvfp4" else GROUP  # a chunk's two scales are loaded as one
    groups = rows * (STORED // SPAN) + tl.minimum(starts // SPAN, STORED // SPAN - 1)
    scale = tl.load((scales.to(tl.pointer_type(tl.int16)) if KIND == "nvfp4" else scales) + groups)
    zero = tl.full([], 1 << (BITS - 1), tl.uint8) if zeros is None else tl.load(zeros + groups)
    inputs = (starts + 8 * tl.arange(0, CHUNK // 8)[None, None, :])[:, :, :, None]
    inputs += tl.arange(0, 8)[None, None, None, :]
    if columns is None:
        factors = _load(x[:, :, :, None], inputs, STORED, IS_RAGGED, "")
    else:
        sources = _load(columns + experts[:, :, :, None] * STORED, inputs, STORED, IS_RAGGED, "")
        factors = tl.load(x[:, :, :, None] + sources, inputs < STORED, 0.0)
    sums = tl.zeros(scale.shape, tl.float32)
    if _after_loads(UNROLL):
        if KIND == "mxfp4" or KIND == "nvfp4":
            sums = _fp4_products(words, factors.to(tl.float32), scale.to(tl.int32), KIND)
        else:
            pairs = tl.reshape(factors.to(tl.float32), [starts.shape[0], starts.shape[1], 1, CHUNK // 8, 4, 2])
            even, odd = tl.split(pairs)
            fields = whole
            if KIND == "fp8":
                fields = _fp8_as_halves(whole << (8 - 8 * tl.arange(0, 2))[None, None, None, :, None])
            sums = _half_products(fields, even, BITS, KIND, DENORMALS)
            sums += _half_products(fields >> 16, odd, BITS, KIND, DENORMALS)
            if KIND == "fp8":
                sums *= 256.0
            else:
                sums = sums * (2.0**69 if DENORMALS else 1.0) - zero.to(tl.float32) * tl.sum(tl.sum(even + odd, 4), 3)
            sums *= scale.to(tl.float32)
    return sums


@triton.jit
def _products(
    x, values, scales, zeros, columns, experts, rows, chunks,
    BITS: tl.constexpr, KIND: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr,
    STEP: tl.constexpr, STEPS: tl.constexpr, UNROLL: tl.constexpr, DENORMALS: tl.constexpr,
):  # fmt: skip
    """Partial sums as [lanes, rows], for `rows` of the whole stack. `x`, `experts` and `chunks` are [lanes, 1].

    A lane takes one chunk of 16 bytes from each STEP columns. Every load gives a thread what belongs to its own lanes,
    so that threads exchange nothing. The loads of STEPS steps are in flight together.
    """
    CHUNK: tl.constexpr = 128 // BITS
    IS_RAGGED: tl.constexpr = STORED % (STEP * STEPS) != 0
    sums = tl.zeros(rows.shape, tl.float32)
    x, experts, rows = x[:, None, :], experts[:, None, :], rows[:, None, :]
    for first in tl.range(0, STORED, STEP * STEPS, loop_unroll_factor=UNROLL):
        starts = first + chunks[:, None, :] * CHUNK + STEP * tl.arange(0, STEPS)[None, :, None]
        if scales is None:
            places = starts[:, :, :, None] + tl.arange(0, CHUNK)[None, None, None, :]
            weights = _load(values + rows[:, :, :, None] * STORED, places, STORED, IS_RAGGED, "evict_first")
            factors = _load(x[:, :, :, None], places, STORED, IS_RAGGED, "")
            if _after_loads(UNROLL):
                sums += tl.sum(tl.sum(weights.to(tl.float32) * factors.to(tl.float32), 3), 1)
        else:
            products = _quantized_products(
                x, values, scales, zeros, columns, experts, rows, starts,
                BITS, KIND, STORED, GROUP, IS_RAGGED, UNROLL, DENORMALS,
            )  # fmt: skip
            sums += tl.sum(products, 1)
    return sums


@triton.jit
def activate_experts(
    x, logits, activations, chosen, shares, token_stride, logit_stride, limit, ACTIVATION: tl.constexpr,
    values, scales, zeros, columns, row_scales, biases,
    BITS: tl.constexpr, KIND: tl.constexpr, OUTPUTS: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr,
    expert_scales, COUNT: tl.constexpr, COUNT_PAD: tl.constexpr, PER_TOKEN: tl.constexpr, NORMALIZES: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, STEPS: tl.constexpr, UNROLL: tl.constexpr, DENORMALS: tl.constexpr,
):  # fmt: skip
    """Each program finds its own expert, which is quicker than a launch. One more routes for `project_experts`.

    Neighbouring programs take the same rows for all pairs, so tokens that share an expert find it in the cache.
    """
    WIDTH: tl.constexpr = OUTPUTS // 2
    choice, token, tile = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2) - 1
    logits += token * logit_stride
    pair = token * PER_TOKEN + choice
    if tile >= 0:
        chunks = tl.arange(0, STEP * BITS // 128)[:, None]
        expert = _find_expert(logits, choice, COUNT, COUNT_PAD)
        experts = expert + tl.zeros_like(chunks)
        lines = tl.arange(0, 2 * ROWS)[None, :]  # a row of the gate, then its row of up
        rows = experts * OUTPUTS + _clamp((tile * ROWS).to(tl.int64) + lines // 2, WIDTH, ROWS) + lines % 2 * WIDTH
        sums = _products(
            x + token * token_stride + tl.zeros_like(chunks), values, scales, zeros, columns, experts, rows, chunks,
            BITS, KIND, STORED, GROUP, STEP, STEPS, UNROLL, DENORMALS,
        )  # fmt: skip
        gate, up = tl.split(tl.reshape(tl.sum(sums, 0), [ROWS, 2]))
        outputs = tile * ROWS + tl.arange(0, ROWS)
        gate_rows = expert * OUTPUTS + _clamp(outputs, WIDTH, ROWS)
        gate, up = (
            _finish(gate, row_scales, biases, gate_rows, 1),
            _finish(up, row_scales, biases, gate_rows + WIDTH, 1),
        )
        tl.store(activations + pair * WIDTH + outputs, _activate(gate, up, limit, ACTIVATION), outputs < WIDTH)
    elif choice == 0:
        _route(logits, chosen + pair, shares + pair, expert_scales, COUNT, COUNT_PAD, PER_TOKEN, NORMALIZES)


@triton.jit
def project_experts(
    activations, chosen, shares, mixed,
    values, scales, zeros, columns, row_scales, biases,
    BITS: tl.constexpr, KIND: tl.constexpr, OUTPUTS: tl.constexpr, STORED: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, PER_TOKEN: tl.constexpr, PER_TOKEN_PAD: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, STEPS: tl.constexpr, UNROLL: tl.constexpr, DENORMALS: tl.constexpr,
):  # fmt: skip
    """A program takes the same rows of all of a token's experts, so it has their whole sum."""
    CHUNKS: tl.constexpr = STEP * BITS // 128
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PER_TOKEN_PAD * CHUNKS)[:, None]
    pairs = token * PER_TOKEN + tl.minimum(lanes // CHUNKS, PER_TOKEN - 1)
    experts = tl.load(chosen + pairs).to(tl.int64)
    share = tl.load(shares + pairs, lanes // CHUNKS < PER_TOKEN, 0.0)
    outputs = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x, rows = activations + pairs * WIDTH, experts * OUTPUTS + _clamp(outputs, OUTPUTS, ROWS)[None, :]
    sums = _products(
        x, values, scales, zeros, columns, experts, rows, lanes % CHUNKS,
        BITS, KIND, STORED, GROUP, STEP, STEPS, UNROLL, DENORMALS,
    )  # fmt: skip
    sums = _finish(sums, row_scales, biases, rows, CHUNKS)
    tl.store(mixed + token * OUTPUTS + outputs, tl.sum(sums * share, 0), outputs < OUTPUTS)
