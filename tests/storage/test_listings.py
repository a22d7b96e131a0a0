"""Nothing is taken for absent because of a cached listing, or of one page of a listing."""

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from pyshard import Checkpointer, PyshardError, save_training_state
from pyshard.storage.paths import locate
from tests.resume.test_live_saves import state_at
from tests.storage.s3 import DENIED, EMPTY_PAGE
from tests.storage.test_object_storage import step_at

EMPTY_PAGE_OF_UPLOADS = (
    b"<ListMultipartUploadsResult><IsTruncated>true</IsTruncated><NextKeyMarker>!</NextKeyMarker>"
    b"<NextUploadIdMarker>!</NextUploadIdMarker></ListMultipartUploadsResult>"
)


def empty_first_pages(request):
    return "list-type" in request.query and "continuation" not in request.query and EMPTY_PAGE


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_checkpoint_behind_an_empty_page_is_found(bucket, chain):
    save_training_state(f"{bucket.url}/run", state_at(1))
    with bucket.failing(empty_first_pages):
        assert step_at(f"{chain}{bucket.url}/run") == 1
        assert step_at(f"{chain}{bucket.url}/other") is None


def test_steps_behind_empty_pages_are_resumed_and_pruned(bucket):
    with bucket.failing(empty_first_pages):
        for step in (1, 2):
            with Checkpointer(f"{bucket.url}/steps", keep=1) as checkpointer:
                assert (checkpointer.load(state_at(0)) or {"step": 0})["step"] == step - 1
                checkpointer.save(step, state_at(step))
    assert {name.split("/")[1] for name in bucket.names()} == {"step-000000002"}


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_denied_listing_is_not_an_empty_one(bucket, chain):
    save_training_state(f"{bucket.url}/run", state_at(1))
    no_listing = bucket.failing(lambda request: "list-type" in request.query and DENIED)
    with no_listing, pytest.raises(PyshardError, match="Denied"):
        step_at(f"{chain}{bucket.url}/run")


def test_uploads_behind_an_empty_page_are_aborted(bucket, s3_server):
    save_training_state(f"{bucket.url}/run", state_at(1))
    (shard,) = (name for name in bucket.names() if "head0" in name)
    s3_server.client.create_multipart_upload(Bucket=bucket.name, Key=shard)
    bucket.put("run/.pyshard-writer-killed", b"")

    def empty_first_page(request):
        is_listing = request.method == "GET" and "uploads" in request.query
        return is_listing and "marker" not in request.query and EMPTY_PAGE_OF_UPLOADS

    with bucket.failing(empty_first_page):
        save_training_state(f"{bucket.url}/run", state_at(2))
    assert not bucket.unfinished_uploads()


class ParentCachingFileSystem(MemoryFileSystem):
    """As in adlfs, a parent's listing answers `info`, and outlives its child's invalidation."""

    protocol = "parentcaching"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("parentcaching://"))

    def invalidate_cache(self, path=None):
        if path is None:
            self.dircache.clear()
        self.dircache.pop(path, None)

    def ls(self, path, detail=True, **options):
        if path not in self.dircache:
            self.dircache[path] = super().ls(path)
        return self.dircache[path]

    def info(self, path, **options):
        cached = [entry for entry in self._ls_from_cache(path) or [] if entry["name"] == path]
        return cached[0] if cached else super().info(path)


def test_what_another_process_does_is_seen_after_a_listing(tmp_path):
    fsspec.register_implementation("parentcaching", ParentCachingFileSystem, clobber=True)
    other, folder = fsspec.filesystem("memory"), locate(f"parentcaching://{tmp_path.name}", "path")
    other.pipe(f"/{tmp_path.name}/old", b"1")
    assert folder.files() == ["old"]
    other.pipe(f"/{tmp_path.name}/new", b"2")
    assert (folder / "new").exists()
    assert folder.files() == ["new", "old"]
    other.rm(f"/{tmp_path.name}/old")
    assert not (folder / "old").exists()
