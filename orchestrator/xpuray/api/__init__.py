"""The HTTP API: one module for each protocol, over one internal request."""
