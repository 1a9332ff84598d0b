"""CUDA: NVRTC, and the launcher of every cubin."""
