"""Turns configurations into trials, and keeps them."""
