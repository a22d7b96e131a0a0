"""Object storage, and any other fsspec file system that lists folders and reads ranges."""

import errno
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NoReturn

from pyshard.errors import ArgumentError, NotFoundError, StorageError
from pyshard.storage.in_place import Append, InPlaceStaging, InPlaceWriter, has_marker
from pyshard.storage.local.files import LocalDraft
from pyshard.storage.local.store import LOCAL
from pyshard.storage.output import Draft, Replacement, Staging
from pyshard.storage.remote.ranges import BlockCache, ObjectFile
from pyshard.storage.remote.urls import remote_errors, without_secrets
from pyshard.storage.store import Location, OpenFile, Status, Store

# Each thread holds one part of an upload. S3 takes 10,000 of them, so a file may have 335 GB.
_PART_BYTES = 32 << 20
# What one back end or another calls the value that changes with each write.
_VERSIONS = ("ETag", "generation", "etag", "mtime", "created", "modify")
# A file system that is not asynchronous, such as FTP's, may have one connection for all threads.
_ONE_AT_A_TIME = threading.RLock()


def _as_status(info: Mapping[str, Any]) -> Status:
    if info["type"] == "directory":
        return Status("folder", 0, None)
    version = next((str(info[name]) for name in _VERSIONS if name in info), None)
    return Status("file", int(info["size"]), version)


def fresh_listing(system: Any, path: str) -> list[dict[str, Any]]:
    """List all pages of a folder as it is now. Other processes write there too."""
    system.invalidate_cache()  # All of it, since an ancestor's listing may answer for a path.
    return list(system.ls(path, detail=True))


def fresh_status(system: Any, path: str) -> Status:
    """Ask what is at a path now. Only a complete listing can say that nothing is."""
    system.invalidate_cache()
    with suppress(FileNotFoundError):  # It may have read one page, and a page may be empty.
        return _as_status(system.info(path))
    entries = {entry["name"]: entry for entry in fresh_listing(system, path)}
    if not entries:
        raise FileNotFoundError(path)
    return _as_status(entries.get(path, {"type": "directory"}))


def _precondition(system: Any, seen: Status | None) -> dict[str, Any]:
    """Return the options that make `pipe_file` fail unless the object is still as it was seen."""
    if "s3" in system.protocol:
        return {"IfMatch": seen.version} if seen else {"IfNoneMatch": "*"}
    if "abfs" in system.protocol:
        return {"if_match": seen.version} if seen else {"if_none_match": "*"}
    if "gcs" in system.protocol:
        return {"if_generation_match": seen.version if seen else 0}
    return {}


