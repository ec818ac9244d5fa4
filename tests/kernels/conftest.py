"""Runs every test on each backend: on the GPU when there is one, else on the CPU with Triton in its interpreter."""

import os

import pytest
import torch

from xpuray_kernels.backends import load_backend

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
BACKENDS = ["reference", "triton"]

# Triton reads this when it is first imported.
if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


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
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return load_backend(request.param, DEVICE)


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
