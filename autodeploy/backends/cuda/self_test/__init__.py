"""Compares each kernel with its op's PyTorch definition on the device, at start-up."""
