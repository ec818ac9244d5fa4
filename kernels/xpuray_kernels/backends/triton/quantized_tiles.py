"""Tile sizes of the quantized products, for each kind of device. `benchmarks/matmuls.py` times them."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class MatvecTile:
    rows: int
    units: int  # of 16 bytes, from each row at a time; best one for each thread
    warps: int
    stages: int = 1
    large_registers: bool = False


@dataclass(frozen=True)
class MatmulTile:
    most_tokens: int  # of the products that it is for
    tokens: int
    rows: int
    depth: int  # inputs at a time, for each fold: at least 128 for 4 bits, and otherwise 64
    warps: int
    stages: int = 1
    fold: int = 1  # see the kernel
    programs: int = 1  # the inputs are split into parts until there are about this many
    scales_sums: bool = False  # in place of the weights, where a step lies in one group: it pays for few tokens
    shifts_sums: bool = False  # NVIDIA only: with scales_sums, an int4's zero is taken off there too
    least_outputs: int = 0  # of the matrices that it is for
    least_inputs: int = 0
    large_registers: bool = False


@dataclass(frozen=True)
class QuantizedTiles:
    """A product takes the first matmul tile that is for it, but a lone token only one that is for no more.

    Otherwise, and in float32, a lone token takes the matvec, and several the vendor's matmul on dequantized pieces.
    """

    matvec: MatvecTile
    byte_matvec: MatvecTile  # for int8 and fp8
    matmuls: tuple[MatmulTile, ...]
    byte_matmuls: tuple[MatmulTile, ...]
    piece_elements: int = 1 << 25
    streamed_elements: int = 4096  # by a program that dequantizes
    is_nvidia: bool = False
    has_fp8: bool = False  # conversions in hardware


_LONE = MatmulTile(1, tokens=1, rows=16, depth=128, warps=4, stages=3, fold=8, scales_sums=True, shifts_sums=True)
_FEW = MatmulTile(8, tokens=8, rows=32, depth=128, warps=2, stages=4, fold=2, programs=528, scales_sums=True)
_TURN = MatmulTile(128, tokens=128, rows=64, depth=128, warps=4, stages=3, programs=264)
_CUDA = QuantizedTiles(
    matvec=MatvecTile(rows=4, units=32, warps=1),
    byte_matvec=MatvecTile(rows=4, units=64, warps=2),
    matmuls=(
        replace(_LONE, warps=2, stages=4, least_outputs=16384),
        replace(_LONE, stages=4, shifts_sums=False, least_inputs=16384),
        _LONE,
        replace(_FEW, most_tokens=4, tokens=4, shifts_sums=True, least_outputs=8192),
        replace(_FEW, least_outputs=2048),
        replace(_FEW, rows=16, warps=4, fold=4),
        MatmulTile(16, tokens=16, rows=64, depth=256, warps=4, stages=3, programs=660),
        MatmulTile(32, tokens=32, rows=64, depth=256, warps=4, stages=3, programs=264),
        MatmulTile(64, tokens=64, rows=128, depth=128, warps=4, stages=3, programs=264),
        replace(_TURN, least_outputs=32768),
        replace(_TURN, rows=128, warps=8, stages=2, least_inputs=5120),
        _TURN,
        MatmulTile(192, tokens=64, rows=128, depth=128, warps=4, stages=3, programs=132),
        MatmulTile(256, tokens=128, rows=128, depth=128, warps=8, stages=2, programs=132),
    ),
    byte_matmuls=(
        MatmulTile(8, tokens=8, rows=64, depth=128, warps=4, stages=4, programs=528),
        MatmulTile(32, tokens=32, rows=64, depth=128, warps=4, stages=4, programs=396),
        MatmulTile(64, tokens=64, rows=128, depth=128, warps=8, stages=4, programs=264),
        MatmulTile(256, tokens=128, rows=128, depth=128, warps=8, stages=3, programs=132),
    ),
    piece_elements=9 << 24,
    is_nvidia=True,
    has_fp8=True,
)
_SMALL_MATMULS = (
    MatmulTile(16, tokens=16, rows=64, depth=128, warps=4, stages=3, programs=256, scales_sums=True),
    MatmulTile(128, tokens=64, rows=64, depth=128, warps=4, stages=2, programs=128),
)
# Chosen so that nothing spills registers (`make arc`), and not timed. The matrix engines take at least 16 tokens.
_BATTLEMAGE_FEW = MatmulTile(16, tokens=16, rows=64, depth=128, warps=8, programs=320, large_registers=True)
_BATTLEMAGE = QuantizedTiles(
    matvec=MatvecTile(rows=4, units=32, warps=1, large_registers=True),
    byte_matvec=MatvecTile(rows=4, units=32, warps=1, large_registers=True),
    matmuls=(
        replace(_BATTLEMAGE_FEW, scales_sums=True),
        MatmulTile(128, tokens=32, rows=64, depth=128, warps=8, programs=160, large_registers=True),
    ),
    byte_matmuls=(
        replace(_BATTLEMAGE_FEW, depth=64),
        MatmulTile(128, tokens=32, rows=64, depth=64, warps=8, programs=160, large_registers=True),
    ),
    streamed_elements=2048,
)

TILES = {
    "cuda": _CUDA,
    "cuda-small": replace(
        _CUDA, matmuls=_SMALL_MATMULS, byte_matmuls=_SMALL_MATMULS, piece_elements=1 << 25, has_fp8=False
    ),
    "battlemage": _BATTLEMAGE,
    # Triton does not use its matrix engines, so the vendor's matmul takes over early.
    "a770": replace(
        _BATTLEMAGE,
        matvec=MatvecTile(rows=2, units=32, warps=1, large_registers=True),
        byte_matvec=MatvecTile(rows=2, units=32, warps=1, large_registers=True),
        matmuls=(MatmulTile(16, tokens=16, rows=32, depth=128, warps=16, programs=128, large_registers=True),),
        byte_matmuls=(MatmulTile(16, tokens=16, rows=32, depth=64, warps=16, programs=128, large_registers=True),),
    ),
    # Small, so that small tests cross the edges of tiles, parts and pieces.
    "interpreter": QuantizedTiles(
        matvec=MatvecTile(rows=64, units=8, warps=1),
        byte_matvec=MatvecTile(rows=64, units=16, warps=1),
        matmuls=(
            MatmulTile(8, tokens=16, rows=64, depth=128, warps=1, programs=4, scales_sums=True),
            MatmulTile(32, tokens=16, rows=64, depth=128, warps=1),
        ),
        byte_matmuls=(MatmulTile(32, tokens=16, rows=64, depth=128, warps=1, programs=4),),
        piece_elements=1 << 15,
        streamed_elements=1 << 14,
    ),
}
