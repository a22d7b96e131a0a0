"""What lies at a URL, through fsspec."""
