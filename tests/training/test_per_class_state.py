"""Whatever a head keeps for each class follows the classes, or is named."""

import pytest
import torch
from torch import nn

import pyshard
from pyshard import PartialFC, PyshardWarning, load_training_state, optim, save_training_state
from tests.ranks import run_ranks, warns_once


class Counting(PartialFC):
    def __init__(self, num_classes=30):
        super().__init__(4, num_classes)
        self.register_buffer("seen", torch.zeros(len(self.weight), dtype=torch.int64))
        self.margin.register_buffer("is_hard", torch.zeros(len(self.weight), 2, dtype=torch.bool))


def save_counts(path):
    head = Counting()
    head.seen[:] = torch.tensor(head.partition.range(head.rank)) + 2**40
    head.margin.is_hard[:, 1] = head.seen % 3 == 0
    save_training_state(path, {"head": head})


def load_counts(path):
    load_training_state(path, {"head": (head := Counting())})
    return (head.seen - 2**40).tolist(), head.margin.is_hard[:, 1].tolist()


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
    with pytest.warns(PyshardWarning, match=r"left out: buffer\.seen, buffer\.margin\.is_hard"):
        load_training_state(tmp_path / "run", {"head": PartialFC(4, 30)})


def save_a_bias(path):
    def build():
        head = PartialFC(4, 30)
        head.offset = nn.Parameter(torch.zeros(len(head.weight)))
        return {"head": head, "optimizer": torch.optim.SGD(head.parameters(), 1, momentum=0.9)}

    saved, loaded = build(), build()
    head = saved["head"]
    head.offset.grad = -torch.tensor(head.partition.range(head.rank), dtype=torch.float32)
    head.weight.grad = torch.ones_like(head.weight)
    saved["optimizer"].step()
    with warns_once(r"keeps for head\.offset is not saved"):
        save_training_state(path, saved)
    load_training_state(path, loaded)
    return loaded["head"].offset.tolist(), loaded["head"].offset in loaded["optimizer"].state


def test_no_rank_gets_rank_0s_momentum_for_another_parameter(tmp_path):
    expected = [(list(range(15)), False), (list(range(15, 30)), False)]
    assert run_ranks(2, save_a_bias, tmp_path) == expected


def test_a_second_optimizer_of_the_centres_is_named(tmp_path):
    head = PartialFC(4, 30)
    state = {"head": head, "a": optim.AdamW([head.weight]), "b": optim.AdamW([head.weight])}
    head.weight.grad = torch.ones_like(head.weight)
    state["a"].step(), state["b"].step()
    with pytest.warns(PyshardWarning, match="the second, 'b', keeps for its classes is not saved"):
        save_training_state(tmp_path, state)


def test_nameless_shards_are_not_absent_but_other_numbered_files_are(tmp_path):
    state = {"head": PartialFC(4, 30)}
    for number in range(2):
        torch.save(torch.ones(7, 9), tmp_path / f"{number}.pt")
    assert load_training_state(tmp_path, state, missing_ok=True) is None
    for number in range(2):
        torch.save(torch.ones(15, 4), tmp_path / f"{number}.pt")
    with pytest.raises(pyshard.PyshardError, match="class_axis"):
        load_training_state(tmp_path, state, missing_ok=True)
