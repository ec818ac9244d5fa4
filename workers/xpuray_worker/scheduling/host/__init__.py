"""What is copied to the cache in host memory, and what is brought back. Pure."""
