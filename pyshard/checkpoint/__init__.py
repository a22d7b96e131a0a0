"""Checkpoints on disk, in any trainer's format. Nothing here needs a framework.

A format's reader turns files into `Contents`, an operation changes those, and a format's writer
streams them out again. The modules import each other in this order: io, the neutral model (run,
optimizer_state, contents), backbones, formats, detection, opening, consistency, operations.
"""
