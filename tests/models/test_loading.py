import argparse
import functools
import http.server
import os
import shutil
import threading
import warnings
from pathlib import Path

import fsspec
import numpy as np
import paddle
import pytest
import safetensors.torch
import torch
from torch import nn

import pyshard
from pyshard import PyshardError, PyshardWarning
from pyshard.models import load_checkpoint
from tests.models import nets
from tests.models.nets import Tiny, assert_reproduces, assert_same_state


@pytest.mark.parametrize("name", nets.FLOAT)
def test_a_float_checkpoint_gives_no_compression_state(name):
    model = Tiny()
    assert load_checkpoint(model, nets.path(name), strict=True) == (None, None)
    assert_reproduces(model, name)


@pytest.mark.parametrize("name", nets.OTX)
def test_an_otx_checkpoint_gives_the_base_weights_and_nncfs_state(name):
    compression, state = load_checkpoint(model := Tiny(), nets.path(name), strict=True)
    assert_reproduces(model, name, "output_float_base")
    assert compression["ctrl_state"]["quantization"]["compression_stage"] == 2
    assert "quantizer_setup" in compression["builder_state"]["quantization"]
    scale = next(v for k, v in state.items() if k.endswith("conv1.pre_ops.0.op.scale"))
    assert scale.shape == (8, 1, 1, 1)


@pytest.mark.parametrize("name", nets.QUANTIZED)
def test_tuned_weights_are_those_from_after_training(name):
    load_checkpoint(model := Tiny(), nets.path(name), strict=True, weights="tuned")
    assert_reproduces(model, name, "output_float_tuned")


def test_an_nncf_3_file_gives_its_config_in_plain_values():
    config, _ = load_checkpoint(Tiny(), nets.path("nncf3_qat"), strict=True)
    assert config["compression_state"][0]["module_config"]["mode"] == "symmetric"


@pytest.mark.parametrize(
    ("where", "device"),
    [(None, "cpu"), ("meta", "meta"), ({"cpu": "meta"}, "meta"), (lambda x, _: x, "cpu")],
)
def test_map_location_places_the_returned_tensors(where, device):
    _, state = load_checkpoint(Tiny(), nets.path("otx1_nncf27"), where)
    assert {tensor.device.type for tensor in state.values()} == {device}


def test_otx_without_base_weights_gives_the_tuned_ones_only_if_asked(saved):
    source = Tiny()
    meta = argparse.Namespace(state_to_build=None, compression_ctrl=None, data_to_build=None)
    path = saved({"state_dict": source.state_dict(), "meta": {"nncf_meta": meta}})
    with pytest.raises(RuntimeError, match=r'no state_to_build.*weights="tuned"'):
        load_checkpoint(Tiny(), path)
    compression, state = load_checkpoint(model := Tiny(), path, weights="tuned")
    assert (compression, list(state)) == (None, list(source.state_dict()))
    assert_same_state(model, source)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "module.module.", "arg:"])
@pytest.mark.parametrize("wrap", [lambda x: x, nn.DataParallel])
def test_wrappers_prefixes_do_not_matter(saved, prefix, wrap):
    source = Tiny()
    path = saved({"state_dict": {prefix + k: v for k, v in source.state_dict().items()}})
    load_checkpoint(wrap(model := Tiny()), path, strict=True)
    assert_same_state(model, source)


def test_a_child_called_module_keeps_its_name(saved):
    source, model = (nn.ModuleDict({"module": Tiny(), "other": Tiny()}) for _ in range(2))
    load_checkpoint(model, saved(source.state_dict()), strict=True)
    assert_same_state(model, source)


def arrays(state):
    return {key: value.numpy() for key, value in state.items()}


