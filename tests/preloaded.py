"""The last import of the fork server in `tests.ranks`, which spares each rank the same work."""

import gc

import pyshard

for name in pyshard.__all__:
    getattr(pyshard, name)

# A child's first full collection would otherwise write to every object, and so copy every page.
gc.freeze()
