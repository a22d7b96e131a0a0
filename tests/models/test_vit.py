import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from pyshard import PyshardError
from pyshard.checkpoint.backbones import networks
from pyshard.models import create_module, load_backbone, quantize
from tests.notices import ANY, allow


def patterned(**params):
    """vit_t, with weights that follow from their names' order and need no random stream."""
    model = create_module({"name": "vit_t", "params": params})
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        wave = torch.sin(number + torch.arange(tensor.numel(), dtype=torch.float64) ** 2 % 1009)
        is_positive = tensor.ndim == 1 and name.endswith(("weight", "running_var"))
        tensor.copy_((is_positive + 0.05 * wave).view(tensor.shape))
    return model


IMAGES = torch.sin(torch.arange(2 * 3 * 112 * 112.0) % 997).view(2, 3, 112, 112)
EXPECTED = [[-0.815, -6.2658, 1.2035], [2.1547, 1.5835, 2.5205]]


@pytest.fixture(scope="module")
def model():
    return patterned().eval()


@pytest.mark.parametrize("name", networks.VIT_SIZES)
def test_the_list_of_layers_is_the_modules_state_dict(name):
    with torch.device("meta"):
        state = create_module({"name": name}).state_dict()
    width, depth = networks.VIT_SIZES[name]
    listed = [(each.key, each.shape) for each in networks.Vit(width=width, depth=depth).tensors]
    assert listed == [(k, tuple(v.shape)) for k, v in state.items() if v.ndim]


def test_it_computes_what_arcface_torchs_does(model):
    """insightface's own class gave these numbers, for the same weights and images."""
    assert_close(model(IMAGES)[:, :3], torch.tensor(EXPECTED), atol=1e-3, rtol=1e-3)


def test_masking_and_drop_path_act_only_in_training():
    model, seen = patterned(mask_ratio=0.1, drop_path=0.5), []
    model.blocks.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    model(IMAGES).square()[0].sum().backward()
    assert model.mask_token.grad.any()
    assert torch.equal(model.eval()(IMAGES), model(IMAGES))
    assert seen == [129, 144, 144]
    dropped = model.blocks[-1].train()._dropped(torch.ones(200, 2, 2))
    assert dropped.flatten(1).unique(dim=0).tolist() == [[0] * 4, [2] * 4]
    assert not patterned(mask_ratio=0).mask_token.requires_grad


@pytest.mark.parametrize("options", ["", "--opset 11"])
def test_its_weights_are_recognised_and_exported(model, run, options):
    torch.save({f"module.{k}": v for k, v in model.state_dict().items()}, "vit.pt")
    assert "vit_t, embedding size 512" in run("inspect vit.pt")[1]
    assert torch.equal(load_backbone("vit.pt")(IMAGES), model(IMAGES))
    assert run(f"export vit.pt vit.onnx {options}")[::2] == (0, "")
    session = onnxruntime.InferenceSession("vit.onnx")
    (found,) = session.run(None, {session.get_inputs()[0].name: IMAGES.numpy()})
    np.testing.assert_allclose(found, model(IMAGES).detach(), atol=1e-3)

    shallow = {k: v for k, v in model.state_dict().items() if not k.startswith("blocks.11")}
    torch.save(shallow, "other.pt")
    with pytest.raises(PyshardError, match="resembles arcface_torch's ViT"):
        load_backbone("other.pt")


@allow(ANY)
def test_it_is_quantized():
    torch.manual_seed(0)
    model = create_module({"name": "vit_t"}).eval()
    before = model(IMAGES)
    after = quantize(model, [IMAGES])(IMAGES)
    assert 0.9 < torch.cosine_similarity(before, after).min() < 1
