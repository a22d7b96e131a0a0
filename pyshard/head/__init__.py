"""The mathematics of the Partial FC head, for any framework. Nothing here imports one."""
