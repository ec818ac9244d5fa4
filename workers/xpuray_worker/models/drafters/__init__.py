"""Trained drafters as plain data, one file for each method."""

from xpuray_worker.models.drafters.architecture import FINAL_HIDDEN, DrafterArchitecture

__all__ = ["FINAL_HIDDEN", "DrafterArchitecture"]
