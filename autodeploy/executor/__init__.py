"""Where an engine runs: on a thread, on another rank, or behind a router over replicas.

This file must import nothing, because a rank connects to rank 0 before it imports PyTorch.
"""
