"""A shard is never taken for another rank's, or for the whole head."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing import assert_close

import pyshard
from pyshard import AdaFace, PartialFC, PyshardError, compat, dcp_state_dict, optim
from pyshard.training.head import resumable_state
from tests.notices import GUESSED_SETTINGS, LACKING, allow
from tests.ranks import run_ranks
from tests.training.reference import batch


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = nn.Linear(8, 8), head

    def forward(self, x, labels):
        return self.head(self.backbone(x), labels)


def ours(seed=0, classes=100):
    return PartialFC(8, classes, margin=AdaFace(), sample_rate=0.5, seed=seed)


def insightfaces(seed=0, classes=100):
    torch.manual_seed(seed)
    return compat.PartialFC_V2(compat.CombinedMarginLoss(64, 1, 0.5, 0), 8, classes)


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def through_a_new_dict(state):
    return through_torch({key: value.cpu().clone() for key, value in state.items()})


def of_rank_0(value):
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def load_states():
    routes = [(ours, through_torch), (ours, through_safetensors), (ours, through_a_new_dict)]
    for build, route in [*routes, (insightfaces, through_torch)]:
        saved = Model(build())
        saved(*batch(4, 8, 100))
        own = route(saved.state_dict())
        assert {type(value) for value in own.values()} == {torch.Tensor}
        foreign = of_rank_0(own)
        for options in ({}, {"strict": False}, {"assign": True}):
            fresh = Model(build(seed=1))
            if dist.get_rank() == 1:
                with pytest.raises(PyshardError, match=r"0 to 49 of 100, .* 1 holds classes 50 to"):
                    fresh.load_state_dict(foreign, **options)
                assert_close(resumable_state(fresh.head), resumable_state(build(seed=1)))
            assert fresh.load_state_dict(own, **options) == ([], [])
            assert torch.equal(fresh.head.weight, saved.head.weight)
            fresh(*batch(4, 8, 100))
    return list(ours().state_dict()), list(insightfaces().state_dict())


def test_each_rank_loads_its_own_state_and_no_other():
    keys = ["weight", "draw", "_shard", "margin.batch_mean", "margin.batch_std"], ["weight"]
    assert run_ranks(2, load_states) == [keys] * 2


def load_other_states():
    head, rank = ours(), dist.get_rank()
    rows = torch.randn(100, 8, generator=torch.Generator().manual_seed(0))
    own = rows[50 * rank :][:50]

    released = {"weight": own, "draw": torch.tensor(7)} | AdaFace().state_dict(prefix="margin.")
    head.load_state_dict(released)
    assert (head.draw, head.weight.tolist()) == (7, own.tolist())
    head(*batch(4, 8, 100))

    # Nothing says whose these are, but two ranks cannot both be right.
    for mend in (head.reset_parameters, lambda: head.load_state_dict(released)):
        head.load_state_dict(of_rank_0(released))
        for _ in range(2):
            with pytest.raises(PyshardError, match="Ranks 0 and 1 have loaded the same centres"):
                head(*batch(4, 8, 100))
        mend()
        assert head(*batch(4, 8, 100)).isfinite()

    # Ranks that began alike, and have each trained one class since.
    alike = rows[:50].clone()
    alike[20 + rank] += 1
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        other = ours().to(dtype)
        other.load_state_dict(released | {"weight": alike})
        assert other(*batch(4, 8, 100)).isfinite()

    # A script has resharded the weight, and kept the rest.
    resharded = through_torch(ours(classes=60).state_dict())
    resharded["weight"] = own
    head.load_state_dict(resharded)

    # Other classes, and the margin's statistics alone.
    partial = ours(classes=60).state_dict()
    del partial["weight"]
    assert head.load_state_dict(partial, strict=False) == (["weight"], [])

    for state in (copy.deepcopy(ours(3).state_dict()), ours(3).state_dict(keep_vars=True)):
        head.load_state_dict(state, assign=True)
        assert type(head.weight) is nn.Parameter
        assert torch.equal(head.weight, ours(3).weight)
    assert type(resumable_state(head)["weight"]) is torch.Tensor
    assert set(resumable_state(head)) == set(released)
    return head.state_dict()


def test_states_with_no_record_or_a_stale_one_load_and_a_shard_is_no_whole_head():
    shard, _ = run_ranks(2, load_other_states)
    whole = ours(classes=50)
    assert list(whole.state_dict()) == ["weight", "draw", "margin.batch_mean", "margin.batch_std"]
    with pytest.raises(RuntimeError, match=r"0 to 49 of 100, but .* 0 to 49 of 50"):
        whole.load_state_dict(shard)


def use_dcp(path):
    def refused(call, state, **options):
        options = options or {"checkpoint_id": path / "refused"}
        with pytest.raises((PyshardError, dcp.CheckpointException), match="dcp_state_dict"):
            call(state, **options)

    for build, kind in ((ours, optim.SGD), (insightfaces, torch.optim.SGD)):
        model = Model(build())
        optimizer = kind(model.parameters(), lr=0.1, momentum=0.9)
        model(*batch(4, 8, 100)).backward()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        for state in (model, weights, moments, optimizer, copy.deepcopy(model.state_dict())):
            refused(dcp.save, {"state": state})
            refused(dcp.async_save, {"state": state})
            writer = dcp.FileSystemWriter(path / "refused")
            refused(dcp.async_save, {"state": state}, storage_writer=writer)
        refused(dcp.save, dict(model.named_parameters()))

        # The remedy.
        rest = {key: value for key, value in weights.items() if not key.startswith("head.")}
        state = {"model": rest, "head": dcp_state_dict(model.head, optimizer)}
        dcp.save(state, checkpoint_id=path / build.__name__)
        fresh = build(seed=1)
        refused(dcp.load, {"head": fresh}, checkpoint_id=path / build.__name__)
        clone = kind(Model(fresh).parameters(), lr=0.1, momentum=0.9)
        dcp.load({"head": dcp_state_dict(fresh, clone)}, checkpoint_id=path / build.__name__)
        assert torch.equal(fresh.weight, model.head.weight)
        momentum = optimizer.state[model.head.weight]["momentum_buffer"]
        assert torch.equal(clone.state[fresh.weight]["momentum_buffer"], momentum)

        for state in (through_torch(optimizer.state_dict()), copy.deepcopy(optimizer.state_dict())):
            clone.load_state_dict(state)
            assert torch.equal(clone.state[fresh.weight]["momentum_buffer"], momentum)
            fresh(*batch(4, 8, 100)).backward()
            clone.step()


def test_dcp_is_refused_a_shard_before_it_writes(tmp_path):
    run_ranks(2, use_dcp, tmp_path)
    assert list(tmp_path.glob("refused/*")) == []


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_takes_a_whole_head(tmp_path):
    saved, fresh = Model(ours()), Model(ours(seed=1))
    saved(*batch(4, 8, 100))
    dcp.save({"model": get_model_state_dict(saved)}, checkpoint_id=tmp_path)
    dcp.load({"model": fresh}, checkpoint_id=tmp_path)
    assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


def use_fsdp():
    mesh, cpu = dist.init_device_mesh("cpu", (2,)), torch.device("cpu")
    for wrap in (
        lambda model: fully_shard(model, mesh=mesh),
        lambda model: fully_shard(model.head, mesh=mesh),
        lambda model: FullyShardedDataParallel(model, device_id=cpu),
        lambda model: FullyShardedDataParallel(model, device_id=cpu, use_orig_params=True),
    ):
        with pytest.raises(PyshardError, match="ignored_params"):
            wrap(Model(ours()))

    plain, second, first = (Model(ours()) for _ in range(3))
    fully_shard(second, mesh=mesh, ignored_params=set(second.head.parameters()))
    first = FullyShardedDataParallel(first, device_id=cpu, ignored_states=[first.head])
    for model in (plain, second, first):
        model(*batch(4, 8, 100, dist.get_rank())).backward()
        assert_close(model.head.weight.grad.dense(), plain.head.weight.grad.dense())


def test_fsdp_is_refused_a_head_and_works_around_one():
    run_ranks(2, use_fsdp)


def use_in_a_group(early_head, early_sampler):
    x, labels = batch(4, 8, 100)
    with pytest.raises(PyshardError, match=r"head was built for one process.*init_process_group"):
        early_head(x, labels)
    with pytest.raises(PyshardError, match="sampler was built for one process"):
        iter(early_sampler)

    pickled = pickle.loads(of_rank_0(pickle.dumps(ours())))
    if dist.get_rank() == 1:
        with pytest.raises(PyshardError, match="built for rank 0 of 2, but this is rank 1 of 2"):
            pickled(x, labels)

    alone, _ = dist.new_subgroups(1)
    head = PartialFC(8, 100, group=alone)
    assert torch.equal(through_torch(dict(head.named_parameters()))["weight"], head.weight)
    return head(x, labels).item()


def test_a_head_or_sampler_built_for_other_processes_is_refused():
    head = PartialFC(8, 100)
    losses = run_ranks(2, use_in_a_group, head, pyshard.ElasticBatchSampler(20, 4))
    assert losses == pytest.approx([head(*batch(4, 8, 100)).item()] * 2)


def save_as_insightface(path, build=insightfaces):
    head = build()
    state = {"state_dict_softmax_fc": head.state_dict()}
    torch.save(state, path / f"checkpoint_gpu_{dist.get_rank()}.pt")


@allow(GUESSED_SETTINGS, LACKING)
def test_compats_files_are_read_and_converted(tmp_path):
    (source := tmp_path / "source").mkdir()
    run_ranks(2, save_as_insightface, source)
    pyshard.convert(source, tmp_path / "one", world_size=1)
    head = insightfaces(seed=1)
    saved = torch.load(tmp_path / "one" / "checkpoint_gpu_0.pt")
    head.load_state_dict(saved["state_dict_softmax_fc"])
    assert torch.equal(head.weight, insightfaces().weight)


def load_as_insightface(path, build):
    head = build(seed=1)
    saved = torch.load(path / f"checkpoint_gpu_{dist.get_rank()}.pt")
    head.load_state_dict(saved["state_dict_softmax_fc"])
    pyshard.load_training_state(path.with_name("source"), {"head": build(seed=1)})
    return torch.equal(head.weight, build().weight)


@allow(GUESSED_SETTINGS, LACKING)
@pytest.mark.parametrize("build", [ours, insightfaces])
def test_converting_does_not_give_rank_0s_record_to_every_rank(tmp_path, build):
    (source := tmp_path / "source").mkdir()
    run_ranks(2, save_as_insightface, source, build)
    pyshard.convert(source, tmp_path / "out", world_size=2)
    assert run_ranks(2, load_as_insightface, tmp_path / "out", build) == [True, True]
