"""What can be done with a checkpoint, whatever its format."""
