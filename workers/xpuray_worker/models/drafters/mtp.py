"""Qwen3.5's head for multi-token prediction: one more layer, stored beside the model."""

from dataclasses import replace

from xpuray_worker.models.architecture import Architecture
from xpuray_worker.models.blocks import Attention
from xpuray_worker.models.drafters.architecture import FINAL_HIDDEN, DrafterArchitecture
from xpuray_worker.models.tensors import Matmul, Slice, Tensors, vector

PREFIX = "mtp."
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def read_mtp(target: Architecture) -> DrafterArchitecture | None:
    """None if the config declares no head. Even if it does, a checkpoint may lack the weights."""
    if not target.num_mtp_layers:
        return None
    layer = next(layer for layer in target.layers.values() if isinstance(layer.mixer, Attention))
    hidden = target.hidden_size
    join = Matmul([Slice("mtp.fc.weight", (hidden, 2 * hidden))])
    return DrafterArchitecture(
        method="mtp",
        own=replace(target, layers={"mtp.layers.0": layer}),
        extra=Tensors([join], {name: vector(f"mtp.{name}", hidden) for name in NORMS}),
        taps=(FINAL_HIDDEN,),
    )
