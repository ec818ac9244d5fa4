"""A backend that is right for one token, and wrong for several, must not be chosen."""

from dataclasses import replace

import pytest

from xpuray_kernels.autotune.trial import __main__ as trial
from xpuray_kernels.autotune.trial.records import Request, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import OPERATIONS


@pytest.mark.parametrize(
    ("flaw", "case"),
    [
        (lambda batch: replace(batch, is_causal=False), "drafts"),
        (lambda batch: replace(batch, is_causal=True), "block"),
        (lambda batch: batch.token_by_token(), "block"),  # a window then counts back from the block's end
    ],
)
def test_attention_that_takes_no_notice_of_the_batchs_mask_fails_its_trial(monkeypatch, flaw, case):
    class Flawed(ReferenceBackend):
        def attend(self, query, cache, batch, *options):
            return super().attend(query, cache, flaw(batch), *options)

    monkeypatch.setattr(trial, "load_backend", lambda *_: Flawed())
    monkeypatch.setattr(trial, "time_us", lambda *_, **__: 1.0)
    sizes = {"hidden_size": 32, "num_heads": 2, "num_kv_heads": 1, "head_size": 16, "mlp_width": 32, "vocab_size": 9}
    skipped = tuple(each for each in OPERATIONS if each != "attention")
    shapes = Shapes(dtype="float32", block_size=16, block_windows=(20,), **sizes)
    _, outcome = trial.run_trial(Request("reference", "cpu", shapes, skipped))
    assert outcome.problem.startswith("its results are off") and outcome.problem.endswith(f"({case})")
