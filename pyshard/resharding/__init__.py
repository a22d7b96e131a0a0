"""Arrays of any framework, in and out of the native mover."""
