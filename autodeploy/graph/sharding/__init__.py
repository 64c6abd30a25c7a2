"""Tensor and expert parallelism: splits one plan into a plan for each rank."""
