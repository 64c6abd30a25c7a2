"""Tensor parallelism: a driver that schedules and samples, and workers that run their shards at its commands."""
