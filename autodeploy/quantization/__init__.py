"""Quantized weights, and the rounding that makes them."""
