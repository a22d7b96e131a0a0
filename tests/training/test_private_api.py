"""What we rely on in torch and Paddle, though they do not promise it."""

import ast
import importlib
import inspect
import pickle
import re
import subprocess
import sys
from collections import OrderedDict
from datetime import timedelta
from pathlib import Path

import paddle
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import pyshard
from pyshard import private_api as neutral
from pyshard.private_api import COMPILED_CHILD
from pyshard.training import private_api
from pyshard.warn_once import default_store
from tests.ranks import run_ranks

PACKAGE = Path(pyshard.__file__).parent


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("private_api.py")), ids=lambda x: x.parent.name
)
def test_everything_in_the_module_has_a_test(path):
    module = ast.parse(path.read_text())
    functions = [node.name for node in module.body if isinstance(node, ast.FunctionDef)]
    files = [
        *Path(__file__).parents[1].rglob("test_private_*.py"),
        Path(__file__).parents[1] / "bench/test_timing.py",
    ]
    tests = "".join(file.read_text() for file in files)
    untested = [name for name in functions if not re.search(rf"\b{name}\(", tests)]
    assert [name for name in untested if not name.startswith("_")] == []


def test_callers_come_innermost_first():
    def inner():
        return [(module, frame.f_code.co_name) for module, frame in neutral.callers()]

    ours = [name for module, name in inner() if module == __name__ and name[0] != "<"]
    assert ours == ["inner", "test_callers_come_innermost_first"]


def test_norms_and_scaling_of_many_tensors():
    tensors = [torch.tensor([3.0, -4.0]), torch.ones(2, 2)]
    assert [float(norm) for norm in private_api.norms(tensors, 2)] == [5, 2]
    private_api.scale_all(tensors, torch.tensor(2.0))
    assert [float(norm) for norm in private_api.norms(tensors, 1)] == [14, 8]


def test_an_uncoalesced_tensor_gives_its_own_values():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], [3], check_invariants=True)
    private_api.sparse_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [6, 0, 0]


def test_a_subclass_without_storage_dispatches_and_is_not_forced_on_results():
    class Sevens(torch.Tensor):
        __torch_function__ = private_api.no_torch_function()

        @classmethod
        def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
            plain = private_api.map_instances(cls, lambda x: torch.full(x.shape, 7.0), args)
            return operator(*plain, **kwargs or {})

    sevens = private_api.tensor_without_storage(Sevens, (2,), like=torch.empty(0))
    joined = torch.cat([sevens, torch.ones(1)])
    assert (type(joined), joined.tolist()) == (torch.Tensor, [7, 7, 1])


def test_operators_describe_their_arguments():
    aten = torch.ops.aten
    expected = [("self", True), ("other", False), ("alpha", False)]
    assert private_api.arguments_of(aten.add_.Tensor) == expected
    assert private_api.arguments_of(aten.t.default) == [("self", True)]
    assert private_api.overload_of(aten.add.Tensor) == "Tensor"


