"""Triton: compiling ahead of time, steering its JIT, and its interpreter."""
