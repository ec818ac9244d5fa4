"""One rank's part of the cache in host memory: its format, and the copies to and from the device."""
