"""Models that are loaded by their first request, and take turns on their cards."""
