"""Carrying out step plans on a device."""
