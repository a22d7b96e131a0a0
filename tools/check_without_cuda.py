"""Check an installed build that has no CUDA: `python -S check_without_cuda.py SITE VENV`.

`-S` keeps the environment's editable install out of the way.
"""

import sys
from pathlib import Path

site, venv = (Path(argument).resolve() for argument in sys.argv[1:])
sys.path[:0] = [str(site), *map(str, venv.glob("lib/python*/site-packages"))]

import numpy as np  # noqa: E402

from pyshard import _C, reshard  # noqa: E402

assert Path(_C.__file__).is_relative_to(site), _C.__file__
assert (_C.cuda_version(), _C.cuda_devices()) == (0, [])
assert (site / "pyshard" / "py.typed").exists()
whole = np.arange(35.0).reshape(7, 5)
assert np.array_equal(np.hstack(reshard([whole], 3, out_class_axis=1)), whole.T)
print("The build without CUDA works.")
