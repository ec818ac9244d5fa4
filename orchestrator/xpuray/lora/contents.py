"""Sorts an adapter's tensors by module, and checks their names, types and shapes. Reads no values."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from xpuray.lora.files import AdapterError, added_tokens, quoted
from xpuray.lora.peft_config import MERGE
from xpuray.lora.weights import FLOAT_DTYPES
from xpuray_worker.models.architecture import Targets
from xpuray_worker.models.tensors import EMBEDDING, HEAD

_KEY = re.compile(
    r"(?:_orig_mod\.)?(?:base_model\.model\.)?(?:_orig_mod\.)?(?P<name>.+?)\."
    r"(?:lora_(?P<linear>[AB])(?:\.default)?\.weight"
    r"|lora_embedding_(?P<embedding>[AB])(?:\.default)?(?:\.weight)?"
    r"|(?:base_layer\.)?weight)"
)
# The text model inside a multimodal one, in the layouts of transformers 5 and 4.
_WRAPPERS = {"model.language_model.": "model.", "language_model.": ""}
# VeLoRA and MonteCLoRA save state that only training uses.
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)(\.|$)")
# The towers and the MTP head, which take no adapters, and play no part in answering text.
_NOT_SERVED = re.compile(r"(^|\.)(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector|mtp)\.")
_OTHER_BASE = "Serve the base model that the adapter was trained on."


class Pair(NamedTuple):
    name: str  # of the module in the model that was trained, which is what the config's patterns mean
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


class Contents(NamedTuple):
    pairs: dict[str, Pair]
    whole_weights: dict[str, Tensor]  # PEFT's copies of the embedding and the head


def sort_tensors(tensors: Mapping[str, Tensor], targets: Targets) -> Contents:
    keys: dict[tuple[str, str], str] = {}
    names: dict[str, str] = {}
    for key, tensor in tensors.items():
        if _TRAINING_STATE.search(key) or _NOT_SERVED.search(key):
            continue
        name, module, part = _understand(key, targets)
        if (earlier := keys.setdefault((module, part), key)) != key:
            raise AdapterError(f"The adapter has one tensor twice, as {earlier} and as {key}. Remove one of them.")
        if tensor.dtype not in FLOAT_DTYPES:
            raise AdapterError(f"{key} is stored as {tensor.dtype}. Save the adapter in float32, float16 or bfloat16.")
        _check_shape(key, tuple(tensor.shape), module, part, targets)
        if part == "A":
            names[module] = name
    pairs, whole_weights = {}, {}
    for (module, part), key in keys.items():
        if part == "whole":
            whole_weights[module] = tensors[key]
        elif (module, other := "B" if part == "A" else "A") not in keys:
            raise AdapterError(f"The adapter has {key} but no {other} to go with it. Fetch or save the adapter again.")
        elif part == "A":
            pairs[module] = _pair(names[module], tensors[key], tensors[keys[module, "B"]])
    if not pairs:
        raise AdapterError("The adapter's weight file has no LoRA tensors. Save it again with PEFT's save_pretrained.")
    return Contents(pairs, whole_weights)


def _understand(key: str, targets: Targets) -> tuple[str, str, str]:
    """The module's name in training, its name here, and which of "A", "B" and "whole" the tensor is."""
    if not (match := _KEY.fullmatch(key)):
        raise _not_understood(key)
    name = module = match["name"]
    for wrapper, replacement in _WRAPPERS.items():
        if name.startswith(wrapper):
            module = replacement + name.removeprefix(wrapper)
    factor = match["linear"] or match["embedding"]
    if not factor:
        if module in (EMBEDDING, HEAD):
            return name, module, "whole"
        raise _not_understood(key)
    if module not in targets:
        if ".experts" in module or module.endswith(("gate", "router", "router.proj")):
            raise AdapterError(f"The adapter has {quoted(key)}, and routers and routed experts take none. {MERGE}")
        raise AdapterError(
            f"The adapter has {quoted(key)}, and the served model has no projection, embedding or head of that name. "
            f"{_OTHER_BASE}"
        )
    if bool(match["embedding"]) != (module == EMBEDDING):
        raise _not_understood(key)
    return name, module, factor


def _not_understood(key: str) -> AdapterError:
    evidence = f"the adapter has {quoted(key)}"
    if "trainable_tokens" in key:
        return added_tokens(evidence)
    if "lora_magnitude_vector" in key:
        return AdapterError(f"DoRA is not supported, and {evidence}. {MERGE}")
    if "bias" in key.split("."):
        return AdapterError(f"Training biases is not supported, and {evidence}. {MERGE}")
    if key.endswith(".weight") and "lora" not in key:
        return AdapterError(f"Training whole modules (modules_to_save) is not supported, and {evidence}. {MERGE}")
    return AdapterError(f"The tensor {quoted(key)} is not understood as a LoRA factor. {MERGE}")


def _check_shape(key: str, shape: tuple[int, ...], module: str, part: str, targets: Targets) -> None:
    inputs, outputs = targets[module]
    vocab_size, hidden_size = targets[EMBEDDING]
    expected = {"A": (None, inputs), "B": (outputs, None), "whole": (vocab_size, hidden_size)}[part]
    token_axis = 0 if part == "whole" else {(EMBEDDING, "A"): 1, (HEAD, "B"): 0}.get((module, part))
    if len(shape) == 2:
        wrong_axes = [axis for axis in (0, 1) if expected[axis] not in (None, shape[axis])]
        if not wrong_axes:
            return
        if wrong_axes == [token_axis]:
            raise added_tokens(
                f"{key} is for {shape[wrong_axes[0]]:,} tokens where the served model has {vocab_size:,}"
            )
    needed = ", ".join(str(size or "rank") for size in expected)
    raise AdapterError(f"{key} has the shape {list(shape)}, and the served model needs [{needed}]. {_OTHER_BASE}")


def _pair(name: str, a: Tensor, b: Tensor) -> Pair:
    if a.shape[0] != b.shape[1]:
        raise AdapterError(
            f"The factors of {name} have the shapes {list(a.shape)} and {list(b.shape)}, whose ranks differ. "
            "Fetch or save the adapter again."
        )
    return Pair(name, a, b)
