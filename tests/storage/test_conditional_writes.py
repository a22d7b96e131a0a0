"""A commit that is delayed or repeated on its way to a bucket never costs a checkpoint."""

from pathlib import PurePosixPath

import pytest

from pyshard import convert, save_training_state
from pyshard.storage.remote.objects import ObjectStore
from pyshard.storage.store import Status
from tests.resume.test_live_saves import once, state_at
from tests.storage.s3 import BROKEN, REPEATED, UNSUPPORTED
from tests.storage.test_object_storage import step_at


def is_commit(request):
    return request.method == "PUT" and request.path.endswith("/manifest.json")


@pytest.fixture(params=["first save", "later save"])
def url(request, bucket):
    if request.param == "later save":
        save_training_state(f"{bucket.url}/run", state_at(1))
    return f"{bucket.url}/run"


def delay_next_commit(monkeypatch, meanwhile):
    """`meanwhile` runs after the job's last check. It gets a function that sends the request."""
    replace = ObjectStore.replace

    def delayed(*arguments):
        monkeypatch.setattr(ObjectStore, "replace", replace)
        meanwhile(lambda: replace(*arguments))
        return replace(*arguments)

    monkeypatch.setattr(ObjectStore, "replace", delayed)


def test_a_delayed_commit_does_not_replace_its_successors(bucket, url, monkeypatch):
    delay_next_commit(monkeypatch, lambda _: save_training_state(url, state_at(3)))
    with pytest.raises(FileExistsError, match="Another job has begun to write"):
        save_training_state(url, state_at(2))
    assert step_at(url) == 3
    assert len(bucket.names()) == 3


def test_a_delayed_commit_that_arrives_first_stands(bucket, url, monkeypatch, tmp_path):
    save_training_state(tmp_path, state_at(3))

    def successor(send):
        with pytest.raises(FileExistsError, match="Another job has begun to write"):
            convert(tmp_path, url, overwrite=True, progress=once(send))

    delay_next_commit(monkeypatch, successor)
    save_training_state(url, state_at(2))
    assert step_at(url) == 2
    save_training_state(url, state_at(4))
    assert len(bucket.names()) == 3


def test_a_successor_that_fails_leaves_the_files_of_a_delayed_commit(url, monkeypatch, tmp_path):
    save_training_state(tmp_path, state_at(3))

    def successor(_):
        with pytest.raises(ZeroDivisionError):
            convert(tmp_path, url, overwrite=True, progress=lambda *_: 1 / 0)

    delay_next_commit(monkeypatch, successor)
    save_training_state(url, state_at(2))
    assert step_at(url) == 2


def test_a_commit_that_is_sent_twice_has_succeeded(bucket, url):
    with bucket.failing(lambda request: is_commit(request) and REPEATED):
        save_training_state(url, state_at(2))
    assert step_at(url) == 2
    assert len(bucket.names()) == 3


def test_a_failed_commit_is_neither_sent_without_its_condition_nor_blamed_on_a_job(bucket, url):
    bucket.requests.clear()
    failing = bucket.failing(lambda request: is_commit(request) and BROKEN)
    with failing, pytest.raises(OSError, match=r"Cannot write .*manifest\.json"):
        save_training_state(url, state_at(2))
    assert all(each.if_match or each.if_none_match for each in filter(is_commit, bucket.requests))


def test_a_server_without_conditional_writes_still_takes_saves(bucket, url):
    with bucket.failing(lambda each: (each.if_match or each.if_none_match) and UNSUPPORTED):
        save_training_state(url, state_at(2))
    assert step_at(url) == 2


class Driver:
    async_impl = True

    def __init__(self, *protocol):
        self.protocol = protocol
        self.calls = []

    def pipe_file(self, path, data, **options):
        self.calls.append(options)


class OlderDriver(Driver):
    def pipe_file(self, path, data):
        self.calls.append({})


@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        (Driver("gs", "gcs"), [{"if_generation_match": 0}, {"if_generation_match": "7"}]),
        (Driver("abfs", "az"), [{"if_none_match": "*"}, {"if_match": "7"}]),
        (OlderDriver("gs", "gcs"), [{}, {}]),
        (Driver("other"), [{}, {}]),
    ],
)
def test_each_driver_gets_the_condition_in_its_own_words(driver, expected):
    store, path = ObjectStore("any://box", driver, "box"), PurePosixPath("box/manifest.json")
    for seen in (None, Status("file", 2, "7")):
        assert store.replace(path, b"{}", path.with_name("spare"), seen)
    assert driver.calls == expected
