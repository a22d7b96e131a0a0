"""A tensor that is as long as the classes or a shard has to be declared per class, or shared."""

from itertools import chain

import pytest
import torch
import torch.distributed.checkpoint as dcp
from numpy.testing import assert_equal
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from pyshard import (
    PartialFC,
    PyshardError,
    PyshardWarning,
    convert,
    dcp_state_dict,
    merge,
    open_checkpoint,
    optim,
    remap,
)
from tests.checkpoint.cases import tensors
from tests.checkpoint.forks import GROUPS, centres, load_ranks, network, stepped, write_fork
from tests.notices import ANY, LACKING, allow
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


def add_buffers(saved, backbone, weight, rows):
    saved["state_dict_softmax_fc"] |= {
        "times_seen": rows + 2**40,
        "is_noisy": rows % 3 == 0,
        "queue": rows.float()[:, None, None].expand(-1, 2, 3).clone(),
        "batch_mean": torch.ones(1),
    }


BUFFERS = ("times_seen", "is_noisy", "queue")


def reversal(classes):
    return list(range(classes))[::-1]


@pytest.mark.parametrize("classes", [100, 103])
@pytest.mark.parametrize("through", ["arcface-torch", "pyshard", "dcp"])
@allow("head's buffers are left out")
def test_a_heads_buffers_are_resharded(tmp_path, classes, through):
    old = open_checkpoint(
        write_fork(tmp_path / "old", classes, change=add_buffers), per_class=BUFFERS
    )
    convert(old, tmp_path / "between", format=through, world_size=3, dtype="float16")
    # arcface_torch's files have no place to record the declaration.
    declared = BUFFERS if through == "arcface-torch" else ()
    between = open_checkpoint(tmp_path / "between", per_class=declared)
    assert_equal(between.read("buffer.times_seen"), torch.arange(classes).numpy() + 2**40)
    if through == "dcp":
        return
    convert(between, tmp_path / "new", format="arcface-torch", world_size=2)
    start = 0
    for saved in load_ranks(tmp_path / "new"):
        layer = saved["state_dict_softmax_fc"]
        rows = torch.arange(start, start := start + len(layer.pop("weight")))
        expected = {"state_dict_softmax_fc": {}}
        add_buffers(expected, None, None, rows)
        torch.testing.assert_close(dict(layer), expected["state_dict_softmax_fc"], rtol=0, atol=0)


@allow(ANY)
def test_a_buffer_is_merged_or_named_where_it_has_no_place(tmp_path):
    old = open_checkpoint(write_fork(tmp_path / "old", change=add_buffers), per_class=BUFFERS)
    merge(old, tmp_path / "head.npz")
    assert_equal(tensors(tmp_path / "head.npz"), tensors(old))
    with pytest.warns(PyshardWarning, match=r"no place for .*buffer\.times_seen"):
        convert(old, tmp_path / "new", format="plsc")


def test_the_buffers_in_a_heads_own_file_are_resharded(tmp_path):
    (tmp_path / "old").mkdir()
    for rank, rows in enumerate(torch.arange(30).split(10)):
        layer = {"weight": centres(30)[rows], "seen": rows, "scale": torch.tensor(64.0)}
        torch.save(layer, tmp_path / "old" / f"softmax_fc_gpu_{rank}.pt")
    convert(open_checkpoint(tmp_path / "old", per_class="seen"), tmp_path / "new", world_size=2)
    last = torch.load(tmp_path / "new" / "softmax_fc_gpu_1.pt")
    assert (last["seen"].tolist(), last["scale"]) == (list(range(15, 30)), 64)


@pytest.mark.parametrize("hidden", [12, 25])
@pytest.mark.parametrize("is_listed", [False, True])
def test_the_centres_own_optimizer_is_remapped(tmp_path, hidden, is_listed):
    def change(saved, backbone, weight, rows):
        both = [stepped([group]).state_dict() for group in ([*backbone.parameters()], [weight])]
        saved["state_optimizer"] = both
        if not is_listed:
            saved["state_optimizer"], saved["centre_optimizer"] = both

    old = write_fork(tmp_path / "old", hidden=hidden, change=change)
    assert_equal(tensors(old)["momentum"], 2 * centres(100).numpy())
    shared = "state_optimizer.0.*"  # A layer as wide as a shard has state there.
    remap(open_checkpoint(old, shared=shared), tmp_path / "ours", reversal(100), format="pyshard")
    convert(
        open_checkpoint(tmp_path / "ours", shared=shared),
        tmp_path / "new",
        format="arcface-torch",
        world_size=2,
    )
    for saved, rows in zip(
        load_ranks(tmp_path / "new"), centres(100).flip(0).split(50), strict=True
    ):
        assert saved.keys() == load_ranks(old)[0].keys()
        own = saved["state_optimizer"][1] if is_listed else saved["centre_optimizer"]
        assert torch.equal(own["state"][0]["momentum_buffer"], 2 * rows)


