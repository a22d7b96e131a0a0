"""A training step of the head three ways: ours, the textbook's, and its matrix products alone."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import cross_entropy, normalize

from pyshard import PartialFC, optim

Step = Callable[[], object]
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}


class Case(NamedTuple):
    classes: int
    rate: float
    batch: int
    width: int = 512
    device: str = "cpu"

    def __str__(self) -> str:
        return f"{self.classes:,} classes, rate {self.rate}, batch {self.batch:,}"

    def inputs(self) -> tuple[torch.Tensor, torch.Tensor]:
        embeddings = torch.randn(self.batch, self.width, device=self.device, requires_grad=True)
        return embeddings, torch.randint(self.classes, [self.batch], device=self.device)


def textbook(case: Case) -> Step:
    """Partial FC as its paper has it, with autograd and a dense optimizer."""
    weight = torch.randn(case.classes, case.width, device=case.device).mul_(0.01).requires_grad_()
    optimizer, (embeddings, labels) = torch.optim.SGD([weight], **SGD), case.inputs()

    def step() -> None:
        centres, targets = weight, labels
        if case.rate < 1:
            priority = torch.rand(case.classes, device=case.device).index_fill_(0, labels, 2)
            count = max(int(case.rate * case.classes), min(case.batch, case.classes))
            index = priority.topk(count).indices.sort().values
            centres, targets = weight[index], torch.searchsorted(index, labels)
        cosines = normalize(embeddings) @ normalize(centres).T
        own = (cosines.gather(1, targets[:, None]).clamp(-1, 1).arccos() + 0.5).cos()
        cross_entropy(64 * cosines.scatter(1, targets[:, None], own), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(case: Case, unsampled: str = "decay", dtype: torch.dtype = torch.float32) -> Step:
    head = PartialFC(
        case.width, case.classes, sample_rate=case.rate, dtype=dtype, device=case.device
    )
    optimizer = optim.SGD(head.parameters(), unsampled=unsampled, **SGD)
    embeddings, labels = case.inputs()

    def step() -> None:
        with torch.autocast(case.device, torch.bfloat16, dtype == torch.bfloat16):
            loss = head(embeddings, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def products(case: Case) -> Step:
    """The limit: logits, and the two gradients, into memory that is already there."""
    centres = torch.randn(int(case.rate * case.classes), case.width, device=case.device)
    embeddings = case.inputs()[0].detach()
    logits, gradients = embeddings @ centres.T, (embeddings.clone(), centres.clone())

    def step() -> None:
        torch.mm(embeddings, centres.T, out=logits)
        torch.mm(logits, centres, out=gradients[0])
        torch.mm(logits.T, embeddings, out=gradients[1])

    return step


WAYS: dict[str, Callable[[Case], Step]] = {
    "pyshard": ours,
    "pyshard, frozen": lambda case: ours(case, "frozen"),
    "pyshard, frozen, bfloat16": lambda case: ours(case, "frozen", torch.bfloat16),
    "three bare products": products,
    "textbook": textbook,
}


def cases(classes: int, width: int, device: str) -> list[Case]:
    """The last is one rank's share of WebFace42M on 32 GPUs, if `classes` is a million."""
    shapes = [(1, 0.1, 128), (1, 0.1, 512), (0.2, 1.0, 512), (0.064, 0.3, 4096)]
    return [Case(int(classes * share), rate, batch, width, device) for share, rate, batch in shapes]


if __name__ == "__main__":  # For measuring memory from outside: WAY CLASSES WIDTH.
    step = WAYS[sys.argv[1]](Case(int(sys.argv[2]), 0.1, 128, int(sys.argv[3])))
    for _ in range(2):
        step()
