"""One small run, with sampling and clipping, that each framework must reproduce."""

import os
import socket
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from pyshard import ElasticBatchSampler, PartialFC, load_training_state, optim
from pyshard.checkpoint.opening import open_reader
from tests import ranks

CLASSES = 101
STEPS = 10
# Low enough for every step to be clipped.
MAX_NORM = 0.5
# Freeing a gloo group just after a call can deadlock.
_OLD_GROUPS = []

run_ranks = partial(ranks.run_ranks, preload=("lightning", "accelerate"))


def backbone():
    torch.manual_seed(0)
    # Two or three ranks cannot share 7 rows evenly, and one of three gets none of 2.
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 2), nn.Linear(2, 8))


def head():
    return PartialFC(8, CLASSES, sample_rate=0.3)


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = backbone(), head()

    def forward(self, images, labels):
        return self.head(self.backbone(images), labels)


def optimizer(*modules, kind=optim.SGD):
    parameters = [parameter for module in modules for parameter in module.parameters()]
    options = {"momentum": 0.9} if kind.__name__ == "SGD" else {"eps": 1e-3}
    return kind(parameters, lr=0.1, weight_decay=0.01, **options)


def schedule(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7], 0.5)


def dataset():
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(48, 6, generator=generator)
    return TensorDataset(images, torch.randint(CLASSES, [48], generator=generator))


def loader():
    """Of four batches, so that the runs are saved in the middle of an epoch."""
    return DataLoader(dataset(), batch_sampler=ElasticBatchSampler(48, 12))


def batches(loader, count):
    while True:
        for batch in loader:
            yield batch
            if (count := count - 1) == 0:
                return


def unbroken(steps=STEPS, accumulate=1, kind=optim.SGD):
    """The backbone and the head of one process, with no framework."""
    modules = net, classifier = backbone(), head()
    sgd = optimizer(*modules, kind=kind)
    rates = schedule(sgd)
    for index, (images, labels) in enumerate(batches(loader(), steps * accumulate), 1):
        (classifier(net(images), labels) / accumulate).backward()
        if index % accumulate == 0:
            assert optim.clip_grad_norm_(sgd.param_groups[0]["params"], MAX_NORM) > MAX_NORM
            sgd.step()
            sgd.zero_grad()
            rates.step()
    return modules


def assert_matches(path, expected, tolerance=1e-5):
    """The run that was saved there loads into a plain model, and is the expected one."""
    model = Whole()
    is_whole = "model" in open_reader(path).contents.state
    load_training_state(path, {"model": model} if is_whole else dict(model.named_children()))
    for module, other in zip(model.children(), expected, strict=True):
        assert_close(module.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance)


def assert_alike_on_all_ranks(module):
    own = torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
    everyones = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, own)
    assert all(torch.equal(own, other) for other in everyones)


def as_under_torchrun():
    """In a rank of `run_ranks`: leaves the framework to make the process group, on loopback."""
    rank, size = dist.get_rank(), dist.get_world_size()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = [probe.getsockname()[1]]
    dist.broadcast_object_list(port)
    variables = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "GROUP_RANK": 0,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port[0],
        "TORCHELASTIC_RUN_ID": "test",
        "OMP_NUM_THREADS": 1,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    dist.barrier()
    _OLD_GROUPS.append(dist.group.WORLD)
    dist.destroy_process_group()
    return size
