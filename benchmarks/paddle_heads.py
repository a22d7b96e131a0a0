"""A step of the head in Paddle three ways: ours, the textbook's, and its matrix products alone.

It runs in a process of its own, since importing Paddle limits a process to one thread.
"""

import json
import math
import sys
from collections.abc import Callable

import paddle
from paddle import Tensor
from paddle.nn import functional

from pyshard.bench.devices import find_device
from pyshard.bench.report import HeadSizes
from pyshard.bench.timing import Work, time_interleaved
from pyshard.head.tiles import ALIGNMENT
from pyshard.paddle import ArcFace, Momentum, PartialFC

SCALE, MARGIN = 64.0, 0.5
# Every step sees the same batch. At a usual rate its gradients would shrink to denormals.
SETTINGS = {"learning_rate": 1e-6, "momentum": 0.9, "weight_decay": 5e-4}


def new_batch(sizes: HeadSizes) -> tuple[Tensor, Tensor]:
    paddle.seed(0)
    embeddings = paddle.randn([sizes.batch, sizes.width])
    embeddings.stop_gradient = False
    return embeddings, paddle.randint(sizes.classes, shape=[sizes.batch])


def small_numbers(rows: int, width: int) -> Tensor:
    return paddle.uniform([rows, width], min=-0.02, max=0.02)


def pyshard_step(sizes: HeadSizes, unsampled: str = "decay") -> Work:
    margin = ArcFace(SCALE, MARGIN)
    head = PartialFC(sizes.width, sizes.classes, margin=margin, sample_rate=sizes.sample_rate)
    optimizer = Momentum(parameters=head.parameters(), unsampled=unsampled, **SETTINGS)
    embeddings, labels = new_batch(sizes)

    def step() -> None:
        head(embeddings, labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def plain_loss(embeddings: Tensor, centres: Tensor, targets: Tensor) -> Tensor:
    """ArcFace in Paddle's own operators. `targets` are rows of `centres`."""
    cosines = paddle.matmul(unit_rows(embeddings), unit_rows(centres), transpose_y=True)
    places = targets[:, None]
    own = cosines.take_along_axis(places, 1, broadcast=False)
    shifted = (own.clip(-1 + 1e-7, 1 - 1e-7).acos() + MARGIN).cos()
    logits = SCALE * cosines.index_put((paddle.arange(len(targets)), targets), shifted[:, 0])
    return functional.cross_entropy(logits, targets)


def unit_rows(rows: Tensor) -> Tensor:
    """On the host, `functional.normalize` takes several times as long."""
    return rows * (rows * rows).sum(1, keepdim=True).rsqrt()


def textbook_step(sizes: HeadSizes) -> Work:
    """Partial FC as its paper has it, with autograd and a dense optimizer."""
    start = paddle.nn.initializer.Uniform(-0.02, 0.02)
    weight = paddle.create_parameter(
        [sizes.classes, sizes.width], "float32", default_initializer=start
    )
    optimizer = paddle.optimizer.Momentum(parameters=[weight], **SETTINGS)
    embeddings, labels = new_batch(sizes)
    count = max(int(sizes.sample_rate * sizes.classes), min(sizes.batch, sizes.classes))

    def step() -> None:
        targets, index = functional.class_center_sample(labels, sizes.classes, count, group=False)
        plain_loss(embeddings, paddle.gather(weight, index), targets).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)

    return step


def bare_products(sizes: HeadSizes) -> Work:
    """The limit: the logits and the two gradients, into memory that is already there."""
    count = math.ceil(sizes.sampled / ALIGNMENT) * ALIGNMENT
    centres, embeddings = small_numbers(count, sizes.width), new_batch(sizes)[0].detach()
    logits = paddle.empty([sizes.batch, count])
    d_embeddings, d_centres = paddle.empty_like(embeddings), paddle.empty_like(centres)

    def products() -> None:
        paddle.matmul(embeddings, centres, transpose_y=True, out=logits)
        paddle.matmul(logits, centres, out=d_embeddings)
        paddle.matmul(logits, embeddings, transpose_x=True, out=d_centres)

    return products


WAYS: dict[str, Callable[[HeadSizes], Work]] = {
    "pyshard": pyshard_step,
    "pyshard, frozen": lambda sizes: pyshard_step(sizes, "frozen"),
    "textbook": textbook_step,
    "three bare products": bare_products,
}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    contenders = {who: WAYS[who](HeadSizes(**job["sizes"])) for who in job["contenders"]}
    timings = time_interleaved(contenders, find_device("cpu"), rounds=job["rounds"])
    print(json.dumps({who: timing.median for who, timing in timings.items()}))
