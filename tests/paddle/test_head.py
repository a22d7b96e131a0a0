import copy
import gc
import pickle
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch
from paddle import nn
from paddle.amp.auto_cast import amp_initialize
from paddle.distributed.fleet.utils import recompute

import pyshard
from pyshard import _C, PyshardError, PyshardWarning, devices
from pyshard.head import tiles
from pyshard.head.ops import FactoredGradient
from pyshard.paddle import ArcFace, CombinedMargin, CosFace, Margin, Momentum, PartialFC
from pyshard.paddle import backend as backends
from pyshard.resharding.frameworks import PADDLE
from tests.paddle.data import CLASSES, WIDTH
from tests.paddle.runs import Model
from tests.paddle.support import (
    assert_close,
    backbone,
    batch,
    next_sample,
    parameter_like,
    plain_loss,
)


class Adaptive(Margin):
    def forward(self, cosines, norms):
        return cosines - 0.05 * norms * (1 - cosines) ** 2


MARGINS = {
    "none": (Margin, lambda cosines, _: cosines),
    "arcface": (ArcFace, None),
    "cosface": (CosFace, lambda cosines, _: cosines - 0.4),
    "combined": (
        lambda: CombinedMargin(m1=0.9, m2=0.3, m3=0.2),
        lambda cosines, _: (0.9 * cosines.acos() + 0.3).cos() - 0.2,
    ),
    "own": (Adaptive, Adaptive().forward),
}


def check_against_the_formula(head, target=None, size=12, tolerance=1e-5, **options):
    shape = {"size": size, "width": head.embedding_size, "classes": head.num_classes}
    embeddings, labels = batch(**shape, dtype=str(head.weight.numpy().dtype))
    exact, weight = batch(**shape, dtype="float64")[0], parameter_like(head.weight, "float64")
    classes = next_sample(head, labels) if head.training else None
    expected = plain_loss(exact, weight, labels, target, classes=classes, **options)
    loss = head(embeddings, labels)
    for each in (loss, expected):
        (3 * each).backward()
    assert_close(loss, expected, tolerance)
    assert_close(embeddings.grad, exact.grad, tolerance)
    assert_close(head.weight.grad, weight.grad, tolerance)


@pytest.mark.parametrize("rate", [1, 0.3])
@pytest.mark.parametrize("name", MARGINS)
def test_the_loss_and_both_gradients_are_the_formulas(name, rate):
    margin, target = MARGINS[name]
    check_against_the_formula(PartialFC(WIDTH, CLASSES, margin=margin(), sample_rate=rate), target)


def test_float64_and_the_filter():
    head = PartialFC(WIDTH, CLASSES, margin=ArcFace(filter_threshold=0.4), dtype="float64")
    check_against_the_formula(head, threshold=0.4, tolerance=1e-10)


@pytest.mark.parametrize("has_out", [backends._HAS_OUT, False])
@pytest.mark.parametrize("budget", [0, 1024 * 37 * 4, 1 << 30])
def test_any_budget_for_logits_gives_the_same_over_several_tiles(monkeypatch, budget, has_out):
    monkeypatch.setattr(tiles, "_HOST_ELEMENTS", 1)
    monkeypatch.setattr(backends, "MIN_POOLED_BYTES", 1024)
    monkeypatch.setattr(backends, "_HAS_OUT", has_out)
    head = PartialFC(13, 5000, sample_rate=0.6, logit_budget=budget)
    check_against_the_formula(head, size=37)


def test_evaluation_looks_at_every_class_and_draws_nothing():
    head = PartialFC(WIDTH, CLASSES, sample_rate=0.1)
    head.eval()
    check_against_the_formula(head)
    assert head.draw == 0


def test_a_small_loss_is_not_rounded_to_zero():
    head = PartialFC(WIDTH, 2, margin=Margin(scale=20))
    head.weight.set_value(paddle.eye(2, WIDTH))
    assert_close(head(paddle.eye(1, WIDTH), paddle.to_tensor([0])), np.exp(-20))


