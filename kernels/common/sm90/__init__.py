"""The shell that every product on Hopper runs in, and its parts."""
