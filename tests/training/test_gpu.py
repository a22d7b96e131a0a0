"""What only a GPU shows. The kernels' own tests run there too, through the `device` fixture."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import pyshard
from pyshard import AdaFace, PartialFC, Partition, optim
from tests.ranks import run_ranks
from tests.training.reference import batch

pytestmark = pytest.mark.gpu


def train(device, sizes=(5, 3)):
    head, losses = PartialFC(64, 1001, sample_rate=0.2, margin=AdaFace(), device=device), []
    optimizer = optim.SGD([head.weight], 1e-3, momentum=0.9)
    own = Partition(sizes).range(head.rank) if dist.is_initialized() else range(sum(sizes))
    for step in range(4):
        x, labels = batch(sum(sizes), 64, 1001, step, device=device)
        (loss := head(x[own], labels[own].cpu())).backward()
        optim.clip_grad_norm_([head.weight], 50)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return head, optimizer, losses


def train_on_two_ranks():
    head, _, losses = train("cuda")
    return losses, pyshard.redistribute(head.weight, head.partition, Partition([1001])).cpu()


def test_two_ranks_on_a_gpu_train_as_one_does_on_the_cpu():
    head, _, losses = train("cpu")
    assert_close(
        run_ranks(2, train_on_two_ranks)[0], (losses, head.weight.detach()), rtol=1e-4, atol=1e-6
    )


def test_state_is_saved_from_the_gpu_and_loaded_onto_it(tmp_path):
    states = []
    for _ in range(2):
        head, model = (
            PartialFC(512, 7_001, dtype=torch.bfloat16, seed=len(states), device="cuda"),
            torch.nn.BatchNorm1d(512).cuda(),
        )
        states.append(
            {
                "head": head,
                "model": model,
                "optimizer": optim.AdamW([*model.parameters(), head.weight], fused=True),
            }
        )
    saved, loaded = states
    x, labels = batch(8, 512, 7_001, device="cuda")
    saved["head"](saved["model"](x), labels).backward()
    saved["optimizer"].step()
    pyshard.save_training_state(tmp_path, saved)
    expected = torch.rand(3, device="cuda")
    pyshard.load_training_state(tmp_path, loaded)
    assert torch.equal(torch.rand(3, device="cuda"), expected)
    for state in states:
        state["optimizer"].zero_grad()
        state["head"](state["model"](x), labels).backward()
        state["optimizer"].step()
    assert_close(loaded["head"].state_dict(), saved["head"].state_dict())
    assert_close(loaded["model"].state_dict(), saved["model"].state_dict())


@pytest.mark.hardware
def test_rows_past_2_to_the_32_elements_are_updated():
    head = PartialFC(512, 8_400_000, sample_rate=0, dtype=torch.bfloat16, device="cuda")
    before, optimizer = head.weight[-2:].clone(), optim.SGD([head.weight], 1.0)
    head(torch.randn(2, 512, device="cuda"), torch.tensor([0, 8_399_999])).backward()
    optimizer.step()
    assert (head.weight[-2:] != before).any(1).tolist() == [False, True]
    assert 0.008 < before.float().std() < 0.012
