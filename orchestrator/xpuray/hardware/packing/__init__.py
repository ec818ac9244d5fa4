"""Places several models on the cards and hosts of one server."""
