"""A local or mounted file system."""