def test_a_second_optimizer_and_an_average_of_the_centres_follow_them(tmp_path):
    def change(saved, backbone, weight, rows):
        saved["second"] = stepped([[weight]], torch.optim.Adam).state_dict()
        saved["ema"] = {"backbone": backbone.state_dict(), "centres": 3 * weight.detach()}

    old = write_fork(tmp_path / "old", change=change)
    source = open_checkpoint(old, per_class=["second.*", "ema.centres"])
    remap(source, tmp_path / "new", reversal(100), world_size=1)
    (saved,), expected = load_ranks(tmp_path / "new"), centres(100).flip(0)
    assert torch.equal(saved["ema"]["centres"], 3 * expected)
    torch.testing.assert_close(saved["second"]["state"][0]["exp_avg"], 0.2 * expected)


STRAYS = {
    "counts": lambda saved: saved.update(counts=torch.ones(25)),
    "stats.prior": lambda saved: saved.update(stats={"prior": torch.ones(100).numpy()}),
    "margins": lambda saved: saved["state_dict_softmax_fc"].update(margins=torch.ones(100)),
    "model.aux.weight": lambda saved: saved["state_dict_backbone"].update(
        {"aux.weight": torch.ones(100, 8)}
    ),
}
OPERATIONS = {
    "reshard": lambda old, new: convert(old, new, world_size=2),
    "convert": lambda old, new: convert(old, new, format="pyshard"),
    "remap": lambda old, new: remap(old, new, reversal(100)),
    "merge": lambda old, new: merge(old, new.with_suffix(".pt")),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("stray", STRAYS)
def test_what_would_be_left_behind_has_to_be_declared(tmp_path, stray, operation):
    old = write_fork(tmp_path / "old", hidden=25, change=lambda saved, *_: STRAYS[stray](saved))
    # A tensor for all the classes stays right for as long as they stay the same.
    if operation == "remap" or stray == "counts":
        with pytest.raises(PyshardError, match=rf"class: {stray} \[[\d, ]+\]\. .*--shared"):
            OPERATIONS[operation](old, tmp_path / "new")
        assert [path.name for path in tmp_path.iterdir()] == ["old"]
        convert(old, tmp_path / "copy")  # Nothing changes, so nothing is asked.
        old = open_checkpoint(old, shared=stray)
    OPERATIONS[operation](old, tmp_path / "new")


def test_the_commands_take_the_declarations(run, tmp_path):
    def change(saved, backbone, weight, rows):
        saved |= {"counts": rows, "noise": torch.ones(25)}

    write_fork(tmp_path / "old", change=change)
    assert run("reshard old new --world-size 2 --per-class counts")[0] == 1
    assert run("reshard old new --world-size 2 --per-class counts --shared noi*")[0] == 0
    last = load_ranks(tmp_path / "new")[1]
    assert (last["counts"].tolist(), len(last["noise"])) == (list(range(50, 100)), 25)


def test_a_declared_tensor_that_cannot_be_moved_is_refused(tmp_path):
    old = write_fork(tmp_path / "old")
    torch.save({**network().state_dict(), "prior": torch.ones(100)}, old / "model.pt")
    with pytest.raises(PyshardError, match=r"cannot move model\.pt\.prior"):
        remap(open_checkpoint(old, per_class="*prior"), tmp_path / "new", reversal(100))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("hidden", [25, 100])
def test_a_backbone_as_wide_as_a_shard_raises_no_alarm(tmp_path, operation, hidden):
    def change(saved, backbone, weight, rows):
        saved["ema"] = network(hidden, seed=1).state_dict()

    old = write_fork(tmp_path / "old", hidden=hidden, change=change)
    torch.save(network(hidden).state_dict(), old / "model.pt")
    if (operation, hidden) == ("remap", 100):  # Such a layer could be a second classifier.
        old = open_checkpoint(old, shared="model.*")
    OPERATIONS[operation](old, tmp_path / "new")


def dcp_state(model, optimizer, style):
    if style == "by index":
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    options = StateDictOptions(flatten_optimizer_state_dict=style == "flattened")
    parts = get_state_dict(model, optimizer, options=options)
    return dict(zip(("model", "optimizer"), parts, strict=True))


@pytest.mark.parametrize("style", ["by name", "flattened", "by index"])
@pytest.mark.parametrize("groups", ["head last", "head first", "one group"])
@pytest.mark.parametrize("hidden", [12, 30])
def test_dcp_momentum_follows_its_classes(tmp_path, style, groups, hidden):
    head = nn.Linear(8, 30, bias=hidden == 12)
    head.register_buffer("seen", torch.arange(30.0))
    model = nn.ModuleDict({"backbone": network(hidden), "head": head})
    parameters = GROUPS[groups]([*model.backbone.parameters()], [*head.parameters()])
    optimizer = stepped(parameters)
    dcp.save(dcp_state(model, optimizer, style), checkpoint_id=tmp_path / "old")
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    expected |= {name: value.flip(0) for name, value in expected.items() if "head" in name}

    per_class = ["seen"]
    if style == "by index":  # An index does not say whose state it is.
        places = {id(each): n for n, each in enumerate(chain(*parameters))}
        own = head.parameters() if hidden == 30 else [head.bias]
        per_class += [f"optimizer.state.{places[id(each)]}.*" for each in own]
        with pytest.raises(PyshardError, match="--per-class"):
            remap(
                open_checkpoint(tmp_path / "old", per_class="seen"), tmp_path / "new", reversal(30)
            )
    shared = ["model.*", "*optimizer.*"] if hidden == 30 else []
    old = open_checkpoint(tmp_path / "old", per_class=per_class, shared=shared)
    remap(old, tmp_path / "new", reversal(30), world_size=3)
    dcp.load(dcp_state(model, optimizer, style), checkpoint_id=tmp_path / "new")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    for parameter in model.parameters():
        assert torch.equal(optimizer.state[parameter]["momentum_buffer"], 2 * parameter)


@allow(LACKING, "no place for these")
@pytest.mark.parametrize("style", ["flattened", "by index"])
def test_the_step_and_settings_come_with_dcp_state(tmp_path, style):
    model = nn.ModuleDict({"backbone": network(), "head": nn.Linear(8, 30, bias=False)})
    optimizer = stepped([[*model.backbone.parameters()], [model.head.weight]], torch.optim.AdamW)
    optimizer.param_groups[1]["lr"] = 0.25
    dcp.save(dcp_state(model, optimizer, style), checkpoint_id=tmp_path / "old")
    convert(tmp_path / "old", tmp_path / "new", format="arcface-torch")
    saved = load_ranks(tmp_path / "new")[0]["state_optimizer"]
    group = saved["param_groups"][1]
    assert group["lr"] == 0.25
    expected = optimizer.state[model.head.weight]
    torch.testing.assert_close(saved["state"][group["params"][0]], expected, rtol=0, atol=0)


def test_dcp_state_that_may_be_a_second_heads_has_to_be_declared(tmp_path):
    heads = {name: nn.Linear(8, 30, bias=False) for name in ("first", "second")}
    model = nn.ModuleDict({"backbone": network(), **heads})
    groups = [[model.second.weight], [*model.backbone.parameters()], [model.first.weight]]
    dcp.save(dcp_state(model, stepped(groups), "by index"), checkpoint_id=tmp_path / "old")
    source = open_checkpoint(tmp_path / "old", head="first")
    assert list(source.tensors) == ["weight"]
    with pytest.raises(PyshardError, match=r"state\.0\.momentum_buffer.*state\.9\.momentum_buffer"):
        remap(source, tmp_path / "new", reversal(30))


LAYOUTS = {
    "alone": lambda head, backbone: head,
    "beside": lambda head, backbone: {"pfc": head, "backbone": backbone},
    "nested": lambda head, backbone: {"state": {"fc": head, "net": backbone}},
    "as the model": lambda head, backbone: {"model": head, "trunk": backbone},
}


def save_our_head(folder):
    head = PartialFC(8, 31)
    optimizer = optim.SGD([head.weight], lr=0.1, momentum=0.9)
    head(torch.ones(2, 8), torch.tensor([0, 30])).backward()
    optimizer.step()
    for name, lay_out in LAYOUTS.items():
        state = lay_out(dcp_state_dict(head, optimizer), network().state_dict())
        dcp.save(state, checkpoint_id=folder / name)
    return head.weight.detach().clone(), optimizer.state[head.weight]["momentum_buffer"].clone()


@pytest.mark.parametrize("ranks", [1, 2])
def test_our_own_dcp_folder_needs_no_key(tmp_path, ranks):
    weights, momenta = zip(*run_ranks(ranks, save_our_head, tmp_path), strict=True)
    expected = {"weight": torch.cat(weights).numpy(), "momentum": torch.cat(momenta).numpy()}
    for name in LAYOUTS:
        assert_equal(tensors(tmp_path / name), expected)


def test_a_dcp_error_lists_the_likeliest_key_first(tmp_path):
    state = {f"layer{n}.weight": torch.zeros(8, 8) for n in range(12)} | {"out.w": centres(30)}
    dcp.save(state, checkpoint_id=tmp_path)
    with pytest.raises(PyshardError, match=r"is the head: out\.w, layer0"):
        open_checkpoint(tmp_path)
