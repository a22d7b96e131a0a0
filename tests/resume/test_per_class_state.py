"""Whatever a head keeps for each class is declared, and follows the classes."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import pyshard
from pyshard import (
    PartialFC,
    PyshardError,
    PyshardWarning,
    load_training_state,
    optim,
    save_training_state,
)
from tests.ranks import run_ranks


class Counting(PartialFC):
    def __init__(self, num_classes=30):
        super().__init__(4, num_classes)
        self.register_class_buffer("seen", torch.zeros(len(self.weight), dtype=torch.int64))
        self.register_class_buffer("is_hard", torch.zeros(len(self.weight), 2, dtype=torch.bool))


def save_counts(path):
    head = Counting()
    head.seen[:] = torch.tensor(head.partition.range(head.rank)) + 2**40
    head.is_hard[:, 1] = head.seen % 3 == 0
    save_training_state(path, {"head": head})


def load_counts(path):
    load_training_state(path, {"head": (head := Counting())})
    return (head.seen - 2**40).tolist(), head.is_hard[:, 1].tolist()


def test_a_subclasss_buffers_are_resharded_remapped_and_verified(tmp_path):
    run_ranks(2, save_counts, tmp_path / "run")
    pyshard.remap(tmp_path / "run", tmp_path / "reversed", range(29, -1, -1))
    for folder, classes in (("run", range(30)), ("reversed", range(29, -1, -1))):
        ranks = run_ranks(3, load_counts, tmp_path / folder)
        assert [count for counts, _ in ranks for count in counts] == list(classes)
        assert [flag for _, flags in ranks for flag in flags] == [
            (2**40 + each) % 3 == 0 for each in classes
        ]
    assert pyshard.verify(tmp_path / "run").ok
    report = pyshard.verify(tmp_path / "run", tmp_path / "reversed")
    assert "The buffer.seen differs, first in class 0." in report.problems
    with pytest.warns(PyshardWarning, match=r"left out: seen, is_hard"):
        load_training_state(tmp_path / "run", {"head": PartialFC(4, 30)})


def declare(path):
    def build():
        head = PartialFC(16, 32)  # A shard is as long as an embedding.
        head.register_buffer("mean", torch.zeros(16))
        return head

    for call in (save_training_state, partial(load_training_state, missing_ok=True)):
        with pytest.raises(PyshardError, match=r"register_class_buffer.*mark_shared\('mean'\)"):
            call(path, {"head": build()})
    with pytest.raises(PyshardError, match="register_class_buffer"):
        pyshard.dcp_state_dict(build())
    heads = build(), build()
    for head in heads:
        head.mark_shared("mean")
        head.register_class_buffer("seen", torch.zeros(16, 2, 3))
    heads[0].mean += 5
    heads[0].seen += heads[0].rank + 1
    # DDP broadcasts rank 0's buffers when it wraps a module.
    model = nn.ModuleDict({"backbone": nn.Linear(2, 2), "head": heads[0]})
    nn.parallel.DistributedDataParallel(pyshard.exclude_from_ddp(model))
    save_training_state(path, {"head": heads[0]})
    load_training_state(path, {"head": heads[1]})
    dcp.save(pyshard.dcp_state_dict(heads[1]), checkpoint_id=path / "dcp")
    return heads[1].mean.unique().tolist(), heads[1].seen.unique().tolist()


def test_a_buffer_as_long_as_a_shard_has_to_be_declared(tmp_path):
    assert run_ranks(2, declare, tmp_path) == [([5], [1]), ([5], [2])]
    seen = pyshard.open_checkpoint(tmp_path / "dcp").read("buffer.seen")
    assert seen[:, 0, 0].tolist() == [1] * 16 + [2] * 16


def test_a_buffer_that_one_process_saved_undeclared_is_asked_about_and_can_be_split(tmp_path):
    head = PartialFC(4, 30)
    head.register_buffer("seen", torch.arange(30) + 2**40)
    head.register_buffer("is_hard", torch.zeros(30, 2, dtype=torch.bool))
    save_training_state(tmp_path / "run", {"head": head})
    with pytest.raises(PyshardError, match=r"seen \[30\], is_hard"):
        pyshard.remap(tmp_path / "run", tmp_path / "reversed", range(29, -1, -1))
    source = pyshard.open_checkpoint(tmp_path / "run", per_class=["seen", "is_hard"])
    pyshard.remap(source, tmp_path / "reversed", range(29, -1, -1))
    assert load_counts(tmp_path / "reversed")[0] == list(range(29, -1, -1))
    assert run_ranks(2, load_counts, tmp_path / "run")[1][0] == list(range(15, 30))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(29), "each of this rank's 30 classes"),
        ([0] * 30, "must be a tensor"),
        (nn.Parameter(torch.zeros(30)), "only the centres can be trained"),
    ],
)
def test_what_cannot_be_a_class_buffer_is_refused(tensor, message):
    with pytest.raises(PyshardError, match=message):
        PartialFC(4, 30).register_class_buffer("seen", tensor)


def test_a_second_optimizer_of_the_centres_is_refused(tmp_path):
    head = PartialFC(4, 30)
    state = {"head": head, "a": optim.AdamW([head.weight]), "b": optim.AdamW([head.weight])}
    with pytest.raises(PyshardError, match="'a', 'b' all train the head"):
        save_training_state(tmp_path, state)
