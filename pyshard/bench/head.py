"""Checks and times a step of the head: pyshard's, the textbook's, and its matmuls alone."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from pyshard import ArcFace, PartialFC, optim
from pyshard.bench.report import HeadSizes
from pyshard.bench.timing import Work
from pyshard.errors import WrongResultError

PRODUCTS = "three bare products"
SCALE = 64.0
MARGIN = 0.5
# Every step sees the same batch. At a usual learning rate the head would learn it by heart, and
# its gradients would shrink to denormals, which a CPU is slow at.
SGD: dict[str, Any] = {"lr": 1e-6, "momentum": 0.9, "weight_decay": 5e-4}
# BLAS is at its best, as a limit should be, when the sampled classes are a multiple of this.
_ALIGNMENT = 64

# Relative errors, by the dtype of the products. The scale magnifies a cosine's rounding 64 times.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-2}


@dataclass(frozen=True)
class Batch:
    embeddings: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Training:
    """The sizes, device and dtype that the timed steps have in common."""

    sizes: HeadSizes
    device: str
    # Of the matrix products.
    dtype: torch.dtype

    @classmethod
    def usual(cls, sizes: HeadSizes, device: str) -> "Training":
        """Use float16 on a GPU. Unlike bfloat16, it is fast on every card with tensor cores."""
        return cls(sizes, device, dtype=torch.float32 if device == "cpu" else torch.float16)

    def autocast(self) -> torch.autocast:
        kind = torch.device(self.device).type
        if self.dtype == torch.float32:
            return torch.autocast(kind, enabled=False)
        return torch.autocast(kind, self.dtype)

    def new_batch(self) -> Batch:
        sizes = self.sizes
        generator = torch.Generator().manual_seed(0)
        embeddings = torch.randn(sizes.batch, sizes.width, generator=generator)
        labels = torch.randint(sizes.classes, [sizes.batch], generator=generator)
        return Batch(embeddings.to(self.device).requires_grad_(), labels.to(self.device))

    def new_head(self, dtype: torch.dtype = torch.float32) -> PartialFC:
        return PartialFC(
            self.sizes.width,
            self.sizes.classes,
            margin=ArcFace(SCALE, MARGIN),
            sample_rate=self.sizes.sample_rate,
            dtype=dtype,
            device=self.device,
        )


def plain_loss(embeddings: Tensor, centres: Tensor, targets: Tensor) -> Tensor:
    """Compute ArcFace's loss in torch's own operators. `targets` are rows of `centres`."""
    cosines = (normalize(embeddings) @ normalize(centres).T).float()
    limit = 1 - torch.finfo(torch.float32).eps  # At the ends, the slope of arccos is infinite.
    angles = cosines.gather(1, targets[:, None]).clamp(-limit, limit).arccos() + MARGIN
    # Past pi the cosine would rise again. pyshard keeps it falling.
    own = torch.where(angles < math.pi, angles.cos(), -2 - angles.cos())
    return cross_entropy(SCALE * cosines.scatter(1, targets[:, None], own), targets)


def pyshard_step(
    training: Training, head: PartialFC, *, unsampled: Literal["decay", "frozen"] = "decay"
) -> Work:
    optimizer = optim.SGD(head.parameters(), unsampled=unsampled, **SGD)
    batch = training.new_batch()

    def step() -> None:
        with training.autocast():
            loss = head(batch.embeddings, batch.labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def textbook_step(training: Training) -> Work:
    """Return a step of Partial FC as its paper has it, with autograd and a dense optimizer."""
    sizes, device = training.sizes, training.device
    weight = torch.randn(sizes.classes, sizes.width, device=device).mul_(0.01).requires_grad_()
    optimizer = torch.optim.SGD([weight], **SGD)
    batch = training.new_batch()
    count = max(int(sizes.sample_rate * sizes.classes), min(sizes.batch, sizes.classes))

    def step() -> None:
        centres, targets = weight, batch.labels
        if sizes.sample_rate < 1:
            priority = torch.rand(sizes.classes, device=device).index_fill_(0, batch.labels, 2)
            index = priority.topk(count).indices.sort().values
            centres, targets = weight[index], torch.searchsorted(index, batch.labels)
        with training.autocast():
            loss = plain_loss(batch.embeddings, centres, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def bare_products(training: Training) -> Work:
    """Return the limit: the three matmuls of a step, into memory that is already there."""
    sizes = training.sizes
    count = math.ceil(sizes.sampled / _ALIGNMENT) * _ALIGNMENT
    # Small enough that no product overflows in float16.
    centres = torch.randn(count, sizes.width, device=training.device).mul_(0.01).to(training.dtype)
    embeddings = training.new_batch().embeddings.detach().to(training.dtype)
    logits = centres.new_empty(sizes.batch, count)
    embeddings_gradient = torch.empty_like(embeddings)
    centres_gradient = torch.empty_like(centres)

    def products() -> None:
        torch.mm(embeddings, centres.T, out=logits)
        torch.mm(logits, centres, out=embeddings_gradient)
        torch.mm(logits.T, embeddings, out=centres_gradient)

    return products


def contenders(training: Training) -> dict[str, Work]:
    head = training.new_head()
    return {
        "pyshard": pyshard_step(training, head),
        "pyshard, frozen": pyshard_step(training, head, unsampled="frozen"),
        "textbook": textbook_step(training),
        PRODUCTS: bare_products(training),
    }


def check_head(training: Training) -> None:
    """Compare the head's loss and gradients with the plain formula's in float32."""
    head = training.new_head()
    batch = training.new_batch()
    with training.autocast():
        loss = head(batch.embeddings, batch.labels)
    embeddings_gradient, weight_gradient = torch.autograd.grad(
        loss, [batch.embeddings, head.weight]
    )

    # The gradient tells which classes were sampled. If it lacks one that counts, the loss differs.
    is_sampled = weight_gradient.any(1)
    is_sampled[batch.labels] = True
    index = is_sampled.nonzero()[:, 0]
    centres = head.weight.detach()[index].requires_grad_()
    embeddings = batch.embeddings.detach().requires_grad_()
    plain = plain_loss(embeddings, centres, torch.searchsorted(index, batch.labels))
    plain_embeddings_gradient, plain_centres_gradient = torch.autograd.grad(
        plain, [embeddings, centres]
    )

    _require_close(training, "loss", loss.detach(), plain.detach(), floor=1.0)
    _require_close(
        training,
        "gradient of the embeddings",
        embeddings_gradient,
        plain_embeddings_gradient,
        floor=_pull_of_one_sample(training, embeddings),
    )
    _require_close(
        training,
        "gradient of the centres",
        weight_gradient[index],
        plain_centres_gradient,
        floor=_pull_of_one_sample(training, centres),
    )


def _pull_of_one_sample(training: Training, vectors: Tensor) -> float:
    """Estimate the gradient that one misjudged sample gives to one of these vectors."""
    return SCALE / training.sizes.batch / float(vectors.detach().norm(dim=1).mean())


def _require_close(
    training: Training, name: str, found: Tensor, expected: Tensor, *, floor: float
) -> None:
    """Compare relative to at least `floor`, since a result near zero is all rounding."""
    tolerance = _TOLERANCES[training.dtype]
    error = float((found - expected).norm()) / max(float(expected.norm()), floor)
    if not error <= tolerance:  # NaN fails too.
        raise WrongResultError(
            f"The head's {name} differs from the plain formula's by {error:.2%}, where rounding "
            f"explains at most {tolerance:.2%}."
        )
