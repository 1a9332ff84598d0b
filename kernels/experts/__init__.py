"""Grouped products, and whole layers of experts, on a GPU."""
