"""Embeds many images on all ranks, and writes the embeddings as one .npy file."""

import math
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard.checkpoint.io.containers import numpy_file
from pyshard.communicator import Communicator
from pyshard.data.names import names_as_text
from pyshard.data.pictures import Entry, Pictures
from pyshard.errors import ArgumentError, DataError, printable, storage_errors
from pyshard.models.evaluation.embedder import Embedder, Progress, batched
from pyshard.storage.local.staging import FileStaging
from pyshard.storage.paths import locate

# About how many images a rank embeds between two exchanges.
_TURN = 1024
_SIDECARS = ".labels.npy", ".names.txt", ".images.txt"


def embed_on_all_ranks(
    embedder: Embedder,
    pictures: Pictures,
    decode: Callable[[Entry], Any],
    ranks: Communicator,
    progress: Progress | None,
) -> Generator[NDArray[np.float32], None, None]:
    """Yield all the embeddings on every rank, in order, a round at a time. A collective call."""
    if len(set(counts := ranks.all_gather_objects(len(pictures)))) > 1:
        raise DataError(f"The ranks see {counts} images. Give every node the same whole set.")
    # Each turn is of whole batches, so any number of ranks runs the same batches.
    batches = math.ceil(len(pictures) / embedder.batch_size)
    turn = min(math.ceil(_TURN / embedder.batch_size), math.ceil(batches / ranks.world_size))
    own = (
        batch
        for number, batch in enumerate(batched(pictures, embedder.batch_size))
        if number // turn % ranks.world_size == ranks.rank
    )
    done = 0
    with closing(embedder.stream(own, decode)) as stream:
        for _ in range(0, batches, turn * ranks.world_size):
            turns = ranks.run_on_all_ranks(lambda: list(islice(stream, turn)))
            rows = np.concatenate([part for parts in turns for part in parts])
            yield rows
            done += len(rows)
            if progress:
                progress(done, len(pictures))


class EmbeddingsFile:
    """OUT.npy and the files beside it. They appear together, once they are complete."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        if path.suffix != ".npy":
            raise ArgumentError(f"{path} must end in .npy.")
        self._staging = FileStaging(locate(path, "OUT"), overwrite)
        self.sidecars = [self._staging.target.with_suffix(suffix) for suffix in _SIDECARS]
        self._overwrite, self._size = overwrite, 0
        self._stack = ExitStack()

    def open(self) -> None:
        self._require_room_beside()
        self._draft = self._stack.enter_context(self._staging)
        self._open_file = self._stack.enter_context(ExitStack())
        self._file = self._open_file.enter_context(self._draft.create(self._staging.name))

    def close(self) -> None:
        self._stack.close()

    def _require_room_beside(self) -> None:
        for path in self.sidecars:
            FileStaging(locate(path, "OUT"), self._overwrite).check()

    def append(self, rows: NDArray[np.float32], total: int) -> None:
        data = rows.tobytes()
        if self._size == 0:
            data = numpy_file.header_of(rows.dtype, (total, rows.shape[1])) + data
        with storage_errors("write", self._staging.destination):
            self._file.write(self._size, data)
        self._size += len(data)

    def commit(self, pictures: Pictures) -> None:
        self._open_file.close()
        labels, names, images = (self._draft.folder / path.name for path in self.sidecars)
        with storage_errors("write", self._staging.destination):
            np.save(labels, pictures.labels)
            names.write_text(names_as_text(pictures.names), encoding="utf-8")
            with images.open("w", encoding="utf-8") as file:
                file.writelines(f"{printable(entry.key)}\n" for entry in pictures)
        for name in (self._staging.name, labels.name, names.name, images.name):
            self._draft.sync_file(name)
        self._require_room_beside()
        self._staging.commit()


def write_embeddings(
    out: EmbeddingsFile,
    embedder: Embedder,
    pictures: Pictures,
    ranks: Communicator,
    progress: Progress | None,
) -> int:
    """Fill and commit a file that rank 0 has opened, and return the size of an embedding."""

    def decode(entry: Entry) -> Any:
        try:
            return pictures.decode(entry)
        except DataError as error:
            raise DataError(f"{error} To leave it out, list its index in --skip.") from None

    with closing(embed_on_all_ranks(embedder, pictures, decode, ranks, progress)) as rounds:
        for rows in rounds:
            ranks.run_on_rank0(partial(out.append, rows, len(pictures)))
    ranks.run_on_rank0(lambda: out.commit(pictures))
    return len(rows[0])
