"""Other people's kernels, to measure ours against and to fall back on."""
