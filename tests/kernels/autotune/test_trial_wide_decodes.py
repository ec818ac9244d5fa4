"""A backend that is right for one token, and wrong for several, must not be chosen."""

from dataclasses import replace

import pytest

from xpuray_kernels.autotune.trial import __main__ as trial
from xpuray_kernels.autotune.trial.records import Request, Shapes
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.ops.interface import OPERATIONS


@pytest.mark.parametrize(("is_causal", "case"), [(False, "drafts"), (True, "block")])
def test_attention_that_takes_no_notice_of_the_batchs_mask_fails_its_trial(monkeypatch, is_causal, case):
    class Flawed(ReferenceBackend):
        def attend(self, query, cache, batch, scale, window):
            return super().attend(query, cache, replace(batch, is_causal=is_causal), scale, window)

    monkeypatch.setattr(trial, "load_backend", lambda *_: Flawed())
    monkeypatch.setattr(trial, "time_us", lambda *_, **__: 1.0)
    sizes = {"hidden_size": 32, "num_heads": 2, "num_kv_heads": 1, "head_size": 16, "mlp_width": 32, "vocab_size": 9}
    skipped = tuple(each for each in OPERATIONS if each != "attention")
    _, outcome = trial.run_trial(Request("reference", "cpu", Shapes(dtype="float32", block_size=16, **sizes), skipped))
    assert outcome.problem.startswith("its results are off") and outcome.problem.endswith(f"({case})")
