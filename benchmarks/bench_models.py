"""Loading a 250 MB backbone from the page cache, and MobileFaceNet's latency in OpenVINO."""

import pytest
import torch
from torch import nn

from pyshard.models import ModuleConfig, create_module, export, load_checkpoint, quantize
from pyshard.models.libraries import require

INPUT_SIZE = (3, 112, 112)
LATENCY_ROUNDS = 200


def large_backbone():
    """The tensors of a 100-layer face ResNet: a hundred large ones among 800 small."""
    layers = []
    for channels, blocks in ((64, 3), (128, 13), (256, 30), (512, 3)):
        for _ in range(blocks):
            layers += [nn.Conv2d(channels, channels, 3, bias=False) for _ in range(2)]
            layers += [*(nn.BatchNorm2d(channels) for _ in range(3)), nn.PReLU(channels)]
    return nn.Sequential(*layers, nn.Linear(512 * 7 * 7, 512))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = large_backbone(), tmp_path_factory.mktemp("backbone") / "model.pt"
    torch.save(model.state_dict(), path)
    yield model, path
    path.unlink()


LOADERS = {
    "pyshard": lambda model, path: load_checkpoint(model, path, strict=True),
    "torch.load, load_state_dict": lambda model, path: model.load_state_dict(torch.load(path)),
}


@pytest.mark.parametrize("who", LOADERS)
def test_load(measure, saved, who):
    model, path = saved
    group = f"load a {path.stat().st_size / 1e6:.0f} MB backbone"
    measure(group, who, lambda: LOADERS[who](model, path))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    torch.manual_seed(0)
    model = create_module(ModuleConfig("mobilefacenet", {"input_size": INPUT_SIZE}))
    batches = (2 * torch.rand(32, *INPUT_SIZE) - 1).split(16)
    # With BatchNorm's initial statistics, an untrained network's activations fade to nothing.
    torch.optim.swa_utils.update_bn(batches, model)
    example = batches[0][:2]
    reports = {"fp32": export(model, folder / "fp32.xml", example)}
    quantize(model, batches)
    # Random weights magnify each difference in rounding, much more than trained ones.
    return reports | {"int8": export(model, folder / "int8.xml", example, tolerance=0.6)}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_latency(measure, report, exported, precision):
    result = exported[precision]
    # Without the hint, OpenVINO runs the float model in bfloat16 where the processor has it.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = (
        require("openvino", "This benchmark").Core().compile_model(result.files[0], "CPU", options)
    )
    request, image = compiled.create_infer_request(), torch.rand(1, *INPUT_SIZE).numpy()
    measure(
        "MobileFaceNet in OpenVINO: one image, one thread",
        precision,
        lambda: request.infer(image),
        rounds=LATENCY_ROUNDS,
        warmup=20,
    )
    report("MobileFaceNet in OpenVINO: size (MB)", precision, 1, result.size / 1e6)
    report("MobileFaceNet in OpenVINO: error against torch (%)", precision, 1, 100 * result.error)
