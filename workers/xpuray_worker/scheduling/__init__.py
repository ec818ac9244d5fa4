"""What to compute in each step. Pure: no torch, I/O or clock."""
