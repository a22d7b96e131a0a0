"""The shapes and the variants of a head step that are measured."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from pyshard.bench.head import PRODUCTS, Training, bare_products, pyshard_step, textbook_step
from pyshard.bench.report import HeadSizes
from pyshard.bench.timing import Work


@dataclass(frozen=True, kw_only=True)
class Shape:
    # Of `--classes`.
    share: float
    rate: float
    batch: int

    def __str__(self) -> str:
        return f"{self.share}-{self.rate}-{self.batch}"

    def sizes(self, classes: int, width: int) -> HeadSizes:
        return HeadSizes(
            classes=int(classes * self.share), width=width, batch=self.batch, sample_rate=self.rate
        )


SHAPES = [
    Shape(share=1, rate=0.1, batch=128),
    Shape(share=1, rate=0.1, batch=512),
    Shape(share=0.2, rate=1.0, batch=512),
    # Of a million classes, this is one rank's share of WebFace42M on 32 GPUs.
    Shape(share=0.064, rate=0.3, batch=4096),
]
SAMPLED_SHAPES = [shape for shape in SHAPES if shape.rate < 1]
SEARCH = Shape(share=0.2, rate=1.0, batch=512)


def decaying(training: Training) -> Work:
    return pyshard_step(training, training.new_head())


def frozen(training: Training) -> Work:
    return pyshard_step(training, training.new_head(), unsampled="frozen")


def frozen_in_bfloat16(training: Training) -> Work:
    """The centres and their momentum, as well as the products."""
    narrow = replace(training, dtype=torch.bfloat16)
    return pyshard_step(narrow, narrow.new_head(torch.bfloat16), unsampled="frozen")


def topk_and_product(training: Training) -> dict[str, Work]:
    head, embeddings = training.new_head(), training.new_batch().embeddings.detach()
    left, right = embeddings.to(training.dtype), head.weight.detach().to(training.dtype)
    cosines = left.new_empty(len(left), len(right))

    def topk() -> None:
        with training.autocast():
            head.topk(embeddings, 10)

    return {"topk": topk, "product": lambda: torch.mm(left, right.T, out=cosines)}


WAYS: dict[str, Callable[[Training], Work]] = {
    "pyshard": decaying,
    "pyshard, frozen": frozen,
    "pyshard, frozen, bfloat16": frozen_in_bfloat16,
    PRODUCTS: bare_products,
    "textbook": textbook_step,
}


if __name__ == "__main__":  # For measuring memory from outside.
    way, classes, width = sys.argv[1:]
    step = WAYS[way](Training.usual(SHAPES[0].sizes(int(classes), int(width)), "cpu"))
    for _ in range(2):
        step()
