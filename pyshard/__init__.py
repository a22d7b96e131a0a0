"""Train, reshard and convert class-sharded (Partial FC) heads.

`__init__.pyi` lists the public names. Each loads on first use, so importing pyshard imports no
framework, and not even NumPy.
"""

from importlib.util import find_spec

import lazy_loader

if find_spec("pyshard._C") is None:
    raise ImportError(
        f"Python found pyshard's unbuilt source in {__path__[0]}. Install it with `pip install .`, "
        "and then start Python from another folder."
    )

__version__ = "0.2.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
_MODULES = ("compat", "data", "integrations", "models", "optim", "paddle")
__all__ = [name for name in _names if name not in _MODULES]
