"""Before an encoder serves, its kernels must agree with the reference, and its inputs must not affect each other."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from xpuray_kernels.autotune.comparing import ComparingBackend, KernelError
from xpuray_kernels.autotune.selection import REFERENCE, BackendUnavailableError, Selection
from xpuray_kernels.autotune.trial.records import Shapes
from xpuray_kernels.ops.interface import Kernels
from xpuray_worker.config import ConfigError
from xpuray_worker.device import Device
from xpuray_worker.engine import kernel_choice, self_check
from xpuray_worker.engine.kernel_choice import GROSS_ERROR, Chosen
from xpuray_worker.engine.self_check import SelfCheckError
from xpuray_worker.layers.encoder import EncoderModel
from xpuray_worker.loading.weights import Weights
from xpuray_worker.models.encoder import Encoder
from xpuray_worker.protocol.messages import Capacity
from xpuray_worker.running.encoder import make_batch
from xpuray_worker.scheduling.encoder.scheduler import Input

OPERATION = "encoder"
_LAYER_LENGTHS = (1, 7, 7, 70, 300)
_MODEL_LENGTHS = (3, 21, 21, 40)
_ADVICE = "Run `xpuray selftest`, and try --kernels reference or --dtype float32."


def made_up_inputs(lengths: Sequence[int], capacity: Capacity) -> list[Input]:
    """Pairs of texts, cut to the context."""
    choose, tokens = random.Random(0).choices, range(capacity.vocab_size)
    prompts = (choose(tokens, k=min(length, capacity.max_model_len)) for length in lengths)
    return [Input(index, prompt, len(prompt) // 2) for index, prompt in enumerate(prompts)]


def choose_encoder_kernels(
    choice: str, encoder: Encoder, weights: Weights, capacity: Capacity, device: Device, on_progress: Callable[[], None]
) -> Chosen:
    """The fastest backend that passes its trial, and then agrees with the reference on the model's first layer."""
    shapes = encoder_shapes(encoder, weights.dtype)
    try:
        selection = Selection(choice, device.torch_device, shapes, on_progress)
    except BackendUnavailableError as error:
        raise ConfigError(str(error)) from error
    tolerance, fallbacks = kernel_choice.TOLERANCES[shapes.dtype], selection.fallbacks
    while True:
        on_progress()
        name, kernels = selection.names[OPERATION], selection.load(selection.names)
        if name == REFERENCE and shapes.dtype == "float32":  # it would be compared with itself
            return Chosen(kernels, fallbacks, None, [])
        gap, problem = _first_layer_gap(encoder, weights, kernels, capacity, device)
        if gap <= tolerance:
            proof = f"On the first layer, the kernels agree with the reference in float32, within {gap:.1e}."
            return Chosen(kernels, fallbacks, None, [proof])
        miss = f"On this model's first layer, the {name} backend {problem}."
        if gap > GROSS_ERROR and name in (choice, REFERENCE):
            raise SelfCheckError(f"{miss} {_ADVICE}")
        if name == REFERENCE:
            return Chosen(kernels, [*fallbacks, f"{miss} No other is left, so it stays."], None, [])
        selection.reject(OPERATION, name)
        fallbacks.append(f"{miss} The {selection.names[OPERATION]} backend takes its place.")


def check_packing(model: EncoderModel, capacity: Capacity, device: Device) -> str:
    """A sentence that says what was proved."""
    inputs = made_up_inputs(_MODEL_LENGTHS, capacity)
    together = model.forward(make_batch(inputs, model.encoder, device))
    alone = torch.cat([model.forward(make_batch([each], model.encoder, device)) for each in inputs]).float()
    gap = float(((together - alone).norm(dim=1) / alone.norm(dim=1)).max())
    if not math.isfinite(gap):
        raise SelfCheckError(f"The model's hidden states are not finite. Check that its files are whole. {_ADVICE}")
    if gap > self_check.TOLERANCES[together.dtype]:
        raise SelfCheckError(f"Inputs in one step differ by {gap:.1%} from the same inputs alone. {_ADVICE}")
    return f"Inputs in one step agree with the same inputs alone, within {gap:.1e}."


def _first_layer_gap(
    encoder: Encoder, weights: Weights, kernels: Kernels, capacity: Capacity, device: Device
) -> tuple[float, str]:
    """And what to say if it is too large."""
    comparing = ComparingBackend(kernels)
    batch = make_batch(made_up_inputs(_LAYER_LENGTHS, capacity), encoder, device)
    try:
        EncoderModel(replace(encoder, num_layers=1), weights, comparing.kernels).forward(batch)
    except KernelError as failure:
        cause = " ".join(f"{type(failure.__cause__).__name__}: {failure.__cause__}".split())
        return math.inf, f"failed ({cause[:300]})"
    gap = comparing.errors[OPERATION]
    return gap, f"is off by {gap:.2%}" if math.isfinite(gap) else "is not finite"


def encoder_shapes(encoder: Encoder, dtype: torch.dtype) -> Shapes:
    return Shapes(
        dtype=str(dtype).removeprefix("torch."),
        hidden_size=encoder.hidden_size,
        num_heads=encoder.num_heads,
        num_kv_heads=encoder.num_heads,
        head_size=encoder.head_size,
        mlp_width=encoder.intermediate_size,
        vocab_size=encoder.vocab_size,
        block_size=0,
        encoder=encoder.activation,
    )
