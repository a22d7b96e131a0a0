"""Checkpoints in a bucket, on a real S3 server."""

import itertools
import json
import os
import signal
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_equal

import pyshard
from pyshard import (
    PartialFC,
    PyshardError,
    PyshardWarning,
    convert,
    load_training_state,
    optim,
    save_training_state,
    verify,
)
from pyshard.storage.remote import objects
from tests.checkpoint.cases import NAMES, tensors
from tests.notices import ANY, SAMPLED_STATE, STATE_OF_RANK_0, allow
from tests.ranks import CONTEXT, run_ranks
from tests.resume.test_live_saves import once, state_at, steps_in
from tests.resume.test_resuming import train
from tests.storage.s3 import BROKEN, DENIED, SECRET, with_environment


def step_at(url):
    state = state_at(0)
    values = load_training_state(url, state, missing_ok=True)
    if values is None:
        return None
    (step,) = steps_in(state, values)
    return step


@allow(SAMPLED_STATE, STATE_OF_RANK_0)
@pytest.mark.parametrize("name", NAMES)
def test_every_trainers_checkpoint_is_read_by_ranges(cases, bucket, name):
    case = cases[name]
    url = bucket.upload(case.path, "runs/a b+é")
    bucket.requests.clear()
    checkpoint = case.open(url)
    assert (checkpoint.format, checkpoint.path) == (case.format, url)
    assert_equal(tensors(checkpoint), case.expected)
    downloads = [each for each in bucket.requests if each.method == "GET" and not each.query]
    assert downloads
    assert all(each.range for each in downloads)


def test_two_ranks_resume_on_three_as_if_unbroken(bucket, tmp_path):
    expected, _ = train(tmp_path, optim.SGD, 10)
    job = with_environment, bucket.environment, train, f"{bucket.url}/run", optim.SGD
    (before, _), _ = run_ranks(2, *job, 5)
    (after, _), *_ = run_ranks(3, *job, 10)
    torch.testing.assert_close(before + after, expected, rtol=1e-5, atol=0)
    assert len(bucket.names()) == 3 + 2
    assert not any(SECRET.encode() in bucket.get(name) for name in bucket.names())


def large_head(step):
    """Of 12 MB."""
    head = PartialFC(128, 24_000)
    head.weight.data.fill_(step)
    return head


def load_own_classes(url):
    head = large_head(0)
    load_training_state(url, {"head": head})
    return head.weight.unique().tolist()


@allow(ANY)
@pytest.mark.parametrize("format", ["pyshard", "arcface-torch"])
def test_each_rank_fetches_only_its_own_classes(bucket, tmp_path, format):
    save_training_state(tmp_path / "one", {"head": large_head(1)})
    convert(tmp_path / "one", tmp_path / "run", format=format, world_size=6)
    url = bucket.upload(tmp_path / "run", "run")
    bucket.requests.clear()
    assert run_ranks(3, with_environment, bucket.environment, load_own_classes, url) == [[1]] * 3
    fetched = sum(each.length for each in bucket.requests if each.range)
    assert 1 <= fetched / large_head(0).weight.nbytes < 1.3


def test_a_large_file_goes_up_in_parts_and_the_manifest_last(bucket, monkeypatch):
    monkeypatch.setattr(objects, "_PART_BYTES", 5 << 20)
    bucket.requests.clear()
    save_training_state(f"{bucket.url}/run", {"head": large_head(1)})
    uploads = [each for each in bucket.requests if each.method in ("PUT", "POST")]
    assert sum("partNumber" in each.query for each in uploads) > 1
    assert uploads[-1].path.endswith("/run/manifest.json")
    assert load_own_classes(f"{bucket.url}/run") == [1]


