"""Compares a loaded model with the model's own code before it serves."""
