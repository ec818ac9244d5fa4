"""Where ranks run: cards, the Ray runtime, placement and the lifetime of a group."""
