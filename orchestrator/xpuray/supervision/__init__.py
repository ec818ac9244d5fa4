"""Decisions about hangs, blame and restarts. Pure: no Ray, torch, I/O or clock."""
