"""From the images that a request names to the tensors that a vision tower takes."""