def test_a_seed_gives_torchs_centres():
    expected = pyshard.PartialFC(WIDTH, CLASSES, seed=7).weight.detach().numpy()
    np.testing.assert_equal(PartialFC(WIDTH, CLASSES, seed=7).weight.numpy(), expected)


def test_insightfaces_recorded_steps_are_followed():
    run = np.load(Path(__file__).parents[1] / "data" / "head" / "arcface.npz")
    classes, width = run["initial_weight"].shape
    margin = CombinedMargin(run["scale"].item(), *run["margins"].tolist(), straight_through=True)
    head = PartialFC(width, classes, margin=margin)
    head.weight.set_value(run["initial_weight"])
    optimizer = Momentum(0.1, 0.9, head.parameters(), weight_decay=5e-4)
    for step, lr in enumerate(run["lr"].tolist()):
        optimizer.set_lr(lr)
        embeddings = paddle.to_tensor(run["embeddings"][step], stop_gradient=False)
        head(embeddings, paddle.to_tensor(run["labels"][step])).backward()
        assert_close(embeddings.grad, run["embedding_grad"][step], 1e-4)
        optimizer.step()
        optimizer.clear_grad()
    assert_close(head.weight, run["final_weight"], 1e-4)


def test_strided_embeddings_and_a_column_of_int32_labels_give_the_same_loss():
    head, (embeddings, labels) = PartialFC(WIDTH, CLASSES), batch()
    strided = paddle.concat([embeddings, embeddings]).T.contiguous().T[12:]
    column = paddle.stack([labels * 0, labels], 1).astype("int32")[:, 1:]
    assert head(strided, column).item() == head(embeddings, labels).item()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_embeddings_get_a_gradient_of_their_own_dtype(dtype):
    head, (embeddings, labels) = PartialFC(WIDTH, CLASSES), batch()
    other = embeddings.detach().astype(dtype)
    other.stop_gradient = False
    same = other.detach().astype("float32")
    same.stop_gradient = False
    for each in (other, same):
        head(each, labels).backward()
    assert other.grad.dtype == other.dtype
    assert_close(other.grad, same.grad, 1e-2)


def test_either_side_may_be_frozen():
    head, (embeddings, labels) = PartialFC(WIDTH, CLASSES), batch()
    head(embeddings, labels).backward()
    expected = embeddings.grad.clone(), head.weight.grad.clone()
    head.clear_gradients(set_to_zero=False)
    head(embeddings.detach(), labels).backward()
    assert_close(head.weight.grad, expected[1], 0)
    head.clear_gradients(set_to_zero=False)
    head.weight.trainable = False
    embeddings.clear_gradient()
    head(embeddings, labels).backward()
    assert_close(embeddings.grad, expected[0], 0)
    assert head.weight.grad is None


