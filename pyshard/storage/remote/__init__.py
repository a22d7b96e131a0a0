"""The stores for URLs, which go through fsspec."""
