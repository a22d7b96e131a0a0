"""The random streams of Python and NumPy, which a run has in any framework."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.head.ops import Array


def seed(value: int) -> None:
    random.seed(value)
    # Given the same words as Python's generator, NumPy's would repeat its numbers.
    np.random.seed(value if value < 2**32 else np.random.SeedSequence(value).generate_state(4))


def capture(to_tensor: Callable[[NDArray[np.int64]], Array]) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    numpy: Any = np.random.get_state()
    return {
        "python": (version, to_tensor(np.array(words, np.int64)), gauss),
        "numpy": (numpy[0], to_tensor(numpy[1].astype(np.int64)), *numpy[2:]),
    }


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, words, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, np.array(words.tolist(), np.uint32), position, has_gauss, gauss))
