"""Pieces that the kernel families share."""
