"""Steps for an encoder, which has no cache and computes each input whole. Pure."""
