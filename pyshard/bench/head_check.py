"""The head's loss and gradients, against the plain formula in float32."""

import torch
from torch import Tensor

from pyshard.bench.errors import WrongResultError
from pyshard.bench.head import SCALE, Training, plain_loss

# Relative errors, by the dtype of the products. The scale magnifies a cosine's rounding 64 times.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-2}


def check_head(training: Training) -> None:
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
    """About the gradient that one misjudged sample gives to one of these vectors."""
    return SCALE / training.sizes.batch / float(vectors.detach().norm(dim=1).mean())


def _require_close(
    training: Training, name: str, found: Tensor, expected: Tensor, *, floor: float
) -> None:
    """Errors are relative to at least `floor`, since a result near zero is all rounding."""
    tolerance = _TOLERANCES[training.dtype]
    error = float((found - expected).norm()) / max(float(expected.norm()), floor)
    if not error <= tolerance:  # NaN fails too.
        raise WrongResultError(
            f"The head's {name} differs from the plain formula's by {error:.2%}, where rounding "
            f"explains at most {tolerance:.2%}."
        )