class ObjectStore(Store, InPlaceWriter):
    """An fsspec file system. Where there are buckets, paths are relative and begin with one."""

    is_remote = True

    def __init__(self, url: str, system: Any, root: str) -> None:
        self.root = PurePosixPath(root)
        self._url = url
        self._system = system
        self._cache = BlockCache()
        # The latest answer for each file, which spares a request whenever one is opened.
        self._statuses: dict[PurePath, Status] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStore, (self._url, self._system, str(self.root))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectStore) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(type(self._system))

    def _identity(self) -> object:
        return type(self._system), self._system.storage_options

    def show(self, path: PurePath) -> str:
        shown, base = without_secrets(self._url).rstrip("/"), self.root
        while not path.is_relative_to(base) and base != base.parent:
            shown, base = shown.rpartition("/")[0], base.parent
        return "/".join([shown, *path.parts[len(base.parts) :]])

    @contextmanager
    def _request(self, action: str, path: PurePath) -> Iterator[None]:
        turn = nullcontext() if self._system.async_impl else _ONE_AT_A_TIME
        with turn, remote_errors(action, self.show(path), self._url):
            yield

    def status(self, path: PurePath) -> Status:
        with self._request("read", path):
            status = self._statuses[path] = fresh_status(self._system, str(path))
        return status

    def require_volume(self, path: PurePath) -> None:
        if path.is_absolute():
            return
        bucket = PurePosixPath(path.parts[0])
        try:
            self.status(bucket)
        except NotFoundError:
            with self._request("read", bucket):
                is_empty = self._system.exists(str(bucket))  # Older s3fs has no status for one.
            if not is_empty:
                raise NotFoundError(f"There is no bucket {self.show(bucket)}.") from None
        except StorageError:
            return  # The user's rights may begin further down.

    def _listing(self, folder: PurePath) -> dict[str, Status]:
        with self._request("read", folder):
            entries = fresh_listing(self._system, str(folder))
        # Consoles keep an empty folder as an object of its own name.
        members = [entry for entry in entries if PurePosixPath(entry["name"]) != folder]
        return {PurePosixPath(entry["name"]).name: _as_status(entry) for entry in members}

    def files(self, folder: PurePath) -> list[str]:
        return [name for name, status in self._listing(folder).items() if status.kind == "file"]

    def folders(self, folder: PurePath) -> list[str]:
        return [name for name, status in self._listing(folder).items() if status.kind == "folder"]

    def versions(self, path: PurePath) -> dict[str, Status | None]:
        return dict(self._listing(path if self.status(path).kind == "folder" else path.parent))

    def is_mid_commit(self, folder: PurePath) -> bool:
        return has_marker(self.files(folder))

    @contextmanager
    def open(self, path: PurePath) -> Iterator[OpenFile]:
        status = self._statuses.get(path) or self.status(path)
        fetch, ask_status = partial(self._fetch, path), partial(self._status_if_there, path)
        yield ObjectFile(path, status, self._cache, fetch, ask_status)

    def _status_if_there(self, path: PurePath) -> Status:
        try:
            return self.status(path)
        except NotFoundError:
            self._statuses.pop(path, None)
            return Status("other", 0, None)

    def _fetch(self, path: PurePath, ranges: Sequence[range]) -> list[bytes]:
        starts, stops = [each.start for each in ranges], [each.stop for each in ranges]
        with self._request("read", path):
            answers: list[Any] = self._system.cat_ranges([str(path)] * len(ranges), starts, stops)
            for answer in answers:
                if isinstance(answer, Exception):
                    raise answer
        return answers

    def stage_file(self, destination: Location, overwrite: bool) -> Staging:
        self._refuse(destination, "Write")

    def stage_folder(self, destination: Location, replacement: Replacement) -> Staging:
        if replacement.manifest is None:
            self._refuse(destination, 'Pass format="pyshard" (--to pyshard), or write')
        return InPlaceStaging(destination, replacement, self)

    def _refuse(self, destination: Location, opening: str) -> NoReturn:
        raise ArgumentError(
            f"Cannot write {destination}: only the pyshard format is written to a URL. "
            f"{opening} to a local path, and copy the result there."
        )

    def remove(self, path: PurePath) -> None:
        with self._request("remove", path), suppress(FileNotFoundError):
            self._system.rm_file(str(path))

    def remove_if_empty(self, folder: PurePath) -> None:
        if folder.is_absolute():  # A bucket's folders go with their last object.
            with suppress(StorageError), self._request("remove", folder):
                self._system.rmdir(str(folder))

    def make_folder(self, folder: PurePath) -> None:
        if folder.is_absolute():  # Or fsspec would make the bucket that the user has mistyped.
            with self._request("write", folder):
                self._system.makedirs(str(folder), exist_ok=True)

    @contextmanager
    def appending(self, path: PurePath) -> Iterator[Append]:
        with self._request("write", path):
            file = self._system.open(str(path), "wb", block_size=_PART_BYTES)

        def append(data: memoryview) -> None:
            with self._request("write", path):
                file.write(data)

        try:
            yield append
        except BaseException:
            # Or fsspec would finish the upload when the file is collected, after we have tidied.
            with suppress(StorageError), self._request("write", path):
                file.close()
            raise
        with self._request("write", path):
            file.close()

    def replace(self, path: PurePath, data: bytes, spare: PurePath, seen: Status | None) -> bool:
        try:
            with self._request("write", path):
                if path.is_absolute():
                    self._system.pipe_file(str(spare), data)
                    # SFTP and the like write a file in place, where a kill would leave half of it.
                    self._system.mv(str(spare), str(path))
                else:
                    self._put(path, data, seen)
        except StorageError:
            # A retry fails its precondition if the first try was carried out, so the bytes decide.
            file = Location(self, path)
            if (found := file.find()) == seen:
                raise
            return found is not None and file.read_bytes() == data
        return True

    def _put(self, path: PurePath, data: bytes, seen: Status | None) -> None:
        try:
            self._system.pipe_file(str(path), data, **_precondition(self._system, seen))
        except (TypeError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENOSYS:
                raise
            # An older driver has no such option, or the server answers 501 Not Implemented.
            self._system.pipe_file(str(path), data)

    def unfinished_uploads(self, folder: PurePath) -> dict[str, str]:
        if not hasattr(self._system, "call_s3"):  # Other clouds let them expire within a week.
            return {}
        bucket, prefix = folder.parts[0], "".join(f"{part}/" for part in folder.parts[1:])
        query, uploads = {"Bucket": bucket, "Prefix": prefix}, []
        while True:
            with self._request("list the uploads to", folder):
                page = self._system.call_s3("list_multipart_uploads", **query)
            uploads += page.get("Uploads", [])
            if not page.get("IsTruncated"):
                return {each["UploadId"]: each["Key"].removeprefix(prefix) for each in uploads}
            query.update(KeyMarker=page["NextKeyMarker"], UploadIdMarker=page["NextUploadIdMarker"])

    def abort_upload(self, path: PurePath, upload: str) -> None:
        bucket, _, key = str(path).partition("/")
        with self._request("remove", path), suppress(FileNotFoundError):
            self._system.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload)

    def scratch(self, folder: Path) -> Draft:
        return LocalDraft(folder, Location(LOCAL, folder))
