"""The engine that runs in each rank. It knows nothing of Ray or HTTP."""
