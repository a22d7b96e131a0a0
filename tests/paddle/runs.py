"""One small run in Paddle, for any world size."""

import numpy as np
import paddle
from paddle import nn

import pyshard.paddle
from pyshard import Partition
from pyshard.paddle import PartialFC
from tests.paddle.data import CLASSES, SIZE, WIDTH
from tests.paddle.support import backbone, batch

OPTIONS = {
    "Momentum": {"learning_rate": 0.001, "momentum": 0.9, "weight_decay": 0.05},
    "AdamW": {"learning_rate": 0.001, "epsilon": 0.01, "weight_decay": 0.05},
}


def own_rows():
    """Of a global batch, which three ranks share unevenly."""
    ranks = paddle.distributed
    rows = Partition.balanced(SIZE, ranks.get_world_size()).range(ranks.get_rank())
    return slice(rows.start, rows.stop)


class Model(nn.Layer):
    def __init__(self, seed=0, num_classes=CLASSES):
        super().__init__()
        self.net = backbone(seed)
        self.head = PartialFC(WIDTH, num_classes, sample_rate=0.3, seed=seed)

    def forward(self, inputs, labels):
        return self.head(self.net(inputs), labels)


def head_alone(kind, seed=0, **options):
    head = PartialFC(WIDTH, CLASSES, sample_rate=0.3, seed=seed)
    settings = OPTIONS[kind] | options
    optimizer = getattr(pyshard.paddle, kind)(parameters=head.parameters(), **settings)
    return {"head": head, "optimizer": optimizer}


def whole(kind, seed=0, package=pyshard.paddle):
    """With a backbone, a schedule, and on one rank or with our optimizers, clipping."""
    model = Model(seed)
    scheduler = paddle.optimizer.lr.LinearWarmup(
        paddle.optimizer.lr.PolynomialDecay(0.01, 20), 2, 0.001, 0.01
    )
    options = OPTIONS[kind] | {"learning_rate": scheduler, "grad_clip": nn.ClipGradByGlobalNorm(5)}
    optimizer = getattr(package, kind)(parameters=model.parameters(), **options)
    if paddle.distributed.get_world_size() > 1:
        model = paddle.DataParallel(model)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    losses = []
    for step in steps:
        loss = (state.get("model") or state["head"])(*batch(step, SIZE, rows=own_rows()))
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].clear_grad()
        if "scheduler" in state:
            state["scheduler"].step()
        losses.append(loss.item())
    return losses


def weights(state):
    layer = state.get("model") or state["head"]
    found = {k: v.numpy() for k, v in layer.state_dict().items() if k.endswith("weight")}
    return {"backbone": found.pop("net.weight", np.ones(1)), "centres": found.popitem()[1]}


def joined(results):
    """From each rank's `weights`."""
    for other in results:
        np.testing.assert_equal(other["backbone"], results[0]["backbone"])
    return results[0] | {"centres": np.concatenate([each["centres"] for each in results])}
