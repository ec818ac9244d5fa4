"""Which images rank 0 holds, what a step computes of them, and whether the vision tower fits."""
