"""What a format provides. Each module in `formats/` subclasses Format; nothing else is needed."""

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
    # Which of the ReadOptions "key" and "class_axis" its reader uses.
    options: Collection[str] = ()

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

    def may_overwrite(self, folder: Folder, prefix: str, names: Sequence[str]) -> bool:
        """Whether each of these recognised files is so surely its own that it may be replaced."""
        return False

    @abstractmethod
    def read(self, folder: Folder, prefix: str, options: ReadOptions) -> ReadResult:
        """Headers only: no tensor data."""

    def backbone_files(self, prefix: str) -> list[str]:
        """Where the trainer keeps its backbone, the best first. For when `read` cannot be used."""
        return []

    def read_run(self, contents: Contents, weights: Tensors) -> Run:
        """What contents of this origin hold beside the head. `weights` are their backbone's."""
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
        """For the end of `read`. It adds the files and sidecars that went through `folder`."""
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
    # The network classes that its trainer has. With none, it takes only the head of a foreign run.
    families: Sequence[Family] = ()
    # What its trainer puts before the names of the backbone's tensors.
    backbone_prefix = ""

    @property
    def read_as(self) -> str:
        """The format that its files are found to be in."""
        return self.name

    def partition(self, num_classes: int, world_size: int) -> Partition:
        return require_no_empty_rank(Partition.balanced(num_classes, world_size), self.name)

    def convention(self, base: Contents, head: StoredHead, dtype: np.dtype[Any]) -> Convention:
        """What the trainer of `base` would fold into the momentum of centres of this dtype."""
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
        """Copy those that `write` has not replaced."""
        for name, data in contents.sidecars.items():
            if name not in sink.names:
                with sink.create(name) as file:
                    file.stream(data)

    @abstractmethod
    def write(self, contents: Contents, sink: Sink, options: WriteOptions) -> None:
        """The heads come with their new partition, and with tensors that this format can store.

        The leftovers are this format's own, or None if the contents are another trainer's.
        """
