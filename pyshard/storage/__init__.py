"""Where files live. A `Store` lists, reads ranges, creates and commits, and knows no tensors."""
