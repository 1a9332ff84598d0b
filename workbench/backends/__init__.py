"""Compiles launches, reports their resources, and runs them.

Triton and NVRTC both end in a cubin, and from there share one cache and one launcher. C++ shares the cache.
"""
