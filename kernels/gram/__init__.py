"""Products of a matrix with its own transpose."""
