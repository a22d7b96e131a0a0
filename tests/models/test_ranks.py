"""A backbone that two sharded heads share, in real processes."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pyshard
from pyshard.models import (
    ModuleConfig,
    count_parameters,
    create_module,
    load_checkpoint,
    quantize,
    restore_quantized,
    save_modules,
)
from tests.models.nets import Tiny
from tests.ranks import run_ranks

CLASSES = {"faces": 11, "masks": 7}


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(12, 3, 8, 8, generator=generator), torch.arange(12) * (step + 1)


class Steady(Tiny):
    """BatchNorm's batch statistics would depend on the world size."""

    def train(self, mode=True):
        return super().train(False)


class Task(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.backbone = create_module(ModuleConfig(f"{__name__}.Steady", shared_module_key="face"))
        self.head = create_module(ModuleConfig("partial_fc", {"seed": classes}), 16, classes)

    def forward(self, images, labels):
        return self.head(self.backbone(images), labels % self.head.num_classes)


class Tasks(nn.ModuleDict):
    def forward(self, images, labels):
        return sum(task(images, labels) for task in self.values())


def train(environment, folder, is_quantized, steps):
    """Saves after step 1 if it starts at 0, and resumes if it does not."""
    os.environ.update(environment)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank + 10 * steps.start)
    tasks = Tasks({name: Task(classes) for name, classes in CLASSES.items()}).train()
    backbone = tasks["faces"].backbone
    if is_quantized and steps.start:
        restore_quantized(backbone, folder, batch(0)[0])
    elif is_quantized:
        # Only rank 0's images have negative values, so the ranks would choose different signs.
        quantize(backbone, [batch(0)[0].abs() if rank else batch(0)[0]])
    with torch.no_grad():
        start = backbone(batch(0)[0])
    model = nn.parallel.DistributedDataParallel(
        pyshard.exclude_from_ddp(tasks), broadcast_buffers=False
    )
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = pyshard.optim.SGD(trainable, lr=1e-5, momentum=0.9)
    state = {"backbone": backbone, "optimizer": optimizer}
    state |= {name: task.head for name, task in tasks.items()}
    if steps.start:
        pyshard.load_training_state(folder, state)
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = model(*(x.chunk(world_size)[rank] for x in batch(step)))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 1:
            pyshard.save_training_state(folder, state)
    return {
        "is_shared": tasks["masks"].backbone is backbone,
        "counts": (count_parameters(model), count_parameters(model, local=True)),
        "start": start,
        "losses": losses,
        "state": dict(backbone.state_dict()),
    }


@pytest.mark.parametrize("is_quantized", [False, True])
def test_training_saves_on_two_ranks_and_resumes_on_three(environment, tmp_path, is_quantized):
    whole = run_ranks(2, train, environment, tmp_path, is_quantized, range(4))
    resumed = run_ranks(3, train, environment, tmp_path, is_quantized, range(2, 4))
    assert torch.equal(whole[0]["start"], whole[1]["start"]) == is_quantized
    for result in (*whole, *resumed):
        assert result["is_shared"]
        assert result["losses"][-2:] == pytest.approx(whole[0]["losses"][2:], rel=1e-4)
        torch.testing.assert_close(result["state"], whole[0]["state"], atol=1e-5, rtol=1e-4)
    assert any("__nncf_hooks" in key for key in resumed[0]["state"]) == is_quantized
    # Weights, and the input range or scale of six quantizers.
    shared = resumed[0]["counts"][0] - 18 * 16
    assert (
        (shared > count_parameters(Tiny())) if is_quantized else shared == count_parameters(Tiny())
    )
    assert [result["counts"][1] - shared for result in resumed] == [7 * 16, 6 * 16, 5 * 16]
    config, _ = load_checkpoint(Tiny(), tmp_path, strict=True)
    assert (config is not None) == is_quantized


def save_both(folder):
    torch.manual_seed(dist.get_rank())
    backbone = create_module(ModuleConfig("tests.models.nets.Tiny", save_path=folder / "net.pt"))
    head = create_module(ModuleConfig("partial_fc", {"seed": 5}, save_path=folder / "head"), 16, 11)
    save_modules()
    return backbone.fc.weight.detach(), head.weight.detach().clone()


def load_both_then_fail(environment, folder):
    os.environ.update(environment)
    head = create_module(ModuleConfig("partial_fc", load_path=folder / "head"), 16, 11)
    config = ModuleConfig("tests.models.nets.Tiny", load_path=folder / "net.pt", save_path=folder)
    backbone = create_module(config)
    with pytest.raises(FileExistsError, match="On rank 0"):
        save_modules()
    with pytest.raises(ValueError, match="On rank 0: data is empty"):
        quantize(backbone, [batch(0)[0]] if dist.get_rank() else [])
    with pytest.raises(ValueError, match="sharded head"):
        load_checkpoint(nn.Sequential(head), folder / "net.pt")
    return backbone.fc.weight.detach(), head.weight.detach().clone()


def test_modules_saved_on_three_ranks_load_on_two_and_failures_reach_all(environment, tmp_path):
    saved = run_ranks(3, save_both, tmp_path)
    loaded = run_ranks(2, load_both_then_fail, environment, tmp_path)
    assert all(torch.equal(weight, saved[0][0]) for weight, _ in loaded)
    assert torch.equal(*(torch.cat([centres for _, centres in run]) for run in (saved, loaded)))
