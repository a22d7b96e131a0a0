"""Checks that stop DDP, FSDP, savers and torch's optimizers from mixing or losing shards."""
