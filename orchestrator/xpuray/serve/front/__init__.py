"""Several models on one port: the front that has the port, and its link to each model."""