@allow(ANY)
def test_the_commands_take_urls(cases, bucket, run, tmp_path):
    source, url = bucket.upload(cases["torch_v2_sgd"].path, "theirs"), bucket.url
    bucket.put("keep.txt", b"3\n1\n")
    for line in [
        f"convert {source} {url}/ours/ --to pyshard",
        f"reshard {url}/ours {url}/five --world-size 5",
        f"reshard {url}/ours {url}/five --world-size 5 --overwrite",
        f"verify {url}/five {{torch_v2_sgd}}",
        f"convert {url}/five back --to arcface-torch --template {source}",
        f"verify back {source}",
        f"merge {url}/five whole.safetensors",
        f"remap {url}/five {url}/two --keep {url}/keep.txt --world-size 1",
    ]:
        status, _, errors = run(line)
        assert status == 0, (line, errors)
    assert json.loads(run(f"inspect {url}/five --json")[1])["world_size"] == 5
    expected = cases["torch_v2_sgd"].expected["weight"]
    assert_equal(tensors("whole.safetensors")["weight"], expected)
    assert sorted(tensors(f"{url}/two")["weight"].tolist()) == sorted(expected[[1, 3]].tolist())
    assert sorted(os.listdir(tmp_path)) == ["back", "whole.safetensors"]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("reshard {{torch_v2_sgd}} {url}/new --world-size 2", "--to pyshard"),
        ("merge {url}/run {url}/whole.safetensors", "Write to a local path"),
        ("reshard {url}/run {url}/run/in --world-size 2", "overlaps"),
        ("convert {{unicom}} {url}/run --to pyshard", "--overwrite"),
        ("reshard {url}/run {url}/logs --overwrite --world-size 2", "no checkpoint"),
        ("reshard {url}/run {url}/logs/events --overwrite --world-size 2", "not a folder"),
        ("reshard {url}/run {url}-typo/run --world-size 2", "-typo/run"),
        ("inspect {url}/rum", "no such file"),
    ],
)
def test_what_cannot_be_done_in_a_bucket_is_refused(bucket, run, tmp_path, line, remedy):
    save_training_state(f"{bucket.url}/run", state_at(1))
    bucket.put("logs/events", b"precious")
    before = bucket.names()
    status, _, errors = run(line.format(url=bucket.url))
    assert status == 1
    assert remedy in " ".join(errors.split())
    assert bucket.names() == before
    assert not os.listdir(tmp_path)


def test_only_a_missing_folder_in_a_bucket_that_exists_is_no_checkpoint(bucket):
    assert step_at(f"{bucket.url}/run") is None
    bucket.put("run/", b"")  # As a console makes a folder.
    bucket.put("run/train.log", b"")
    assert step_at(f"{bucket.url}/run") is None
    with pytest.raises(PyshardError, match=f"There is no bucket {bucket.url}-typo"):
        step_at(f"{bucket.url}-typo/run")


def from_request(first, failure):
    count = itertools.count()
    return lambda request: next(count) >= first and failure


def at_request(index, failure):
    count = itertools.count()
    return lambda request: next(count) == index and failure


def count_requests(bucket, call):
    bucket.requests.clear()
    call()
    return len(bucket.requests)


def test_a_denial_at_any_request_is_an_error_and_never_no_checkpoint(bucket):
    url = f"{bucket.url}/run"
    save_training_state(url, state_at(1))
    for index in range(count_requests(bucket, lambda: step_at(url))):
        with bucket.failing(at_request(index, DENIED)):
            try:
                outcome = step_at(url)
            except PyshardError as error:
                outcome = str(error)
        assert outcome == 1 or outcome.startswith(f"Cannot read {url}"), index
    with bucket.failing(from_request(0, DENIED)), pytest.raises(OSError, match=r"Forbidden|Denied"):
        step_at(url)


def test_a_failing_store_is_an_error_that_shows_no_secret(bucket):
    url = f"{bucket.url}/run"
    with bucket.failing(from_request(0, BROKEN)), pytest.raises(OSError, match=url) as caught:
        step_at(url)
    assert not isinstance(caught.value, FileNotFoundError)
    for password in (f"s3://dummy:{SECRET}@{bucket.name}/run", f"{url}?signature={SECRET}"):
        with pytest.raises(PyshardError) as caught:
            save_training_state(password, state_at(1))
        assert SECRET not in "".join(traceback.format_exception(caught.value))


