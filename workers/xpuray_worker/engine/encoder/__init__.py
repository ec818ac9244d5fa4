"""The engine of an encoder, which has one rank and no cache."""
