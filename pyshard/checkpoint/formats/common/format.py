"""The base classes of a format, and the options for reading and writing one."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from pyshard.checkpoint.backbones import translation
from pyshard.checkpoint.backbones.families import Family
from pyshard.checkpoint.backbones.networks import Network
from pyshard.checkpoint.contents import (
    Contents,
    Convention,
    FormatExtras,
    FormatRecord,
    PerRankState,
    ReadResult,
    StoredHead,
)
from pyshard.checkpoint.formats.common import torch_run
from pyshard.checkpoint.formats.common.folder import Folder
from pyshard.checkpoint.io.sink import Sink
from pyshard.checkpoint.run import Run, Tensors
from pyshard.errors import warn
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
    # How many adjacent rows are one class, in a trainer's files.
    sub_centres: int = 1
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
    """A trainer's files, as far as pyshard can find and read them."""

    name: str
    framework: str
    # False for a format that is used only when asked for, or found by another one's `read`.
    automatic = True
    # A file that the trainer exports beside the checkpoint, and does not resume from.
    exported_backbone: str | None = None
    # Which of the ReadOptions "key" and "class_axis" its reader uses.
    options: Collection[str] = ()

    @property
    def origin(self) -> str:
        """The trainer's name. Formats with the same origin take each other's FormatExtras."""
        return self.name

    @abstractmethod
    def detect(self, folder: Folder) -> dict[str, list[str]]:
        """Map each checkpoint's prefix ("" if it has none) to all of its files, by their names.

        It must work on damaged ones too, since `overwrite` deletes what it names.
        """

    def recognise(self, folder: Folder, names: Sequence[str]) -> dict[str, list[str]]:
        """Find checkpoints as `detect` does, but by what the files among `names` hold."""
        return {}

    def may_overwrite(self, folder: Folder, prefix: str, names: Sequence[str]) -> bool:
        """Whether these recognised files are so surely this format's that they may be replaced."""
        return False

    @abstractmethod
    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        """Read a checkpoint's headers, and none of its tensor data."""

    def backbone_files(self, prefix: str) -> list[str]:
        """Return the files that may hold the backbone, best first, for use when `read` fails."""
        return []

    def read_run(self, contents: Contents, weights: Tensors) -> Run:
        """Return the run in contents of this origin. `weights` are their backbone's."""
        return torch_run.read_run(contents, weights)

    def read_result(
        self,
        folder: Folder,
        heads: dict[str, StoredHead],
        *,
        state: Mapping[str, Any] | None = None,
        record: FormatRecord | None = None,
        per_rank: PerRankState | None = None,
        next_file: str | None = None,
        lost: Sequence[str] = (),
        left_out: Sequence[str] = (),
    ) -> ReadResult:
        """Build the result of `read`, with the files and sidecars that `folder` has seen."""
        format_extras = FormatExtras(
            origin=self.origin,
            record=record,
            sidecars=folder.sidecars,
            sidecar_payloads=folder.sidecar_payloads,
            sidecar_trees=folder.sidecar_trees,
            per_rank=per_rank,
        )
        contents = Contents(
            heads=heads,
            framework=self.framework,
            state={key: value for key, value in (state or {}).items() if value is not None},
            format_extras=format_extras if self.origin else None,
        )
        return ReadResult(
            contents=contents,
            format=self.name,
            location=folder.location,
            files=folder.files,
            next_file=next_file,
            lost=lost,
            left_out=left_out,
        )


class WritableFormat(Format):
    """A format that pyshard can also write, with a description of what it can store."""

    # The per-class tensors, and the roles of `Contents.state`, that it can store. None is any.
    tensors: Collection[str] | None = ("weight",)
    roles: Collection[str] | None = ()
    # What its trainer can load. Anything else is widened to float32.
    dtypes: Collection[str] | None = ("float32",)
    several_heads = False
    # Whether every rank's file has a copy of `Contents.state`.
    repeats_state = False
    # Whether it is no trainer's, and keeps any trainer's state, format extras and conventions.
    is_neutral = False
    # The file whose replacement commits a checkpoint, if its other files have unique names.
    manifest: str | None = None
    # With a manifest: the pattern of the other files' names.
    unique_names: str | None = None
    # The network classes that its trainer has. With none, it takes only the head of a foreign run.
    families: Sequence[Family] = ()
    # What its trainer puts before the names of the backbone's tensors.
    backbone_prefix = ""

    @property
    def read_as(self) -> str:
        """The name of the format that the written files are detected as."""
        return self.name

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(Partition.balanced(num_classes, world_size), self.name)

    def convention(self, base: Contents, head: StoredHead, dtype: np.dtype[Any]) -> Convention:
        """Return the factors that the trainer of `base` folds into the head's momentum."""
        return frozenset()

    def has_role(self, role: str) -> bool:
        """Whether the format has a place for this role of `Contents.state`."""
        return self.roles is None or role in self.roles

    def write_run(
        self, run: Run, heads: dict[str, StoredHead], network: Network, family: Family, strict: bool
    ) -> Contents:
        """Lay out another trainer's run for `write`. This is the reverse of `read_run`.

        `run` has arcface_torch's names, and `family` is the class that it is to go on in.
        """
        if self.has_role("scheduler"):
            self.report_schedule(run, strict)
        run = translation.without_frozen_moments(run, network).with_prefix(self.backbone_prefix)
        run = translation.in_float32(run)
        return torch_run.as_contents(run, heads, with_defaults=self.has_role("optimizer"))

    def report_schedule(self, run: Run, strict: bool) -> None:
        """Tell the user which learning-rate schedule the trainer will follow."""
        if run.schedule is not None:
            warn(
                f"The learning-rate schedule carries over: {run.schedule}, now at step "
                f"{run.position:,}. It replaces the one in the trainer's configuration."
            )
        else:
            warn(
                "The source records no polynomial learning-rate schedule, so none carries over. "
                f"The trainer's own goes on from step {run.position:,}, at {run.describe_rate()}."
            )

    def write_sidecars(self, contents: Contents, sink: Sink) -> None:
        """Copy the sidecar files that `write` has not replaced."""
        for name, data in contents.sidecars.items():
            if name not in sink.names:
                with sink.create(name) as file:
                    file.stream(data)

    @abstractmethod
    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        """Write the contents, whose heads have their new partition and only storable tensors.

        `contents.format_extras` is this format's own, or None if the source is another trainer's.
        """
