"""An LLM server for workstations with several Intel GPUs."""
