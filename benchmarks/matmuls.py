"""Times all the matmuls and experts in the layers of a quantized Qwen3.5 on a GPU, for each number of tokens.

    python -m benchmarks.matmuls qwen3.5-27b --tokens 1 5 128

Each column is one matrix, in microseconds a call, from graph replays over more weights than the cache holds. Tokens
choose their experts independently, which is the worst case. `error` is the largest relative difference from the
reference backend.
"""

import argparse
import time
from dataclasses import replace
from functools import partial

import torch

from benchmarks.shapes import SHAPES
from xpuray_kernels.autotune.trial.quantized import random_weight
from xpuray_kernels.backends.reference import ReferenceBackend
from xpuray_kernels.backends.triton.backend import TritonBackend
from xpuray_kernels.ops.experts import Experts
from xpuray_kernels.ops.quantized import Format

FORMATS = {"sym_int4": Format("int4", 128), "awq": Format("int4", 128, has_zeros=True), "fp8": Format("fp8", None)}
DEVICE, DTYPE = torch.accelerator.current_accelerator(), torch.bfloat16
CYCLED_BYTES, ROUTES, REPLAYS = 200 << 20, 16, 5


def matrices(shape):
    """Name: calls in a step, outputs, inputs."""
    layers, hidden, head = shape["num_hidden_layers"], shape["hidden_size"], shape["head_dim"]
    full, heads = layers // shape["full_attention_interval"], shape["linear_num_value_heads"]
    keys, values = shape["linear_num_key_heads"] * shape["linear_key_head_dim"], heads * shape["linear_value_head_dim"]
    queries, width = shape["num_attention_heads"] * head, shape.get("shared_expert_intermediate_size")
    width = width or shape["intermediate_size"]
    return {
        "delta in": (layers - full, 2 * (keys + values + heads), hidden),
        "delta out": (layers - full, hidden, values),
        "qkv": (full, 2 * (queries + shape["num_key_value_heads"] * head), hidden),
        "attn out": (full, hidden, queries),
        "gate up": (layers, 2 * width, hidden),
        "down": (layers, hidden, width),
    }


def random(*size):
    return torch.randn(size, dtype=DTYPE, device=DEVICE)


def cloned(weight):
    return replace(weight, values=weight.values.clone(), scales=weight.scales.clone())


def product(backend, weight):
    """This and the next two return a function of the tokens, which gives the calls and the first one's right result."""
    copies = [backend.pack_quantized(cloned(weight), None) for _ in range(2 + CYCLED_BYTES // weight.values.numel())]

    def calls(tokens):
        x = random(tokens, weight.num_columns)
        expected = x.float() @ weight.dequantize(torch.float32).T
        return [partial(backend.quantized_linear, x, each) for each in copies], expected

    return calls


def router(backend, outputs, inputs):
    copies = [(random(outputs, inputs), random(outputs)) for _ in range(CYCLED_BYTES // (2 * outputs * inputs))]

    def calls(tokens):
        x, (weight, bias) = random(tokens, inputs), copies[0]
        return [partial(backend.linear, x, each) for each in copies], x.float() @ weight.float().T + bias

    return calls


def mixture(backend, experts):
    reference, (count, hidden, _) = ReferenceBackend(DEVICE), experts.down.values.shape
    packed = backend.pack_experts(replace(experts, gate_up=cloned(experts.gate_up), down=cloned(experts.down)))

    def calls(tokens):
        x, routes = random(tokens, hidden), [random(tokens, count) for _ in range(ROUTES)]
        expected = reference.mix_experts(x, routes[0], reference.pack_experts(experts)).float()
        return [partial(backend.mix_experts, x, logits, packed) for logits in routes], expected

    return calls


def time_us(calls):
    module = torch.get_device_module(DEVICE)
    graph = getattr(module, f"{DEVICE.type.upper()}Graph")()
    with module.graph(graph):
        for call in calls:
            call()
    graph.replay()
    torch.accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(REPLAYS):
        graph.replay()
    torch.accelerator.synchronize()
    return (time.perf_counter() - start) * 1e6 / REPLAYS / len(calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=[name for name in SHAPES if name.startswith("qwen3.5")])
    parser.add_argument("--format", choices=FORMATS, default="sym_int4")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 4, 5, 8, 16, 40, 128, 256])
    arguments = parser.parse_args()

    shape, backend = SHAPES[arguments.shape], TritonBackend(DEVICE)
    weight = partial(random_weight, torch.Generator(DEVICE).manual_seed(0), "bfloat16", FORMATS[arguments.format])
    columns = {name: (calls, product(backend, weight(*size))) for name, (calls, *size) in matrices(shape).items()}
    if count := shape.get("num_experts"):
        layers, hidden, width = shape["num_hidden_layers"], shape["hidden_size"], shape["moe_intermediate_size"]
        stacks = weight(count, 2 * width, hidden), weight(count, hidden, width)
        columns["router"] = layers, router(backend, count + 1, hidden)
        columns["experts"] = layers, mixture(backend, Experts(*stacks, shape["num_experts_per_tok"], normalizes=True))

    print("".join(f"{name:>11}" for name in ("tokens", *columns, "ms in all", "error")))
    for tokens in arguments.tokens:
        times, total, error = [], 0.0, torch.zeros((), device=DEVICE)
        for in_a_step, prepare in columns.values():
            calls, expected = prepare(tokens)
            error = error.maximum((calls[0]() - expected).norm() / expected.norm())
            times.append(time_us(calls))
            total += in_a_step * times[-1] / 1000
        print(f"{tokens:>11}" + "".join(f"{each:>11.2f}" for each in (*times, total)) + f"{error:>11.4f}", flush=True)


if __name__ == "__main__":
    main()
