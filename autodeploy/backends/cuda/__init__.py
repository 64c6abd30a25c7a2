"""Triton kernels, and CUDA graphs around them."""
