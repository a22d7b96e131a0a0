"""Reshards arrays of any framework in memory, through the native mover."""