def test_an_empty_batch_has_no_loss_and_moves_nothing():
    head = PartialFC(WIDTH, CLASSES, sample_rate=0.3)
    optimizer, before = Momentum(0.1, 0.9, head.parameters()), head.weight.numpy()
    loss = head(*batch(size=0))
    loss.backward()
    optimizer.step()
    assert loss.item() == 0
    np.testing.assert_equal(head.weight.numpy(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x[:, 1:], y), r"shape \(batch, 9\)"),
        (lambda x, y: (x.numpy(), y), "must be a tensor"),
        (lambda x, y: (x.astype("int32"), y), "must be floats"),
        (lambda x, y: (x, y.astype("float32")), "labels must be integers"),
        (lambda x, y: (x, y[1:]), "one for each embedding"),
        (lambda x, y: (x, y + CLASSES), "Labels must be from 0 to 100"),
    ],
)
def test_a_wrong_batch_is_refused(change, message):
    with pytest.raises(PyshardError, match=message):
        PartialFC(WIDTH, CLASSES)(*change(*batch()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margin": pyshard.ArcFace()}, r"must be a pyshard\.paddle\.Margin"),
        ({"dtype": "float16"}, "use paddle.amp.auto_cast"),
        ({"sample_rate": 10}, "sample_rate must be"),
        ({"group": [0]}, "new_group"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(PyshardError, match=message):
        PartialFC(WIDTH, CLASSES, **options)


def test_a_launched_process_must_join_its_group_first(monkeypatch):
    monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: 2)
    with pytest.raises(PyshardError, match="init_parallel_env first"):
        PartialFC(WIDTH, CLASSES)


def test_a_step_between_the_two_passes_is_an_error():
    head = PartialFC(WIDTH, CLASSES)
    optimizer = Momentum(0.1, 0.9, head.parameters())
    first, second = head(*batch(0)), head(*batch(1))
    first.backward()
    optimizer.step()
    with pytest.raises(Exception, match="changed since the forward pass"):
        second.backward()


def test_a_second_backward_pass_is_an_error_and_not_a_crash():
    loss = PartialFC(WIDTH, CLASSES)(*batch())
    loss.backward(retain_graph=True)
    with pytest.raises(Exception, match="only once"):
        loss.backward()


@pytest.mark.skipif(paddle.__version__ < "3.3", reason="to_static cannot be told to leave it out")
def test_to_static_leaves_the_head_out_or_refuses_it():
    model = paddle.jit.to_static(Model(), full_graph=False)
    eager = Model()
    for step in range(2):
        assert_close(model(*batch(step)), eager(*batch(step)))
    with pytest.raises(PyshardError, match="backbone alone"):
        paddle.jit.to_static(Model(), full_graph=True)(*batch())


def test_recompute_around_the_head_is_refused():
    head = PartialFC(WIDTH, CLASSES, sample_rate=0.5)
    with pytest.raises(PyshardError, match="backbone alone"):
        recompute(lambda x, labels: head(x, labels), *batch(), preserve_rng_state=False)


def test_slices_must_be_views():
    head = PartialFC(WIDTH, CLASSES)
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        with pytest.raises(PyshardError, match="Leave that flag on"):
            head(*batch())
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})


def test_a_copy_and_a_loaded_state_dict_go_on_with_the_same_samples(tmp_path):
    def model():
        return nn.LayerDict({"net": backbone(), "head": PartialFC(WIDTH, CLASSES, sample_rate=0.2)})

    first, loaded = model(), model()
    optimizer = Momentum(0.1, 0.9, first.parameters())
    first.head(*batch(0)).backward()
    optimizer.step()
    paddle.save(first.state_dict(), str(tmp_path / "model.pdparams"))
    assert loaded.set_state_dict(paddle.load(str(tmp_path / "model.pdparams"))) == ([], [])
    copied, unpickled = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    expected = first.head(*batch(1)).item()
    for other in (loaded, copied, unpickled):
        loss = other.head(*batch(1))
        loss.backward()
        assert loss.item() == expected
        assert other.head.weight.no_sync


def test_mixed_precision_leaves_the_centres_as_they_are():
    model = nn.LayerDict({"net": backbone(), "head": PartialFC(WIDTH, CLASSES)})
    amp_initialize([model], "bfloat16", None)  # What `decorate` does, but not on the host.
    assert (model.net.weight.dtype, model.head.weight.dtype) == (paddle.bfloat16, paddle.float32)


