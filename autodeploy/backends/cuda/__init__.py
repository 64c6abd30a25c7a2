"""The CUDA backend: Triton kernels, and CUDA graphs around them.

Start at `program.py`. `registry.py` says which kernels can run each op, and `self_test/` picks among them at start-up.
"""
