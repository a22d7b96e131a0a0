"""Realistic checkpoints to work on, written by torch itself as arcface_torch writes them."""

from pathlib import Path

import torch
from torch import nn

from pyshard import Partition


def backbone(width: int, blocks: int, channels: int) -> nn.Module:
    """With 49 blocks it has about as many tensors as iresnet100, which is what opening costs."""
    layers: list[nn.Module] = [nn.Conv2d(3, channels, 3, padding=1, bias=False)]
    for _ in range(blocks):
        convolutions = [nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2)]
        norms = [nn.BatchNorm2d(channels) for _ in range(3)]
        layers += [norms[0], convolutions[0], norms[1], nn.PReLU(channels)]
        layers += [convolutions[1], norms[2]]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, width)]
    return nn.Sequential(*layers)


def write_arcface_torch(
    folder: Path,
    classes: int,
    width: int,
    ranks: int,
    blocks: int = 1,
    seed: int = 0,
    model: nn.Module | None = None,
) -> Path:
    torch.manual_seed(seed)
    folder.mkdir(parents=True)
    model = model or backbone(width, blocks, 16)
    for rank, count in enumerate(Partition.balanced(classes, ranks).sizes):
        head = nn.ParameterDict({"weight": torch.rand(count, width) - 0.5})
        groups = [{"params": model.parameters()}, {"params": head.parameters()}]
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=5e-4)
        scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, 100_000)
        for parameter in model.parameters():
            optimizer.state[parameter]["momentum_buffer"] = parameter.detach() / 100
        optimizer.state[head.weight]["momentum_buffer"] = torch.rand(count, width) / 100
        state = {
            "epoch": 3,
            "global_step": 12_000,
            "state_dict_backbone": model.state_dict(),
            "state_dict_softmax_fc": head.state_dict(),
            "state_optimizer": optimizer.state_dict(),
            "state_lr_scheduler": scheduler.state_dict(),
        }
        torch.save(state, folder / f"checkpoint_gpu_{rank}.pt")
    torch.save(model.state_dict(), folder / "model.pt")
    return folder
