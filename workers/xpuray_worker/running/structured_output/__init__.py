"""Which tokens a constrained sequence may sample. Rank 0 works that out, and sends the masks to the others."""
