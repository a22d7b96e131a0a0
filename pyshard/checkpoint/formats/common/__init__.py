"""Code that at least two formats use."""
