"""What a file format provides to the export pipeline."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pyshard.models.exporting.preprocessing import Preprocessing
from pyshard.models.exporting.traced import Traced

Runner = Callable[[NDArray[Any]], list[NDArray[Any]]]


class Target(ABC):
    """Making one imports its libraries, or says which extra is missing."""

    name: str
    # Of the files beside the main one.
    companion_suffixes: tuple[str, ...] = ()

    @abstractmethod
    def routes(self, traced: Traced) -> dict[str, Callable[[], Any]]:
        """The ways to convert the model, by name, the best first."""

    @abstractmethod
    def save(
        self,
        model: Any,
        path: Path,
        fp16: bool,
        metadata: dict[str, str],
        steps: Preprocessing | None,
    ) -> None:
        """Write the converted model, with `steps` before it."""

    @abstractmethod
    def load(self, path: Path) -> tuple[Runner, Counter[str]]:
        """A function that runs the file on the CPU, and the counts of its operators.

        The function must not be a closure. A traceback would hold that, and so the compiled
        model, even after its variables were dropped.
        """