def test_torchs_own_tools_call_the_operators_that_we_handle():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.add(operator.overloadpacket)
            return operator(*args, **kwargs or {})

    seen = set()
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight], foreach=True)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    with Recorder():
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_([weight], 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        weight.double()
    assert set(private_api.operators()) <= seen


def test_a_compiled_module_keeps_the_original_under_a_known_name():
    layer = nn.Linear(1, 1, bias=False)
    compiled = torch.compile(layer, backend="eager")
    assert private_api.compiled_module(compiled) is layer
    assert private_api.compiled_module(layer) is None
    assert list(compiled.state_dict()) == [f"{COMPILED_CHILD}.weight"]


def test_every_norm_with_running_statistics_is_known():
    layers = [nn.BatchNorm1d(1), nn.SyncBatchNorm(1), nn.InstanceNorm2d(1), nn.LayerNorm(1)]
    assert [private_api.keeps_statistics(layer) for layer in layers] == [True, True, True, False]


def test_hooks_are_listed_and_a_state_dict_hook_can_record_metadata():
    def record(module, state, prefix, metadata):
        metadata["note"] = "kept"

    layer = nn.BatchNorm1d(1)
    layer.register_forward_pre_hook(print)
    assert private_api.forward_pre_hooks(layer) == [print]
    private_api.add_state_dict_hook(layer, record)
    assert private_api.state_metadata(layer.state_dict()) == {"": {"version": 2, "note": "kept"}}


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_seen(kind):
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert private_api.has_hooks(module)
    assert not private_api.has_hooks(module)


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_grad_scaler_hands_over_its_findings_and_lightning_may_still_clip(is_on_gpu):
    from lightning.fabric.plugins.precision.amp import _optimizer_handles_unscaling

    class Spy(private_api.TakesFoundInf, torch.optim.SGD):
        def _is_on_gpu(self):
            return is_on_gpu

        def _unscale(self, scale):
            self.scale = scale

        def step(self):
            return self.found_inf.item(), self.scale.item()

    optimizer = Spy([weight := nn.Parameter(torch.ones(1))])
    scaler = torch.amp.GradScaler("cpu", 8)
    scaler.scale(weight * torch.inf).backward()
    assert scaler.step(optimizer) == ((1, 8) if is_on_gpu else None)
    assert not _optimizer_handles_unscaling(optimizer)


def gather_beside_a_subgroup():
    """Rank 1 is in one more group than rank 2, and rank 0 stays out."""
    dist.new_group([0, 1])
    group = dist.new_group([1, 2], timeout=timedelta(seconds=77))
    if dist.get_rank() == 0:
        return None
    gloo, rows = private_api.gloo_beside(group), torch.zeros(2, 1)
    gloo.allgather([list(rows)], [torch.tensor([float(dist.get_rank())])]).wait()
    return rows.tolist(), gloo.options._timeout.seconds


def test_a_groups_members_can_have_gloo_beside_it():
    assert run_ranks(3, gather_beside_a_subgroup) == [None, *[([[1], [2]], 77)] * 2]


def test_metadata_reaches_the_module_that_loads_it():
    seen = []
    layer = nn.Identity()
    layer.register_load_state_dict_pre_hook(lambda *arguments: seen.append(arguments[3]))
    state = OrderedDict()
    private_api.set_state_metadata(state, {"": {"version": 7}})
    layer.load_state_dict(state)
    assert seen == [{"version": 7}]


def test_a_step_can_leave_out_the_hooks():
    calls = []
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    with torch.no_grad():
        private_api.step_without_hooks(torch.optim.SGD, optimizer)
    assert (weight.item(), calls) == (0.75, [])


def test_a_subclass_can_be_treated_as_a_plain_tensor():
    class Special(torch.Tensor):
        pass

    special = torch.ones(1).as_subclass(Special)
    with private_api.subclasses_as_plain():
        assert type(special.detach()) is torch.Tensor
    assert type(special.detach()) is Special


def test_attributes_can_be_kept_out_of_a_pickle():
    weight = nn.Parameter(torch.ones(1))
    private_api.keep_out_of_pickles(weight, ["ours"])
    weight.ours, weight.theirs = 1, 2
    assert vars(pickle.loads(pickle.dumps(weight))) == {"theirs": 2}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_function_can_see_which_call_of_checkpoint_runs_it(reentrant):
    seen = []

    def function(x):
        seen.append((private_api.checkpoint_calls(), private_api.running_backward()))
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    for _ in range(2):
        x = checkpoint(function, x, use_reentrant=reentrant)
    function(x).backward()
    calls, backwards = zip(*seen, strict=True)
    (first,), (second,) = calls[0].running, calls[1].running
    assert first is not second
    assert calls[2:] == (([], None), ([], second), ([], first))
    assert [number is None for number in backwards] == [True, True, True, False, False]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_tensor_can_tell_that_dcp_is_using_it(tmp_path):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(private_api.is_called_by_dcp())
            with private_api.subclasses_as_plain():
                return func(*args, **kwargs or {})

    state = {"x": torch.ones(1).as_subclass(Watched)}
    state["x"].sum()
    assert seen == [False]
    for call in (dcp.save, dcp.load):
        seen.clear()
        call(state, checkpoint_id=tmp_path)
        assert any(seen)
    seen.clear()
    dcp.FileSystemWriter(tmp_path).stage(state)
    assert any(seen)


def shard_two_layers():
    layers = [nn.Linear(2, 2) for _ in range(3)]
    fully_shard(layers[0], mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    FullyShardedDataParallel(layers[1], device_id=torch.device("cpu"))
    return [private_api.is_sharded_by_torch(layer.weight) for layer in layers]


def test_the_weights_of_both_versions_of_fsdp_are_recognised():
    assert run_ranks(2, shard_two_layers) == [[True, True, False]] * 2


class Pair(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.shared = nn.Parameter(torch.full([1], value))
        self.own = nn.Parameter(torch.full([1], value))

    def forward(self):
        self.is_averaged = [each is self.shared for each in private_api.parameters_of_running_ddp()]
        return self.shared + self.own


def wrap_a_pair():
    pair = Pair(float(torch.distributed.get_rank()))
    private_api.hide_from_ddp(pair, ["own"])
    DistributedDataParallel(pair)()
    after = private_api.parameters_of_running_ddp()
    return pair.shared.item(), pair.own.item(), pair.is_averaged, after


def test_ddp_leaves_hidden_parameters_alone_and_shows_the_others_while_it_runs():
    assert run_ranks(2, wrap_a_pair) == [(0, 0, [True], []), (0, 1, [True], [])]


class Watchful(nn.Linear):
    def named_parameters(self, *args, **options):
        self.seen = private_api.parameters_of_new_ddp()
        return super().named_parameters(*args, **options)


def watch_ddp():
    DistributedDataParallel(nn.Sequential(layer := Watchful(1, 1, bias=False)))
    return [each is layer.weight for each in layer.seen], private_api.parameters_of_new_ddp()


def test_a_module_sees_what_ddps_constructor_will_overwrite():
    assert run_ranks(1, watch_ddp) == [([True], [])]


def test_an_operator_sees_which_clipping_calls_it():
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.update(private_api.calling_clippers())
            return operator(*args, **kwargs or {})

    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    with Watch():
        weight.grad.norm()
        assert not seen
        nn.utils.clip_grad_norm_(weight, 1)
    assert seen >= {"clip_grad_norm_", "_get_total_norm"}


def pass_a_note():
    store = default_store()
    if torch.distributed.get_rank() == 0:
        store.set("note", "hello")
    return store.get("note")


def test_the_ranks_share_the_default_store():
    assert run_ranks(2, pass_a_note) == [b"hello"] * 2


def test_a_sampler_can_see_how_many_batches_its_loader_has_delivered():
    class Batches:
        def __iter__(self):
            self.loader = private_api.calling_loader()
            yield from ([index] for index in range(5))

    batches = Batches()
    delivered = [batches.loader.delivered for _ in DataLoader(range(5), batch_sampler=batches)]
    assert delivered == [1, 2, 3, 4, 5]
    assert private_api.calling_loader() is None
    assert batches.loader.is_in_order


def test_thread_pools_close_last():
    script = """
from concurrent.futures import ThreadPoolExecutor
from pyshard import private_api
private_api.before_thread_pools_close(lambda: ThreadPoolExecutor().submit(print, "done").result())
"""
    assert subprocess.check_output([sys.executable, "-uc", script], text=True) == "done\n"


def test_the_frameworks_wrappers_are_where_they_were():
    for module, name, attribute in private_api.WRAPPERS:
        source = inspect.getsource(getattr(importlib.import_module(module), name))
        assert f"self.{attribute} = " in source or f"def {attribute}(" in source
    layer = nn.Linear(1, 1)
    assert private_api.without_wrappers(nn.DataParallel(torch.compile(layer))) is layer


def test_lightning_and_accelerate_are_found_among_the_callers(tmp_path):
    from accelerate.data_loader import prepare_data_loader
    from lightning import Callback, Fabric, LightningModule, Trainer

    class Module(LightningModule):
        training_step = configure_optimizers = train_dataloader = lambda self: None

    class Watch(Callback):
        def setup(self, trainer, *_, **__):
            assert private_api.calling_trainer() is trainer
            raise LookupError(private_api.requested_checkpoint())

        def state_dict(self):
            raise LookupError(private_api.calling_saver())

    assert private_api.is_lightning_imported()
    assert (private_api.calling_trainer(), private_api.calling_saver()) == (None, None)
    options = {"accelerator": "cpu", "logger": False, "default_root_dir": tmp_path}
    with pytest.raises(LookupError, match="last"):
        Trainer(callbacks=[Watch()], **options).fit(Module(), ckpt_path="last")
    with pytest.raises(LookupError, match=r"fabric\.save"):
        Fabric(accelerator="cpu").save(tmp_path / "a.pt", {"watch": Watch()})
    loader = DataLoader([0], collate_fn=lambda _: private_api.is_called_by_accelerates_loader())
    assert list(loader) == [False]
    assert list(prepare_data_loader(loader, num_processes=1, process_index=0)) == [True]


def test_a_trainers_save_is_found_among_the_callers(tmp_path):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["seen"] = private_api.is_trainer_saving()

    trainer = Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(Module())
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert torch.load(tmp_path / "a.ckpt")["seen"]
    assert not private_api.is_trainer_saving()


def test_paddle_notices_a_tensor_that_was_marked_as_written():
    tensor = paddle.ones([2])
    neutral.mark_paddle_tensor_written(tensor)
    assert tensor.inplace_version == 1


def test_paddle_operators_run_on_the_guarded_place():
    with neutral.paddle_place_guard(paddle, paddle.CPUPlace()):
        assert paddle.empty([1]).place.is_cpu_place()
        # Paddle keeps the wrong place when it raises, and the outer guard puts that right.
        with (
            pytest.raises(ValueError, match="Place Type"),
            neutral.paddle_place_guard(paddle, 0),
        ):
            paddle.empty([1])
    assert paddle.rand([1]).place.is_cpu_place()
