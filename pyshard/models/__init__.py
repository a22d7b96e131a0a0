"""Build, share, load, quantize and export the models around the head.

`__init__.pyi` lists the public names. Each loads on first use, so the configuration helpers import
no framework.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
