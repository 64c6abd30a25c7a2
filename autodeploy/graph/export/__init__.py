"""Traces a model's own code with torch.export, and imports the trace as a plan."""
