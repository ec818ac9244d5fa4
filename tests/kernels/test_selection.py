import sys

import pytest
import torch

from xpuray_kernels.selection import BackendUnavailableError, select_kernels

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def chosen(choice, device):
    kernels, fallbacks = select_kernels(choice, device)
    return set(kernels.names().values()), fallbacks


def test_auto_on_a_cpu_is_the_reference_and_no_fallback():
    assert chosen("auto", CPU) == ({"reference"}, [])


def test_auto_on_a_gpu_is_triton(device):
    pytest.importorskip("triton")
    assert chosen("auto", GPU if device == CPU else device) == ({"triton"}, [])


def test_without_triton_auto_falls_back_aloud_and_a_named_choice_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "xpuray_kernels.triton.backend", None)
    names, (fallback,) = chosen("auto", GPU)
    assert names == {"reference"}
    assert "Triton does not load" in fallback
    with pytest.raises(BackendUnavailableError, match="--kernels reference"):
        select_kernels("triton", GPU)


def test_triton_on_a_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(BackendUnavailableError, match="TRITON_INTERPRET=1"):
        select_kernels("triton", CPU)


def test_an_unknown_backend_is_refused_with_the_known_ones():
    with pytest.raises(BackendUnavailableError, match="auto, reference or triton"):
        select_kernels("tritno", CPU)