def test_a_steps_memory_is_used_again_without_the_garbage_collector(monkeypatch):
    monkeypatch.setattr(backends, "MIN_POOLED_BYTES", 1024)
    head = PartialFC(WIDTH, CLASSES)
    optimizer = Momentum(0.1, 0.9, head.parameters())
    blocks = []
    gc.disable()
    try:
        for step in range(2):
            head(*batch(step)).backward()
            optimizer.step()
            optimizer.clear_grad()
            blocks.append([weakref.ref(memory._spare) for memory in head._pools])
    finally:
        gc.enable()
    assert all(first() is second() is not None for first, second in zip(*blocks, strict=True))


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("is_read", [False, True])
def test_16_bit_products_train_as_in_torch(monkeypatch, batches, is_read):
    """Only on a GPU does Paddle have them, so here they are rounded from float32."""

    def matmul(_, left, right, out, transposed=None):
        sides = {"transpose_x": transposed == "left", "transpose_y": transposed == "right"}
        product = paddle.matmul(left.astype("float32"), right.astype("float32"), **sides)
        backends.as_numpy(out)[...] = product.numpy()

    monkeypatch.setattr(backends.PaddleBackend, "matmul", matmul)
    monkeypatch.setattr(backends.PaddleBackend, "pooled", lambda self, _, *like: self.empty(*like))
    monkeypatch.setattr(PartialFC, "_compute_dtype", lambda _: "bfloat16")
    head, expected = (
        kind(WIDTH, CLASSES, sample_rate=0.5) for kind in (PartialFC, pyshard.PartialFC)
    )
    optimizer = Momentum(0.1, 0.9, head.parameters(), grad_clip=nn.ClipGradByGlobalNorm(5))
    for step in range(batches):
        head(*batch(step)).backward()
        with torch.autocast("cpu", torch.bfloat16):
            expected(*(torch.from_numpy(each.numpy()) for each in batch(step))).backward()
    assert isinstance(head.weight.pending.rows.stored, FactoredGradient) == (batches == 1)
    if is_read:
        assert_close(head.weight.grad, expected.weight.grad.numpy(), 1e-3)
    optimizer.step()
    pyshard.optim.clip_grad_norm_([expected.weight], 5)
    pyshard.optim.SGD([expected.weight], 0.1, 0.9).step()
    assert_close(head.weight, expected.weight.detach().numpy(), 1e-3)


def test_a_users_margin_takes_an_empty_batch_and_a_hook_sees_a_built_in_one():
    loss = PartialFC(WIDTH, CLASSES, margin=Adaptive())(*batch(size=0))
    loss.backward()
    head, seen = PartialFC(WIDTH, CLASSES), []
    expected = head(*batch())
    head.margin.register_forward_post_hook(lambda _, __, targets: seen.append(targets.shape))
    assert_close(head(*batch()), expected)
    assert (loss.item(), seen) == (0, [[12]])


def on_a_gpu():
    """What a backend asks of a tensor."""
    place = {"is_cpu_place": lambda: False, "is_gpu_place": lambda: True}
    return SimpleNamespace(place=SimpleNamespace(**place, gpu_device_id=lambda: 3))


def test_the_kernels_get_paddles_stream_on_the_centres_gpu(monkeypatch):
    queues = []
    monkeypatch.setattr(devices, "obstacle", lambda kind, ordinal: None)
    monkeypatch.setattr(PADDLE, "stream", lambda ordinal: 100 + ordinal)
    monkeypatch.setattr(_C, "Queue", lambda *where: where)
    monkeypatch.setattr(_C, "run_op", lambda *args: queues.append(args[-1]))
    backends.PaddleBackend(on_a_gpu()).run(None)
    assert queues == [(3, 103)]


def test_without_kernels_the_passes_run_on_copies(monkeypatch):
    monkeypatch.setattr(devices, "obstacle", lambda *_: devices.Obstacle("no nvcc", "Get it."))
    monkeypatch.setattr(backends, "_reported", set())
    with pytest.warns(PyshardWarning, match="copied to the host.*no nvcc"):
        run = backends.PaddleBackend(on_a_gpu()).run

    def trained():
        head = PartialFC(WIDTH, CLASSES, sample_rate=0.5)
        optimizer = Momentum(0.1, 0.9, head.parameters())
        for step in range(2):
            head(*batch(step)).backward()
            optimizer.step()
            optimizer.clear_grad()
        return head.weight

    expected = trained()
    monkeypatch.setattr(backends.PaddleBackend, "run", staticmethod(run))
    monkeypatch.setattr(paddle.Tensor, "cpu", paddle.Tensor.clone)
    assert_close(trained(), expected, 0)
