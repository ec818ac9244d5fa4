"""How a model's weights are quantized, as far as its config tells. The stored tensors have the last word."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from xpuray_worker.config import ConfigError
from xpuray_worker.models.tensors import HEAD

# As in xpuray_kernels.ops.quantized, which imports torch.
Kind = Literal["int4", "int8", "fp8", "mxfp4", "nvfp4"]
GROUP_UNIT = 32
FP4_GROUP_SIZES: dict[Kind, int] = {"mxfp4": 32, "nvfp4": 16}

SMALLEST_GROUP = 16
# Groups that share no size are padded to the cheapest of these. A scale costs as much as so many stored elements.
PADDED_GROUP_SIZES = (128, 64, 32)
SCALE_COST = 4

# How GPTQ's packing stores a zero point: as it is, less 1, or with 1 taken off each field of the packed word at once.
ZeroStorage = Literal["plain", "less one", "word less ones"]

ANY = ""  # the pattern that matches every module
_NEVER_ROUNDED = re.compile(r"(^|\.)(embed_tokens|lm_head|gate|shared_expert_gate|in_proj_(a|b|ba))$")


@dataclass(frozen=True)
class Scheme:
    """The first five fields describe most of the model. Single modules may differ."""

    name: str
    kind: Kind
    group_size: int | None  # None is a whole row
    has_zeros: bool = False
    has_columns: bool = False  # whether the inputs are reordered or padded, as in `QuantizedWeight.columns`
    at_load: bool = False  # whether a 16-bit checkpoint is rounded as it loads
    other_names: frozenset[str] = frozenset()  # that --quantization may give
    kinds: frozenset[Kind] = frozenset()
    group_sizes: frozenset[int] = frozenset()  # of any module
    block_heights: frozenset[int] = frozenset()  # rows that share a scale
    zero_storage: ZeroStorage = "plain"
    skipped: tuple[str, ...] = ()  # patterns that match, from the start, the modules left in 16 bits
    has_float16_scales: bool = False  # as the method's libraries write them by default, whatever the model's dtype
    targets: tuple[tuple[str, "Scheme"], ...] = ()  # likewise, where the config tells of every module, the head too

    @property
    def bits(self) -> int:
        return 8 if self.kind in ("int8", "fp8") else 4

    def rounding_group_size(self, width: int) -> int:
        """For rows of `width` inputs that are rounded here. At load, a size that divides the row is preferred."""
        if self.group_size is None or not self.at_load:
            return min(self.group_size or width, width)
        return next((size for size in (self.group_size, 64) if width % size == 0), GROUP_UNIT)

    def of(self, module: str) -> "Scheme | None":
        """How a module is quantized where no stored tensor says so: at load, in dummy weights, and for sizing."""
        nested = module.replace("model.", "model.language_model.", 1), f"language_model.{module}"
        published = *nested, module.replace("mlp", "block_sparse_moe")

        def matches(pattern: str) -> bool:
            return any(re.match(pattern, name) for name in (module, *published))

        if any(map(matches, self.skipped)):
            return None
        if _NEVER_ROUNDED.search(module) and not (module == HEAD and self.targets):
            return None
        return next((scheme for pattern, scheme in self.targets if matches(pattern)), None) if self.targets else self

    def rounds(self, module: str) -> bool:
        return self.of(module) is not None


@dataclass(frozen=True)
class Precision:
    """What a config asks for some of the modules."""

    kind: Kind
    group_size: int | None
    has_zeros: bool = False
    act_order: bool = False
    block_height: int | None = None


def make_scheme(
    name: str,
    precisions: list[Precision],
    *,
    other_names: Iterable[str] = (),
    zero_storage: ZeroStorage = "plain",
    skipped: Iterable[str] = (),
    targets: Iterable[tuple[str, Precision]] = (),
) -> Scheme:
    """The first of `precisions` is that of most modules."""
    sizes = frozenset(precision.group_size for precision in precisions if precision.group_size is not None)
    if min(sizes, default=SMALLEST_GROUP) < SMALLEST_GROUP:
        raise unsupported(f"{name} in groups of {min(sizes)}")
    usual = precisions[0]
    is_padded = (usual.group_size or 0) % GROUP_UNIT != 0 and usual.kind not in FP4_GROUP_SIZES
    return Scheme(
        name,
        usual.kind,
        GROUP_UNIT if is_padded else usual.group_size,
        has_zeros=any(precision.has_zeros for precision in precisions),
        has_columns=is_padded or (usual.act_order and usual.group_size is not None),
        other_names=frozenset(other_names),
        kinds=frozenset(precision.kind for precision in precisions),
        group_sizes=sizes,
        block_heights=frozenset(precision.block_height for precision in precisions if precision.block_height),
        zero_storage=zero_storage,
        skipped=tuple(filter(_compiles, skipped)),
        has_float16_scales=name in ("gptq", "awq", "auto-round"),
        targets=tuple((pattern, make_scheme(name, [each])) for pattern, each in targets if _compiles(pattern)),
    )


def stored_groups(counts: Sequence[Sequence[int]], kind: Kind = "int4") -> tuple[int, int]:
    """The size and number of the groups in a stored row. For each matrix, `counts` has the columns of each group."""

    def num_groups(size: int) -> int:
        return max(sum(-(-count // size) for count in each) for each in counts)

    if size := FP4_GROUP_SIZES.get(kind):
        return size, num_groups(size) + -num_groups(size) % (GROUP_UNIT // size)
    every = [count for each in counts for count in each]
    if (size := math.gcd(*every)) % GROUP_UNIT:
        cheapest = min(PADDED_GROUP_SIZES, key=lambda each: num_groups(each) * (each + SCALE_COST))
        size = -(-max(every) // GROUP_UNIT) * GROUP_UNIT if len(every) == len(counts) else cheapest
    return size, num_groups(size)


def integer_kind(name: str, bits: float) -> Kind:
    if bits not in (4, 8):
        raise unsupported(f"{bits:g}-bit {name}")
    return "int4" if bits == 4 else "int8"


def unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"This checkpoint is quantized with {what}, which is not supported. Serve a GPTQ, AWQ, AutoRound or "
        "compressed-tensors checkpoint with 4-bit or 8-bit weights and 16-bit activations, an FP8, NVFP4 or MXFP4 "
        "one, or the 16-bit one with --quantization sym_int4 or fp8."
    )


def _compiles(pattern: str) -> bool:
    """A real checkpoint's tensors show what was skipped, so a pattern in another dialect is no reason to refuse it."""
    try:
        re.compile(pattern)
    except re.error:
        return False
    return True
