"""C kernels, and the replay plan that strings them together."""
