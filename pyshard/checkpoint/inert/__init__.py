"""Trees that run no code, and their forms as a pickle and as JSON."""
