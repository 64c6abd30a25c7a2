"""Runs a loaded plan in float32 on the GPU, as the reference for its 16-bit kernels."""