@allow("may be left in", "may have left parts")
@pytest.mark.parametrize("rule", [from_request, at_request])
def test_a_save_that_fails_at_any_request_leaves_the_old_or_the_new(bucket, rule):
    url = f"{bucket.url}/run"
    bucket.put("run/train.log", b"precious")
    save_training_state(url, state_at(1))
    outcomes = set()
    for index in range(count_requests(bucket, lambda: save_training_state(url, state_at(1)))):
        with bucket.failing(rule(index, DENIED)):
            try:
                save_training_state(url, state_at(2))
                has_raised = False
            except PyshardError:
                has_raised = True
        outcomes.add((has_raised, step_at(url)))
        save_training_state(url, state_at(1))
        assert len(bucket.names()) == 3 + 1, index
    assert outcomes == {(True, 1), (False, 2)}


def save_in_parts(url, step):
    objects._PART_BYTES = 5 << 20
    save_training_state(url, {"head": large_head(step), "step": step})


@pytest.mark.parametrize("old", [None, 1])
def test_a_kill_at_any_write_leaves_the_old_or_the_new_and_is_cleared_later(bucket, old):
    outcomes, has_left_parts = set(), False
    for index in itertools.count():
        url = f"{bucket.url}/run{index}"
        if old:
            save_training_state(url, {"head": large_head(old), "step": old})
        job = bucket.environment, save_in_parts, url, 2
        victim = CONTEXT.Process(target=with_environment, args=job)

        def kill(writes, victim, request, index=index):
            if request.is_write and next(writes) == index:
                os.kill(victim.pid, signal.SIGKILL)
                return DENIED

        with bucket.failing(partial(kill, itertools.count(), victim)):
            victim.start()
            victim.join()
        if victim.exitcode == 0:
            break
        assert victim.exitcode == -signal.SIGKILL
        has_left_parts |= bool(bucket.unfinished_uploads())
        head = large_head(0)
        values = load_training_state(url, {"head": head}, missing_ok=True)
        outcomes.add(values and values["step"])
        assert head.weight.unique().tolist() == [values["step"] if values else 0]
        save_training_state(url, state_at(3))
        assert len([name for name in bucket.names() if name.startswith(f"run{index}/")]) == 3
        assert not bucket.unfinished_uploads()
    assert outcomes == {old, 2}
    assert has_left_parts


def test_of_two_jobs_that_write_at_once_the_later_wins_and_the_other_is_told(bucket, tmp_path):
    url = f"{bucket.url}/run"
    save_training_state(tmp_path, state_at(1))
    interrupt = once(lambda: save_training_state(url, state_at(2)))
    with pytest.raises(FileExistsError, match="Another job has begun to write"):
        convert(tmp_path, url, progress=interrupt)
    assert step_at(url) == 2
    assert len(bucket.names()) == 3


def test_a_save_in_the_middle_of_a_read_gives_one_whole_save(bucket, tmp_path):
    url = f"{bucket.url}/run"
    save_training_state(url, {"head": large_head(1)})
    interrupt = once(lambda: save_training_state(url, {"head": large_head(2)}))
    convert(url, tmp_path / "copy", world_size=3, progress=interrupt)
    assert load_own_classes(tmp_path / "copy") == [2]


def test_damage_in_a_bucket_is_found(bucket):
    url = f"{bucket.url}/run"
    save_training_state(url, state_at(1))
    (shard,) = (name for name in bucket.names() if "head0" in name)
    bucket.put(shard, bucket.get(shard)[:-1] + b"\0")
    assert "is corrupt" in verify(url).problems[0]
    with pytest.raises(PyshardError, match="is corrupt"):
        step_at(url)


def save_apart(url):
    with pytest.raises(PyshardError, match="not the folder that rank 0 writes to"):
        save_training_state(f"{url}/{dist.get_rank()}", state_at(1))


def test_ranks_that_name_different_folders_are_told(bucket):
    run_ranks(2, with_environment, bucket.environment, save_apart, bucket.url)
    assert bucket.names() == []


def test_a_user_who_may_not_delete_can_still_save(bucket):
    url = f"{bucket.url}/run"
    save_training_state(url, state_at(1))
    no_deleting = bucket.failing(lambda request: request.method == "DELETE" and DENIED)
    with no_deleting, pytest.warns(PyshardWarning, match="no longer needed may be left"):
        save_training_state(url, state_at(2))
    assert step_at(url) == 2
    assert pyshard.verify(url).ok
