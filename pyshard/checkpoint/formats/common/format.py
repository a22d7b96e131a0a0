"""What a format provides. Each module in `formats/` subclasses Format; nothing else is needed."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from pyshard.checkpoint.contents import Contents, Convention, Head, Reading
from pyshard.checkpoint.formats.common import torch_run
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.leftovers import Leftovers, PerRank, Record
from pyshard.checkpoint.run import Run, Tensors
from pyshard.checkpoint.streaming.sink import Sink
from pyshard.partition import Partition, require_no_empty_rank


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    format: str | None = None
    num_classes: int | None = None
    head: str | None = None
    prefix: str | None = None
    key: str | None = None
    class_axis: int | None = None
    backbone: str | None = None
    # Names of tensors, or patterns for them.
    per_class: Sequence[str] = ()
    shared: Sequence[str] = ()

    def is_per_class(self, name: str) -> bool:
        return _matches(name, self.per_class)

    def is_shared(self, name: str) -> bool:
        return _matches(name, self.shared)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    # The source's format and provenance, for a format that keeps a history.
    source: str
    provenance: Sequence[Any] = ()
    gpus_per_node: int | None = None
    strict: bool = True
    # For a Checkpointer's step: which run it is of, and which step it went on from.
    run: Mapping[str, Any] | None = None


class Format(ABC):
    name: str
    framework: str
    # False for a format that is used only when asked for, or found by another one's `read`.
    automatic = True
    # A file that the trainer exports beside the checkpoint, and does not resume from.
    exported_backbone: str | None = None

    @property
    def origin(self) -> str:
        """Formats with one origin take each other's leftovers."""
        return self.name

    @abstractmethod
    def detect(self, folder: Folder) -> dict[str, list[str]]:
        """The checkpoints in the folder by prefix ("" if there is none), each with all its files.

        It must work on damaged ones too, since `overwrite` deletes what it names.
        """

    def recognise(self, folder: Folder, names: Sequence[str]) -> dict[str, list[str]]:
        """As `detect`, but by what the files among `names` hold, whatever they are called."""
        return {}

    def vouches_for(self, folder: Folder, prefix: str, names: Sequence[str]) -> bool:
        """Whether each of these recognised files is so surely its own that it may be replaced."""
        return False

    @abstractmethod
    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> Reading:
        """Headers only: no tensor data."""

    def backbone_files(self, prefix: str) -> list[str]:
        """Where the trainer keeps its backbone, the best first. For when `read` cannot be used."""
        return []

    def run(self, contents: Contents, weights: Tensors) -> Run:
        """What contents of this origin hold beside the head. `weights` are their backbone's."""
        return torch_run.read(contents, weights)

    def reading(
        self,
        folder: Folder,
        heads: dict[str, Head],
        *,
        state: Mapping[str, Any] | None = None,
        record: Record | None = None,
        per_rank: PerRank | None = None,
        next_file: str | None = None,
        lost: Sequence[str] = (),
        left_out: Sequence[str] = (),
    ) -> Reading:
        """For the end of `read`. It adds the files and companions that went through `folder`."""
        leftovers = Leftovers(
            origin=self.origin,
            record=record,
            companions=folder.companions,
            companion_payloads=folder.companion_payloads,
            companion_trees=folder.companion_trees,
            per_rank=per_rank,
        )
        contents = Contents(
            heads=heads,
            framework=self.framework,
            state={key: value for key, value in (state or {}).items() if value is not None},
            leftovers=leftovers if self.origin else None,
        )
        return Reading(
            contents=contents,
            format=self.name,
            location=folder.location,
            files=folder.files,
            next_file=next_file,
            lost=lost,
            left_out=left_out,
        )


class WritableFormat(Format):
    # The per-class tensors, and the roles of `Contents.state`, that it can store. None is any.
    tensors: Collection[str] | None = ("weight",)
    roles: Collection[str] | None = ()
    # What its trainer can load. Anything else is widened to float32.
    dtypes: Collection[str] | None = ("float32",)
    several_heads = False
    # Whether every rank's file has a copy of `Contents.state`.
    repeats_state = False
    # Whether it is no trainer's, and keeps any trainer's state, leftovers and conventions.
    is_neutral = False
    # The file whose replacement commits a checkpoint, if its other files have unique names.
    manifest: str | None = None
    # With a manifest: the pattern of the other files' names.
    unique_names: str | None = None

    @property
    def read_as(self) -> str:
        """The format that its files are found to be in."""
        return self.name

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(Partition.balanced(num_classes, world_size), self.name)

    def convention(self, base: Contents, head: Head, dtype: np.dtype[Any]) -> Convention:
        """What the trainer of `base` would fold into the momentum of centres of this dtype."""
        return frozenset()

    def write_companions(self, contents: Contents, sink: Sink) -> None:
        """Copy those that `write` has not replaced."""
        for name, data in contents.companions.items():
            if name not in sink.names:
                with sink.create(name) as file:
                    file.stream(data)

    @abstractmethod
    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        """The heads come with their new partition, and with tensors that this format can store.

        The leftovers are this format's own, or None if the contents are another trainer's.
        """