WRITERS = {
    "a.safetensors": safetensors.torch.save_file,
    "a.npz": lambda state, path: np.savez(path, **arrays(state)),
    "a.pdparams": lambda state, path: paddle.save(arrays(state), str(path)),
    "old.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_loads(tmp_path, name):
    WRITERS[name]((source := Tiny()).state_dict(), tmp_path / name)
    load_checkpoint(model := Tiny(), tmp_path / name, strict=True)
    assert_same_state(model, source)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.lazy = nn.Linear(4, 4), nn.Linear(4, 4), nn.LazyLinear(2)
        self.second.weight = self.first.weight
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.half_precision = nn.Linear(4, 4).bfloat16()
        self.register_buffer("empty", torch.zeros(0, 3))
        self.register_buffer("view", torch.rand(8)[2:6])
        self.steps = 0

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_result_is_that_of_load_state_dict(saved, dtype):
    source, ours, theirs = Awkward(), Awkward(), Awkward()
    source.lazy(torch.ones(5))
    source.steps = 7
    path = saved(source.to(dtype).state_dict())
    load_checkpoint(ours, path, strict=True)
    theirs.load_state_dict(torch.load(path))
    assert_same_state(ours, theirs)
    assert (ours.steps, ours.second.weight is ours.first.weight) == (7, True)


def test_what_does_not_fit_is_reported_with_its_shapes(saved):
    source = Tiny(size=4)
    state = {k: v for k, v in source.state_dict().items() if k != "act1.weight"}
    path = saved(state | {"extra": torch.ones(2, 3)})
    report = (
        r"Missing from the file: act1.weight \(8,\). Not in the model: extra \(2, 3\). "
        r"Of another shape: fc.weight is \(4, 256\) in the file and \(16, 256\) in the model"
    )
    before = (model := Tiny()).conv1.weight.clone()
    for strict in (None, True):
        with pytest.raises(RuntimeError, match=report):
            load_checkpoint(model, path, strict=strict)
    assert torch.equal(model.conv1.weight, before)
    with pytest.warns(PyshardWarning, match=report):
        load_checkpoint(model, path, strict=False)
    assert torch.equal(model.conv1.weight, source.conv1.weight)


def test_loading_nothing_is_an_error_even_when_not_strict(saved):
    state = {f"old_{k}": v for k, v in Tiny().state_dict().items()}
    path = saved(state | {"bn1.num_batches_tracked": torch.tensor(3)})
    with pytest.raises(RuntimeError, match=r"Nothing in .*weights.pth fits.*old_conv1"):
        load_checkpoint(Tiny(), path)


@pytest.mark.parametrize("content", [{}, {"epoch": 3}, {"state_dict": {}}, [1], torch.ones(2)])
def test_no_state_dict_is_a_runtime_error_that_names_the_file(saved, content):
    with pytest.raises(RuntimeError, match=r"No state dict was found in .*weights\.pth"):
        load_checkpoint(Tiny(), saved(content))


def test_damage_is_noticed(saved):
    path = saved((source := Tiny()).state_dict())
    data = bytearray(path.read_bytes())
    data[data.index(source.fc.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(PyshardError, match="CRC-32"):
        load_checkpoint(Tiny(), path)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_runs(saved, tmp_path):
    source = Tiny()
    path = saved({"state_dict": source.state_dict(), "meta": MakesFolder(tmp_path / "ran")})
    load_checkpoint(model := Tiny(), path, strict=True)
    assert_same_state(model, source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["TorchScript", "pickled objects"])
def test_code_needs_trust(tmp_path, kind):
    source, path = Tiny(), tmp_path / "model.pt"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.script(source).save(path) if kind == "TorchScript" else torch.save(source, path)
        with pytest.raises(RuntimeError, match=f"{kind}.*trust=True"):
            load_checkpoint(Tiny(), path)
        load_checkpoint(model := Tiny(), path, strict=True, trust=True)
    assert_same_state(model, source)


def shaped_like(state):
    model = nn.Module()
    for key, array in state.items():
        *parents, leaf = key.removeprefix("module.").split(".")
        owner = model
        for name in parents:
            owner.add_module(name, getattr(owner, name, None) or nn.Module())
            owner = getattr(owner, name)
        owner.register_buffer(leaf, torch.zeros_like(torch.from_numpy(array)))
    return model


@pytest.fixture
def served(tmp_path):
    """The URL of tmp_path."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("how", ["path", "opened", "memory", "http", "file"])
def test_a_trainers_folder_gives_its_backbone(cases, tmp_path, served, how):
    folder = Path(shutil.copytree(cases["torch_v2_sgd"].path, tmp_path / "run"))
    expected = (checkpoint := pyshard.open_checkpoint(folder)).model_state
    fsspec.filesystem("memory").put(str(folder), f"/{tmp_path.name}", recursive=True)
    source = {
        "path": folder,
        "opened": checkpoint,
        "memory": f"memory://{tmp_path.name}",
        "http": f"{served}/run/",
        "file": folder.as_uri(),
    }[how]
    load_checkpoint(model := shaped_like(expected), source, strict=True)
    np.testing.assert_equal(list(arrays(model.state_dict()).values()), list(expected.values()))


def test_a_url_loads_and_errors_name_it_without_its_secret(tmp_path, served):
    shutil.copy(nets.path("mmcv_style"), tmp_path / "a.pth")
    load_checkpoint(model := Tiny(), f"{served}/a.pth?token=secret")
    assert_reproduces(model, "mmcv_style")
    (tmp_path / "page.pth").write_text("<html>Please sign in</html>")
    for name, problem in [("absent.pth", ": there is no such"), ("page.pth", " is damaged")]:
        with pytest.raises(PyshardError, match=f"{served}/{name}{problem}") as caught:
            load_checkpoint(model, f"{served}/{name}?token=secret")
        assert "token=" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": "best"}, "'base' or 'tuned'"),
        ({"map_location": "gpu"}, "not a device"),
        ({"filename": "absent.pth"}, "Cannot read absent.pth"),
        ({"filename": "nonesuch://a.pth"}, "Cannot use nonesuch://a.pth: .*nonesuch"),
        ({"filename": None}, "must be a path"),
        ({"model": {}}, "must be a torch.nn.Module"),
        ({"model": Tiny().to("meta")}, "meta device"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(PyshardError, match=message):
        load_checkpoint(**{"model": Tiny(), "filename": nets.path("mmcv_style")} | arguments)


def test_quantizers_that_cannot_be_placed_are_left_out_only_if_that_is_allowed(saved):
    path = saved((source := Tiny()).state_dict() | {"conv1.pre_ops.0.op.scale": torch.ones(8)})
    with pytest.raises(RuntimeError, match=r"has quantizers.*strict=False"):
        load_checkpoint(Tiny(), path)
    load_checkpoint(model := Tiny(), path, strict=False)
    assert_same_state(model, source)
