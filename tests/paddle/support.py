"""The head as a dense formula in Paddle's own operators, and the parts of a small run."""

from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from pyshard.head import sampling
from pyshard.head.base import own_shard
from pyshard.paddle.backend import PaddleBackend
from tests.paddle.data import CLASSES, WIDTH, arrays


def assert_close(actual, expected, tolerance=1e-5):
    """By the relative L2 distance."""
    actual, expected = (np.asarray(numbers(x), np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    distance = np.linalg.norm(actual - expected)
    assert distance <= tolerance * np.linalg.norm(expected), (distance, np.linalg.norm(expected))


def numbers(value):
    return value.astype("float64").numpy() if isinstance(value, paddle.Tensor) else value


def batch(step=0, size=12, width=WIDTH, classes=CLASSES, *, rows=slice(None), dtype="float32"):
    inputs, labels = arrays(step, size, width, classes)
    embeddings = paddle.to_tensor(inputs[rows].astype(dtype), stop_gradient=False)
    return embeddings, paddle.to_tensor(labels[rows])


def plain_loss(embeddings, weight, labels, target=None, *, scale=64, threshold=0, classes=None):
    """`target` maps each sample's own cosine and its norm. By default it is ArcFace's."""
    cosines = functional.normalize(embeddings) @ functional.normalize(weight).T
    is_own = functional.one_hot(labels, weight.shape[0]).astype(cosines.dtype)
    own = (cosines * is_own).sum(1)
    own = target(own, (embeddings**2).sum(1).sqrt()) if target else (own.acos() + 0.5).cos()
    if threshold:
        cosines = cosines * (cosines <= threshold).astype(cosines.dtype)
    logits = scale * (is_own * own[:, None] + (1 - is_own) * cosines)
    if classes is not None:
        penalty = np.where(np.isin(np.arange(weight.shape[0]), classes), 0, -1e4)
        logits = logits + paddle.to_tensor(penalty).astype(logits.dtype)
    return (paddle.logsumexp(logits, 1) - scale * own).mean()


def next_sample(head, labels):
    """The classes that a head on one rank will look at."""
    options = {"rate": head.sample_rate, "labels": labels, "ignore_index": None}
    draws, backend = paddle.to_tensor([head.draw]), PaddleBackend(head.weight)
    return sampling.sample_classes(own_shard(head), backend, draws=draws, **options).index.numpy()


def parameter_like(tensor, dtype=None):
    initializer = nn.initializer.Assign(tensor.detach().astype(dtype or tensor.dtype))
    return paddle.create_parameter(
        tensor.shape, dtype or tensor.dtype, None, None, False, initializer
    )


def backbone(seed=0):
    """It is square, so that its transpose would fit too."""
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight.set_value(arrays(1000 + seed, WIDTH)[0])
    return layer


def loss_scaler(scale=1024.0):
    """A GradScaler that works on the host, where Paddle would turn it off."""
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        scaler = paddle.amp.GradScaler()
    # After an overflow it prints float(_scale), which NumPy 2.4 allows only with no axes.
    scaler._scale = paddle.to_tensor(scale)
    return scaler


def scaled(scaler, loss):
    with mock.patch.object(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16"):
        return scaler.scale(loss)
