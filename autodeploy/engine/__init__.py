"""Continuous batching over a loaded model. `core.Engine.step` is the place to start reading."""
