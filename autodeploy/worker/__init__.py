"""Tensor parallelism at run time: the driver and its workers."""
