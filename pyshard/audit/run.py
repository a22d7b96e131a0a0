"""An audit from start to end: the passes over the data, the search, and the output folder."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pyshard.audit.centres import Centres
from pyshard.audit.duplicates import Duplicates, find_duplicates
from pyshard.audit.findings import Findings, Thresholds, duplicates_table, suspects_table
from pyshard.audit.matching import Embeddings, dominant_sub_centres, match_images
from pyshard.audit.page import audit_page
from pyshard.checkpoint.opening import Checkpoint, open_with_class_count
from pyshard.communicator import Communicator
from pyshard.data import images
from pyshard.data.pictures import Entry, Pictures
from pyshard.errors import (
    AmbiguousError,
    ArgumentError,
    CheckpointError,
    DataError,
    ExistsError,
    warn,
)
from pyshard.models.evaluation.embedder import Embedder, Progress
from pyshard.models.evaluation.embedding import embed_on_all_ranks
from pyshard.storage.output import Replacement
from pyshard.storage.paths import locate
from pyshard.storage.store import Location

FILES = "duplicates.csv", "suspects.csv", "audit.html"
# Few sets have a larger share of wrong labels.
_USUAL_NOISE = 0.25

# From a stage's name to a callback for its progress, or to None.
Stages = Callable[[str], AbstractContextManager[Progress | None]]


def open_head(source: str, pictures: Pictures, sub_centres: int) -> Checkpoint:
    """Open the head that was trained on these images' classes."""
    count = len(pictures.names)
    try:
        reader = open_with_class_count(source, count, (), sub_centres)
        reader.require_one_head()
    except AmbiguousError as error:
        raise CheckpointError(
            "An audit needs the head's centres, so a backbone alone is not enough. If the files "
            "have them, give `pyshard convert` the option that follows, and audit its result. "
            f"{error}"
        ) from None
    head = Checkpoint(reader)
    if head.num_classes != count:
        raise ArgumentError(
            f"{head.path} has {head.num_classes:,} classes, but the data has {count:,}. Audit a "
            "head with the sets that it was trained on, in the same order."
        )
    if count < 2:
        raise ArgumentError("The data has only one class, so there is nothing to compare.")
    return head


class AuditFolder:
    """The three files of an audit. They appear together, once they are complete."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        replacement = Replacement(overwrite=True, find_obsolete=self._earlier_files)
        self._staging = locate(path, "OUT").stage_folder(replacement)
        self._overwrite, self._stack = overwrite, ExitStack()

    def _earlier_files(self, folder: Location) -> list[str]:
        if not (found := [name for name in FILES if (folder / name).exists()]):
            raise ExistsError(f"{folder} has other files. The last argument must be a new folder.")
        if not self._overwrite:
            raise ExistsError(f"{folder} holds an audit. Pass --overwrite to replace it.")
        return found

    def open(self) -> None:
        self._draft = self._stack.enter_context(self._staging)

    def close(self) -> None:
        self._stack.close()

    def commit(self, findings: Findings, pictures: Pictures) -> None:
        tables = duplicates_table(findings), suspects_table(findings)
        for name, data in zip(FILES, (*tables, audit_page(findings, pictures)), strict=True):
            self._draft.write_file(name, data)
        self._draft.sync_listing()
        self._staging.commit()


@dataclass(frozen=True, kw_only=True)
class Audit:
    pictures: Pictures
    embedder: Embedder
    ranks: Communicator
    stages: Stages

    def _rounds(self, stage: str, broken: set[int]) -> Generator[Embeddings, None, None]:
        """Embed all images. A broken one is a finding, so a blank image takes its place."""

        def decode(entry: Entry) -> Any:
            try:
                return self.pictures.decode(entry)
            except DataError:
                broken.add(entry.number)
                return images.pillow().new("RGB", (1, 1))

        with self.stages(stage) as progress:
            yield from embed_on_all_ranks(
                self.embedder, self.pictures, decode, self.ranks, progress
            )

    def _duplicates(self, centres: Centres, threshold: float) -> Duplicates:
        with self.stages("Comparing classes") as progress:
            return find_duplicates(centres, threshold, self.ranks, progress or (lambda *_: None))

    def run(self, centres: Centres, thresholds: Thresholds) -> Findings | None:
        """Return the findings on rank 0, and None on the others. A collective call."""
        labels, ranks = self.pictures.labels, self.ranks
        broken: set[int] = set()
        if centres.checkpoint.sub_centres == 1:
            thresholds = replace(thresholds, angle=None)
        else:
            # The other sub-centres hold the wrong images, so they resemble other people.
            with closing(self._rounds("Finding dominant sub-centres", broken)) as rounds:
                dominant = dominant_sub_centres(rounds, labels, centres, ranks)
            centres = replace(centres, dominant=dominant)
        duplicates = self._duplicates(centres, thresholds.duplicate)
        with closing(self._rounds("Comparing images", broken)) as rounds:
            matches = match_images(rounds, labels, centres, ranks)
        broken = broken.union(*ranks.all_gather_objects(broken))
        if ranks.rank > 0:
            return None
        findings = Findings(
            names=self.pictures.names,
            labels=labels,
            duplicates=duplicates,
            matches=matches,
            broken=np.array(sorted(broken), np.int64),
            thresholds=thresholds,
        )
        share = np.mean(findings.is_judged & (matches.nearest_cosines > matches.own))
        if share > _USUAL_NOISE:
            warn(
                f"{share:.0%} of the images are nearer to another class than to their own. Before "
                "you drop any, check that the head was trained well on these labels."
            )
        return findings
