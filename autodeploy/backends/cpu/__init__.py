"""The CPU backend: C kernels, and the program that runs a plan on them. csrc/program.h is their interface."""
