from dataclasses import fields

import pytest

from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import OPERATIONS, OPTIONAL_OPERATIONS, Kernels, Norm, RopeThenWrite


class Tuned(RopeThenWrite, Norm):
    name = "tuned"


class Variant(Tuned):
    name = "variant"
    operations = ("attention",)


class Vendor(RopeThenWrite):
    name = "vendor"


def test_a_backend_has_the_operations_whose_protocols_it_inherits():
    assert Tuned().operations == ("norm", "rope", "attention")
    assert ReferenceBackend().operations == OPERATIONS + OPTIONAL_OPERATIONS
    assert ReferenceBackend().operations == tuple(each.name for each in fields(Kernels))


@pytest.mark.parametrize(
    ("rope", "attention", "is_fused"),
    [
        ("tuned", "tuned", True),
        ("tuned", "variant", True),
        ("reference", "variant", True),
        ("reference", "tuned", False),
        ("vendor", "tuned", False),
        ("vendor", "variant", False),
    ],
)
def test_rope_is_fused_with_the_cache_write_unless_another_backend_won_it(rope, attention, is_fused):
    backends = {each.name: each for each in (ReferenceBackend(), Tuned(), Variant(), Vendor())}
    chosen = dict.fromkeys(OPERATIONS + OPTIONAL_OPERATIONS, "reference") | {"rope": rope, "attention": attention}
    assert Kernels.of({operation: backends[name] for operation, name in chosen.items()}).fuses_rope == is_fused
