"""Three real processes without torch. Starting them is slow, so they make all checks in one go."""

import sys

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

from pyshard import PyshardError
from pyshard.paddle import (
    AdaFace,
    ArcFace,
    CurricularFace,
    Momentum,
    MVSoftmax,
    PartialFC,
    load_training_state,
    save_training_state,
)
from tests.paddle import runs
from tests.paddle.data import CLASSES, WIDTH
from tests.paddle.ranks import run_ranks
from tests.paddle.support import assert_close, batch, loss_scaler, scaled

# Each rank's share of a step's batch.
SHARES = [(4, 4, 4), (0, 7, 1), (0, 0, 0), (9, 0, 30), (1, 1, 0)]


def train_whole(kind):
    state = runs.whole(kind)
    return runs.train(state, range(4)), runs.weights(state)


def train_unevenly(num_classes, dtype, margin=ArcFace, sub_centres=1):
    options = {"dtype": dtype, "margin": margin(), "sub_centres": sub_centres}
    head = PartialFC(WIDTH, num_classes, sample_rate=0.5, **options)
    optimizer = Momentum(0.001, 0.9, head.parameters(), grad_clip=nn.ClipGradByGlobalNorm(5))
    rank, results = dist.get_rank(), []
    for step, shares in enumerate(SHARES):
        is_split = dist.get_world_size() > 1
        rows = slice(sum(shares[:rank]), sum(shares[: rank + 1])) if is_split else slice(None)
        embeddings, labels = batch(step, sum(shares), classes=num_classes, rows=rows)
        embeddings.stop_gradient = 0 in embeddings.shape and any(shares)
        loss = head(embeddings, labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        has_rows = embeddings.shape[0]
        results.append((loss.item(), embeddings.grad.numpy() if has_rows else np.empty((0, WIDTH))))
    return results, head.weight.numpy()


def outputs():
    """Of a weighted, smoothed step with ignored samples. Rank 0 has none of the batch."""
    head = PartialFC(WIDTH, CLASSES, sample_rate=0.5, label_smoothing=0.1, ignore_index=-100)
    rank, is_split = dist.get_rank(), dist.get_world_size() > 1
    rows = [slice(0), slice(9), slice(9, None)][rank] if is_split else slice(None)
    embeddings, _ = batch(rows=rows)
    labels = paddle.to_tensor(np.where(np.arange(12) % 4, batch()[1].numpy(), -100)[rows])
    weights = paddle.to_tensor(np.arange(1.0, 13)[rows])
    found = head(embeddings, labels, weights=weights, details=True)
    found.loss.backward()
    own = [*found[1:], *head.topk(embeddings, 40), head.weight.grad]
    return found.loss.item(), [each.numpy() for each in own]


def train_in_groups():
    """Ranks 0 and 2 share a head, and rank 1 has its own."""
    pair, single = dist.new_group([0, 2]), dist.new_group([1])
    rank = dist.get_rank()
    head = PartialFC(WIDTH, CLASSES, group=single if rank == 1 else pair)
    rows = [slice(5), slice(None), slice(5, None)][rank]
    return head.partition.world_size, head(*batch(rows=rows)).item()


def overflow_on_one_rank():
    head, scaler = PartialFC(WIDTH, CLASSES), loss_scaler()
    optimizer, before = Momentum(0.1, 0.9, head.parameters()), head.weight.numpy()
    loss = head(*batch()) + (np.inf if dist.get_rank() == 1 else 0) * head.weight.sum()
    scaled(scaler, loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return np.array_equal(head.weight.numpy(), before), scaler.state_dict()["scale"].item()


def with_gradient():
    head = PartialFC(WIDTH, CLASSES)
    head(*batch()).backward()
    return head.parameters()


def on_rank(rank, wrong, right):
    return wrong if dist.get_rank() == rank else right


def load_rank_0s(owner):
    """Rank 0 loads rank 1's."""
    state = {name: value.numpy() for name, value in owner.state_dict().items()}
    dist.all_gather_object(states := [], state)
    owner.set_state_dict(states[on_rank(0, 1, 0)])


def mistakes(folder):
    head, (embeddings, labels) = PartialFC(WIDTH, 99), batch(classes=99)
    clip = nn.ClipGradByGlobalNorm(1)
    save_training_state(folder / "good", {"head": head})
    return {
        "On rank 2: Labels must be from 0 to 98, but the batch has 99": lambda: head(
            embeddings, on_rank(2, labels * 0 + 99, labels)
        ),
        "On rank 1: embeddings must have": lambda: head(
            on_rank(1, embeddings[:, 1:], embeddings), labels
        ),
        "On rank 0: labels must be a tensor": lambda: head(embeddings, on_rank(0, None, labels)),
        "head must be the same": lambda: PartialFC(WIDTH, on_rank(1, 100, 99))(embeddings, labels),
        "clip_grad_norm_ would see only": lambda: nn.utils.clip_grad_norm_(with_gradient(), 1),
        "ClipGradByGlobalNorm would see only": lambda: paddle.optimizer.Momentum(
            parameters=with_gradient(), grad_clip=clip
        ).step(),
        "'weight' holds classes": lambda: load_rank_0s(nn.Sequential(head)),
        "'pyshard_head0' holds classes": lambda: load_rank_0s(Momentum(parameters=[head.weight])),
        "cannot be stored": lambda: save_training_state(folder / "bad", {"a": head, "b": sys}),
        "must pass the same path": lambda: save_training_state(
            folder / str(head.rank), {"head": head}
        ),
        "On rank 1: Cannot": lambda: load_training_state(
            folder / on_rank(1, "none", "good"), {"head": head}
        ),
    }


def errors(folder):
    found = {}
    for expected, mistake in mistakes(folder).items():
        with pytest.raises(PyshardError) as raised:
            mistake()
        found[expected] = str(raised.value)
    return found


UNEVEN = [(CLASSES, "float32"), (2, "float32"), (CLASSES, "float64")]
UNEVEN += [(CLASSES, "float32", margin, 3) for margin in (AdaFace, CurricularFace, MVSoftmax)]
UNEVEN += [(2, "float32", CurricularFace, 2)]


def dominant(num_classes):
    """Only the last rank has any batches."""
    head = PartialFC(WIDTH, num_classes, sub_centres=3)
    steps = range(100) if dist.get_rank() == dist.get_world_size() - 1 else ()
    batches = (batch(step, classes=num_classes) for step in steps)
    return head.with_dominant_sub_centres(batches).weight.numpy()


def everything(folder):
    with pytest.raises(ModuleNotFoundError):
        import torch  # noqa: F401
    return {
        **{kind: train_whole(kind) for kind in runs.OPTIONS},
        **{case: train_unevenly(*case) for case in UNEVEN},
        **{count: dominant(count) for count in (2, 20)},
        "outputs": outputs(),
        "groups": train_in_groups(),
        "overflow": overflow_on_one_rank(),
        "errors": errors(folder),
    }


@pytest.fixture(scope="module")
def of_ranks(tmp_path_factory):
    results = run_ranks(3, everything, tmp_path_factory.mktemp("ranks"))
    return {name: [each[name] for each in results] for name in results[0]}


@pytest.mark.parametrize("kind", runs.OPTIONS)
def test_inside_data_parallel_a_clipped_run_is_that_of_one_process(of_ranks, kind):
    expected_losses, expected = train_whole(kind)
    losses, weights = zip(*of_ranks[kind], strict=True)
    assert losses[0] == losses[1] == losses[2]
    assert_close(losses[0], expected_losses)
    for name, values in runs.joined(weights).items():
        assert_close(values, expected[name])


@pytest.mark.parametrize("case", UNEVEN, ids=str)
def test_batches_and_shards_may_be_uneven_or_empty(of_ranks, case):
    expected_steps, expected = train_unevenly(*case)
    steps, weights = zip(*of_ranks[case], strict=True)
    assert_close(np.concatenate(weights), expected)
    for (loss, gradient), *found in zip(expected_steps, *steps, strict=True):
        assert_close([each[0] for each in found], [loss] * 3)
        assert_close(np.concatenate([each[1] for each in found]), 3 * gradient, 1e-4)


@pytest.mark.parametrize("num_classes", [2, 20])
def test_the_ranks_vote_together_for_sub_centres(of_ranks, num_classes):
    np.testing.assert_equal(np.concatenate(of_ranks[num_classes]), dominant(num_classes))


def test_a_head_keeps_to_its_group(of_ranks):
    sizes, losses = zip(*of_ranks["groups"], strict=True)
    assert sizes == (2, 1, 2)
    assert_close(losses, [PartialFC(WIDTH, CLASSES)(*batch()).item()] * 3)


def test_all_ranks_skip_one_ranks_overflow_and_keep_one_scale(of_ranks):
    assert of_ranks["overflow"] == [(True, 512)] * 3


def test_a_mistake_raises_on_every_rank(of_ranks):
    for errors in of_ranks["errors"]:
        assert {
            expected: found for expected, found in errors.items() if expected not in found
        } == {}


def test_details_weights_smoothing_and_topk_are_those_of_one_process(of_ranks):
    (losses, arrays), (loss, expected) = zip(*of_ranks["outputs"], strict=True), outputs()
    assert losses == pytest.approx([loss] * 3)
    for parts, whole in zip(zip(*arrays, strict=True), expected, strict=True):
        assert_close(np.concatenate(parts), whole)
