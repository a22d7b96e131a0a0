"""The operations on a checkpoint of any format: convert, merge, remap, verify and inspect."""
