"""The parts that models are composed of. Each loads its own rank's slices and computes through the kernels."""
