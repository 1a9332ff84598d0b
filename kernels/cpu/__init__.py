"""Kernels for the CPU: generated C++ for integer weights, and their quantizer and packers."""
