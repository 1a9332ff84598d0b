"""What is kept: the user's trials, tuned tables, and the trials that ship with the package."""
