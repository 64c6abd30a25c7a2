"""Continuous batching over a deployed model."""
