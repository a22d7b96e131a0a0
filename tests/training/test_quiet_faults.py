"""Uses that would train wrongly with no sign: each gives the right result, or raises."""

import io
import math

import pytest
import torch
from torch import nn

from pyshard import AdaFace, ArcFace, CombinedMargin, CosFace, PartialFC, PyshardError, optim
from tests.ranks import run_ranks, warns_once
from tests.training.reference import batch


@pytest.mark.parametrize("kind", [ArcFace, CosFace, AdaFace])
def test_a_margin_can_be_warmed_up_by_assignment(kind):
    head, expected = PartialFC(8, 50, margin=kind(32, 0)), PartialFC(8, 50, margin=kind(16, 0.3))
    head.margin.margin, head.margin.scale = 0.3, 16
    x, labels = batch(6, 8, 50)
    assert head(x, labels) == expected(x, labels)
    assert repr(head.margin) == repr(expected.margin).replace("16.0", "16")


@pytest.mark.parametrize(
    ("kind", "name"), [(CombinedMargin, "margin"), (ArcFace, "m"), (AdaFace, "m2")]
)
@pytest.mark.parametrize("value", [0.3, torch.tensor(0.3)])
def test_a_setting_that_a_margin_lacks_is_refused(kind, name, value):
    with pytest.raises(PyshardError, match=f"no setting '{name}'"):
        setattr(kind(), name, value)


def test_negative_weights_are_refused():
    with pytest.raises(PyshardError, match=r"cannot be negative, but one is -0\.5"):
        PartialFC(8, 50)(*batch(3, 8, 50), weights=torch.tensor([1, -0.5, 1]))


@pytest.mark.gpu
def test_negative_weights_on_a_gpu_make_the_loss_nan():
    head, samples = PartialFC(8, 50, device="cuda"), batch(3, 8, 50, device="cuda")
    assert head(*samples, weights=torch.tensor([1, -1, 0.0], device="cuda")).isnan()
    assert head(*samples, weights=torch.tensor([1, 2, 0.0], device="cuda")).isfinite()


def skip_with_a_stock_optimizer():
    backbone, head = nn.Linear(8, 8), PartialFC(8, 50)
    parameters = [*backbone.parameters(), head.weight]
    optimizer = torch.optim.AdamW(parameters, weight_decay=0.1)
    before = [each.detach().clone() for each in parameters]
    x, labels = batch(4, 8, 50)
    head(backbone(x), labels).backward()
    if head.rank == 1:
        head.weight.grad[0, 0] = math.nan
    with warns_once("skipped"):
        optimizer.step()
    assert all(map(torch.equal, parameters, before))
    assert not optimizer.state


def refuse_what_would_drift():
    head = PartialFC(8, 50)
    head(*batch(4, 8, 50)).backward()
    if hasattr(torch.nn.utils, "get_total_norm"):
        with pytest.raises(PyshardError, match=r"pyshard\.optim\.clip_grad_norm_"):
            torch.nn.utils.get_total_norm([head.weight.grad])
    with pytest.raises(PyshardError, match="LBFGS sees only"):
        torch.optim.LBFGS([head.weight]).step(lambda: 0.0)


def load_rank_0s_state(kind):
    head = PartialFC(8, 50)
    old, new = (kind([head.weight], lr=0.1, momentum=0.9) for _ in range(2))
    head(*batch(4, 8, 50)).backward()
    old.step()
    torch.save(old.state_dict(), file := io.BytesIO())
    saved = [file.getvalue()]
    new.load_state_dict(torch.load(io.BytesIO(saved[0])))
    new.step()
    assert list(new.state[head.weight]) == ["momentum_buffer"]
    torch.distributed.broadcast_object_list(saved)

    def load_and_step():
        new.load_state_dict(torch.load(io.BytesIO(saved[0])))
        new.step()

    if head.rank == 1:
        with pytest.raises(PyshardError, match="state is for classes 0 to 24 of 50"):
            load_and_step()


def on_two_ranks():
    skip_with_a_stock_optimizer()
    refuse_what_would_drift()
    load_rank_0s_state(optim.SGD)
    load_rank_0s_state(torch.optim.SGD)


def test_ranks_do_not_drift_apart_or_take_each_others_state():
    run_ranks(2, on_two_ranks)
