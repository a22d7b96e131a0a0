"""torch's halves of the runs that change their framework. It imports no Paddle."""

import torch

import pyshard
from tests.paddle.data import CLASSES, SIZE, WIDTH, arrays

OPTIMIZERS = {
    "Momentum": lambda weights: pyshard.optim.SGD(weights, 0.001, 0.9, weight_decay=0.05),
    "AdamW": lambda weights: pyshard.optim.AdamW(weights, 0.001, eps=0.01, weight_decay=0.05),
}


def head_alone(kind, seed=0):
    head = pyshard.PartialFC(WIDTH, CLASSES, sample_rate=0.3, seed=seed)
    return {"head": head, "optimizer": OPTIMIZERS[kind](head.parameters())}


def train(state, steps):
    head, losses = state["head"], []
    rows = pyshard.Partition.balanced(SIZE, head.partition.world_size).range(head.rank)
    for step in steps:
        loss = head(*(torch.from_numpy(each[rows]) for each in arrays(step, SIZE)))
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def begin(folder):
    for kind in OPTIMIZERS:
        state = head_alone(kind)
        train(state, range(5))
        pyshard.save_training_state(folder / f"torch-{kind}", state | {"step": 5})


def resume(folder):
    results = {}
    for kind in OPTIMIZERS:
        state = head_alone(kind, seed=1)
        step = pyshard.load_training_state(folder / f"paddle-{kind}", state)["step"]
        results[kind] = train(state, range(step, 10)), state["head"].weight.detach().numpy()
    return results
