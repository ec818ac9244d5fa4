"""The time that a step's weight matmuls take with nothing else to do."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from xpuray_worker.device import Device


def median_ms(run: Callable[[], object], device: Device, repeats: int = 20) -> float:
    times = []
    for _ in range(6):
        device.mark().synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        device.mark().synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return 1e3 * statistics.median(times[1:])


def copy_bytes_s(device: Device, size: int = 1 << 29) -> float:
    """Bytes read and written in a second by a large copy."""
    source = torch.empty(size, dtype=torch.bfloat16, device=device.torch_device).normal_()
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_ms(lambda: target.copy_(source), device, 3) * 1e3


def workload_floors(shape: dict[str, Any], matmuls_ms: dict[int, float], bytes_s: float) -> dict[str, dict[str, float]]:
    """With torch's matmuls, the cache read at copy bandwidth, and a prompt's attention at the matmuls' rate.

    The lengths are those of `benchmarks.offline`. A decode's context is the prompt and half of the 256 output tokens.
    """
    layers, hidden, heads = shape["num_hidden_layers"], shape["hidden_size"], shape["num_attention_heads"]
    kv = shape["num_key_value_heads"] * hidden // heads
    read_ms = 1e3 * 4 * layers * kv / bytes_s  # for one token of context
    token_ms = matmuls_ms[8192] / 8192
    pair_ms = token_ms * 2 * hidden / (hidden * (2 * hidden + 2 * kv + 3 * shape["intermediate_size"]))

    def prompt_ms(length: int) -> float:
        return length * token_ms + length * length / 2 * pair_ms

    batch_ms = 256 * prompt_ms(1024) + 255 * (matmuls_ms[256] + 256 * 1152 * read_ms)
    return {
        "single": {"first_token_ms": prompt_ms(512), "decode_ms": matmuls_ms[1] + 640 * read_ms},
        "batch": {"output_tok_s": 256 * 256 / batch_ms * 1e3},
        "long": {"first_token_ms": prompt_ms(20480), "decode_ms": matmuls_ms[1] + 20608 * read_ms},
    }


def matmul_floors_ms(shape: dict[str, Any], device: Device, row_counts: tuple[int, ...]) -> dict[int, float]:
    """torch's matmuls over fused q/k/v and gate/up weights, replayed as a graph. The head sees at most 256 rows."""
    hidden, mlp, heads = shape["hidden_size"], shape["intermediate_size"], shape["num_attention_heads"]
    qkv = hidden + 2 * shape["num_key_value_heads"] * hidden // heads
    sizes = [(qkv, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)] * shape["num_hidden_layers"]

    def random(*size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.bfloat16, device=device.torch_device).normal_(std=0.02)

    weights, head = [random(*size) for size in sizes], random(shape["vocab_size"], hidden)

    def step(rows: int) -> Callable[[], torch.Tensor]:
        inputs = {width: random(rows, width) for width in (hidden, mlp)}

        def multiply() -> torch.Tensor:
            for weight in weights:
                torch.nn.functional.linear(inputs[weight.shape[1]], weight)
            return torch.nn.functional.linear(inputs[hidden][:256], head)

        return multiply

    # All are kept to the end: the device's graphs share a pool, which cannot be used again once it is empty.
    steps = {rows: step(rows) for rows in row_counts}
    replays = {rows: device.capture(each) if device.has_graphs else each for rows, each in steps.items()}
    return {rows: round(median_ms(replay, device, max(3, 20 // rows)), 3) for rows, replay in replays.items()}
