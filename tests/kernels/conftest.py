"""Runs every test on each backend: on the GPU when there is one, else on the CPU with Triton in its interpreter.

Without a GPU, the XPU calls of Intel's libraries run on CPU tensors against stand-ins.
"""

import pytest
import torch

from tests.support.stand_ins import ipex_xpu, vllm_xpu
from tests.support.vendor_limits import DocumentedLimitError, mark_limits
from xpuray_kernels.backends.registry import load_backend, obstacle

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
# The interpreter is slow, so without a GPU the variant with tensor descriptors has only tests of its own.
BACKENDS = [
    "reference",
    "triton",
    *["triton-descriptors"] * (DEVICE.type != "cpu"),
    "packed",
    "ipex",
    "vllm-xpu",
    "ipex-stand-in",
    "vllm-xpu-stand-in",
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def gpu():
    if DEVICE.type == "cpu":
        pytest.skip("needs a GPU")
    return DEVICE


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch, tmp_path):
    backend = load(request.param, monkeypatch, tmp_path)
    for mark in request.node.iter_markers("operation"):
        if mark.args[0] not in backend.operations:
            pytest.skip(f"{backend.name} leaves {mark.args[0]} to others")
    return backend


def load(row, monkeypatch, tmp_path):
    name = row.removesuffix("-stand-in")
    if name == row:
        if reason := obstacle(name, DEVICE):
            pytest.skip(f"{name}: {reason}")
        return mark_limits(load_backend(name, DEVICE), DEVICE)
    if DEVICE.type != "cpu":
        pytest.skip("the stand-ins are for machines without a GPU")
    if name == "ipex":
        ipex_xpu.install(monkeypatch, tmp_path)
    else:
        vllm_xpu.install(monkeypatch)
    return mark_limits(load_backend(name, torch.device("xpu")), torch.device("xpu"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A refusal fails a test, unless the table in vendor_limits.py allows it for those arguments."""
    try:
        return (yield)
    except DocumentedLimitError as error:
        pytest.skip(str(error))


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["float32", "float16", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def assert_close():
    """Compares with a float64 result, allowing what rounding to the actual dtype explains."""

    def check(actual, expected):
        tolerance = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[actual.dtype]
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=tolerance, atol=tolerance)

    return check


@pytest.fixture
def record(gpu):
    """Records a call in a graph after one warm-up run, and gives the replay and the call's result."""

    def capture(call):
        module = torch.get_device_module(gpu)
        call()
        module.synchronize()
        graph = module.CUDAGraph() if gpu.type == "cuda" else module.XPUGraph()
        with module.graph(graph):
            result = call()
        return graph.replay, result

    return capture
