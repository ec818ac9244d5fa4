"""Quantized weights. This module and what it imports need no torch, so a model can be refused before a rank starts."""

from xpuray_worker.models.quantization.choice import AT_LOAD, read_scheme, spell_out_method
from xpuray_worker.models.quantization.scheme import Scheme

__all__ = ["AT_LOAD", "Scheme", "read_scheme", "spell_out_method"]
