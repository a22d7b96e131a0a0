"""`RecordWriter`, which writes a training set that insightface and MXNet read."""

from contextlib import ExitStack
from typing import NoReturn

from typing_extensions import Self

from pyshard.data import images, recordio
from pyshard.data.record_set import MAX_CLASSES, PROPERTY, USUAL_NAME
from pyshard.errors import ArgumentError, ArgumentTypeError, DataError, ExistsError, integer
from pyshard.storage.output import NewFile, Replacement
from pyshard.storage.paths import PathLike, as_path, locate
from pyshard.storage.store import Location

_INDEX_NAME = "train.idx"
_BUFFER_BYTES = 4 << 20


class _Appender:
    """Writes a file from its start to its end, in large pieces."""

    def __init__(self, file: NewFile) -> None:
        self._file, self._buffer, self._written = file, bytearray(), 0

    @property
    def size(self) -> int:
        return self._written + len(self._buffer)

    def append(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            self._file.write(self._written, bytes(self._buffer))
            self._file.start_writeback(self._written, len(self._buffer))
            self._written, self._buffer = self.size, bytearray()


def _refuse(folder: Location) -> NoReturn:
    raise ExistsError(f"{folder} exists, and is not empty. Name a new folder.")


class RecordWriter:
    """Writes `train.rec`, `train.idx` and `property`, inside a `with` block.

    The folder appears when the block ends. After an error or a kill, there is no folder.

    Args:
        path: A new folder.
        num_classes: The count to record. By default it is the highest label plus one.
    """

    def __init__(self, path: PathLike, *, num_classes: int | None = None) -> None:
        self._limit = MAX_CLASSES
        self._num_classes = 0
        if num_classes is not None:
            self._limit = self._num_classes = integer(num_classes, "num_classes", 1)
        if self._limit > MAX_CLASSES:
            raise ArgumentError(
                f"RecordIO's float32 labels tell at most {MAX_CLASSES:,} classes apart, but there "
                f"are {self._limit:,}. Pack the people in several sets."
            )
        folder = locate(as_path(path, "path"), "path")
        self._staging = folder.stage_folder(Replacement(overwrite=True, find_obsolete=_refuse))
        self._staging.check()
        self._open: ExitStack | None = None
        self._count = 0
        # Up to two of the images' sizes. `property` has the size only if all have the same.
        self._sizes: set[tuple[int, int]] = set()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._draft = stack.enter_context(self._staging)
            self._files = stack.enter_context(ExitStack())
            self._records = _Appender(self._files.enter_context(self._draft.create(USUAL_NAME)))
            self._index = _Appender(self._files.enter_context(self._draft.create(_INDEX_NAME)))
            self._open = stack.pop_all()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        stack, self._open = self._require_open(), None
        with stack:
            if kind is None:
                self._commit()

    def add(self, encoded: bytes, label: int) -> None:
        """Add an image, as the bytes of its file.

        A JPEG's structure is checked without decoding it. An image that its metadata turns or
        mirrors, as a phone's does, is stored upright as a new JPEG.

        Args:
            encoded: A JPEG, PNG, WebP, BMP or PPM file's contents.
            label: The image's class, from 0.
        """
        self._require_open()
        if not isinstance(encoded, bytes | bytearray | memoryview):
            raise ArgumentTypeError(
                f"encoded must be the bytes of an image file, got {type(encoded).__name__}."
            )
        if (label := integer(label, "label", 0)) >= self._limit:
            raise ArgumentError(f"label must be below {self._limit:,}, got {label:,}.")
        try:
            data, size = images.upright(bytes(encoded))
            record = recordio.framed(self._count, label, data)
        except ValueError as error:
            raise DataError(f"The image {error}.") from None
        self._index.append(b"%d\t%d\n" % (self._count, self._records.size))
        self._records.append(record)
        self._count += 1
        self._num_classes = max(self._num_classes, label + 1)
        if len(self._sizes) < 2:
            self._sizes.add(size)

    def add_file(self, name: str, data: bytes) -> None:
        """Write another file into the folder, such as a list of names. It appears with the set."""
        self._require_open()
        if name in (USUAL_NAME, _INDEX_NAME, PROPERTY, "", ".", "..") or "/" in name:
            raise ArgumentError(f"A further file of the set cannot be called {name!r}.")
        self._draft.write_file(name, data)

    def _require_open(self) -> ExitStack:
        if self._open is None:
            raise ArgumentError("Use a RecordWriter inside its `with` block.")
        return self._open

    def _commit(self) -> None:
        if self._count == 0:
            raise DataError(f"No image was added, so {self._staging.destination} is not written.")
        self._records.flush()
        self._index.flush()
        self._files.close()
        self._draft.sync_file(USUAL_NAME)
        self._draft.sync_file(_INDEX_NAME)
        size = next(iter(self._sizes)) if len(self._sizes) == 1 else ()
        self._draft.write_file(
            PROPERTY, ",".join(map(str, (self._num_classes, *size))).encode() + b"\n"
        )
        self._draft.sync_listing()
        self._staging.commit()
