"""What a file format provides to the export pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyshard.models.exporting.traced import Traced

# JSON, by its key.
Metadata = dict[str, str]


class Target(ABC):
    """Making one imports its libraries, or says which extra is missing."""

    name: str
    # Of the files beside the main one.
    sidecar_suffixes: tuple[str, ...] = ()

    @abstractmethod
    def routes(self, traced: Traced) -> dict[str, Callable[[], Any]]:
        """The ways to convert the model, by name, the best first."""

    @abstractmethod
    def save(self, model: Any, traced: Traced, path: Path, fp16: bool, metadata: Metadata) -> None:
        """Write a route's result, with `traced.preprocessing` before it."""
