"""record TRITON_VERSION: prints as JSON what the Triton backend launches with each card's tiles. Runs in .venv."""

import importlib
import json
import pkgutil
import sys
from dataclasses import asdict, replace

import torch
import triton

from scripts.arc.rules import CARDS, Launch
from scripts.arc.step import launch_everything
from xpuray_kernels.backends.triton import jit
from xpuray_kernels.backends.triton.backend import DescriptorBackend

# dtype, KV heads, group, head size, block size
HALF_MODELS = [
    (dtype, kv_heads, group, head_size, 64)
    for dtype in (torch.float16, torch.bfloat16)
    for head_size in (64, 128)
    for kv_heads, group in ((8, 1), (8, 4), (8, 5), (8, 8))
]
OTHER_MODELS = [
    (torch.float16, 4, 7, 128, 16),
    (torch.float16, 2, 16, 128, 128),
    (torch.float16, 2, 4, 256, 64),
    (torch.float32, 3, 3, 64, 64),
]
# Of these only attention is launched: Qwen3.5-27B's and then Qwen3.5-35B-A3B's, each on 1, 2 and 4 cards.
BROAD_MODELS = [
    (dtype, kv_heads, group, 256, 64)
    for dtype in (torch.float16, torch.bfloat16)
    for kv_heads, group in ((4, 6), (2, 6), (1, 6), (2, 8), (1, 8), (1, 4))
]
# Likewise, with what else their attention has.
OTHER_ATTENTION = [
    ((torch.bfloat16, 4, 8, 512, 64), ()),  # Gemma 4's global layers
    ((torch.bfloat16, 8, 8, 64, 64), ("sinks",)),  # gpt-oss
    ((torch.bfloat16, 8, 2, 128, 64), ("cap", "images")),  # Gemma 3
]
MODELS = {
    "battlemage": HALF_MODELS + OTHER_MODELS,
    # An A770 is served in float16.
    "a770": [model for model in HALF_MODELS + OTHER_MODELS if model[0] != torch.bfloat16],
}


def kernels_in(package):
    """By full name. A function whose name starts with an underscore is a part of other kernels."""
    names = set()
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for value in vars(importlib.import_module(found.name)).values():
            while isinstance(value, triton.KernelInterface) and not isinstance(value, triton.JITFunction):
                value = value.fn  # under an autotuner
            if isinstance(value, triton.JITFunction) and not value.__name__.startswith("_"):
                names.add(_full_name(value))
    return names


def record(card, model, **choices):
    launches = []
    dtype, kv_heads, group, head_size, block_size = model
    label = f"{_dtype_name(dtype)}, {kv_heads} x {group} heads of {head_size}, {block_size}-token pages"
    tuned = dtype.itemsize == 2 and head_size in (64, 128, 256, 512)

    def note(kernel, *arguments, grid, warmup, **options):
        described = [_describe(argument) for argument in arguments]
        keywords = {name: _describe(value) for name, value in options.items()}
        launches.append(Launch(card, _full_name(kernel), described, keywords, label, tuned))

    run, triton.JITFunction.run = triton.JITFunction.run, note
    try:
        launch_everything(card, model, [1, 2], **choices)
    finally:
        triton.JITFunction.run = run
    return launches


def record_descriptors(card, model):
    """The launches in which the backend with tensor descriptors differs."""
    plain, variant = record(card, model), record(card, model, backend_class=DescriptorBackend)
    return [replace(launch, has_descriptors=True) for launch in variant if launch not in plain]


def _full_name(kernel):
    return f"{kernel.fn.__module__}.{kernel.__name__}"


def _dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def _describe(argument):
    """Numbers stay as they are, and of a tensor all that a compiler sees, so Intel's Triton specialises for itself."""
    if isinstance(argument, torch.Tensor):
        return {"dtype": _dtype_name(argument.dtype), "address": argument.storage_offset() * argument.itemsize % 16}
    return argument


def main(triton_version):
    if triton.knobs.runtime.interpret:
        sys.exit("The interpreter makes no launches to record. Unset TRITON_INTERPRET.")
    # The launchers spell some options by Triton's version, and these launches are for the other Triton.
    triton.__version__ = triton_version
    launches = []
    for card in CARDS:
        recorded = [launch for model in MODELS[card] for launch in record(card, model)]
        if card == "battlemage":
            recorded += [launch for model in BROAD_MODELS for launch in record(card, model, only_attention=True)]
            for model, extras in OTHER_ATTENTION:
                recorded += record(card, model, only_attention=True, extras=extras)
            recorded += record_descriptors(card, HALF_MODELS[-1])
        if missing := kernels_in(jit) - {launch.kernel for launch in recorded}:
            sys.exit(f"Never launched for {card}: {', '.join(sorted(missing))}. Add a call to scripts/arc/step.py.")
        launches += recorded
    json.dump([asdict(launch) for launch in launches], sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
