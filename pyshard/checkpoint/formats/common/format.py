"""What a format provides. Each module in `formats/` subclasses Format; nothing else is needed."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyshard.checkpoint.contents import Contents, Convention, Head
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.partition import Partition, require_no_empty_rank


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    num_classes: int | None = None
    head: str | None = None
    prefix: str | None = None
    key: str | None = None
    class_axis: int | None = None


class Format(ABC):
    name: str
    framework: str
    # False for a format that is used only when asked for, or found by another one's `read`.
    automatic = True

    @abstractmethod
    def detect(self, folder: Folder) -> dict[str, list[str]]:
        """The checkpoints in the folder by prefix ("" if there is none), each with all its files.

        It must work on damaged ones too, since `overwrite` deletes what it names.
        """

    @abstractmethod
    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Contents:
        """Headers only: no tensor data."""


class WritableFormat(Format):
    # The per-class tensors, and the roles of `Contents.state`, that it can store. None is any.
    tensors: Collection[str] | None = ("weight",)
    roles: Collection[str] | None = ()
    # What its trainer can load. Anything else is widened to float32.
    dtypes: Collection[str] | None = ("float32",)
    several_heads = False
    # Whether every rank's file has a copy of `Contents.state`.
    repeats_state = False
    # The file whose replacement commits a checkpoint, if its other files have unique names.
    manifest: str | None = None

    @property
    def origin(self) -> str:
        """Formats with one origin take each other's `native` and `companions`."""
        return self.name

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(Partition.balanced(num_classes, world_size), self.name)

    def convention(self, base: Contents, head: Head, dtype: np.dtype[Any]) -> Convention:
        """What the trainer of `base` would fold into the momentum of centres of this dtype."""
        return frozenset()

    def takes_state_of(self, contents: Contents) -> bool:
        return contents.origin == self.origin or contents.framework == self.framework == "torch"

    def contents(self, folder: Folder, heads: dict[str, Head], **fields: Any) -> Contents:
        return replace(
            folder.contents(self.name, self.framework, heads, **fields), origin=self.origin
        )

    def write_companions(self, contents: Contents, sink: Sink) -> None:
        """Copy those that `write` has not replaced."""
        for name, data in contents.companions.items():
            if name not in sink.names:
                with sink.create(name) as file:
                    file.stream(data)

    @abstractmethod
    def write(self, contents: Contents, sink: Sink, gpus_per_node: int | None) -> None:
        """The heads come with their new partition, and with tensors that this format can store.

        `native`, `companions` and `rank_tree` are this format's own, or are empty.
        """
