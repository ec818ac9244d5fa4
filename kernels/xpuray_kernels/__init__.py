"""Tensors in, tensors out: one interface and several backends."""
