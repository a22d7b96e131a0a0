"""A local or mounted POSIX file system."""
