"""Objects that are pickled whole: release 0.1's still open, and new ones name only public classes.

`python -m tests.training.test_pickles`, run with that release, wrote `RELEASED`.
"""

import copy
import io
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import pyshard
from pyshard import compat, optim

DATA = Path(__file__).parents[1] / "data"
RELEASED = DATA / "head" / "pickled-objects-0.1.0.zip"
EMBEDDINGS, LABELS = np.sin(np.arange(12, dtype="float32")).reshape(3, 4), np.array([0, 5, 8])


def torch_run(head, kind=optim.SGD, **options):
    return torch.nn.ModuleDict({"head": head}), kind(head.parameters(), 0.01, **options)


def torch_head(margin):
    return pyshard.PartialFC(4, 20, margin=margin, sample_rate=0.5, seed=3)


def paddle_head(margin):
    margin = getattr(pyshard.paddle, margin)()
    return pyshard.paddle.PartialFC(4, 20, margin=margin, sample_rate=0.5, seed=3)


MARGINS = ("Margin", "CombinedMargin", "ArcFace", "CosFace")
OBJECTS = {
    **{m: lambda m=m: torch_run(torch_head(getattr(pyshard, m)()), momentum=0.9) for m in MARGINS},
    "AdaFace": lambda: torch_run(torch_head(pyshard.AdaFace()), optim.AdamW, unsampled="frozen"),
    "compat": lambda: torch_run(
        compat.PartialFC_V2(compat.CombinedMarginLoss(64, 1, 0.5, 0), 4, 20, 0.5),
        torch.optim.SGD,
        momentum=0.9,
    ),
    "sampler": lambda: pyshard.ElasticBatchSampler(20, 4, seed=1),
    **{f"paddle.{m}": lambda m=m: paddle_head(m) for m in MARGINS},
}


def step(value):
    """Train for one step, and return its loss, or a sampler's batch."""
    if isinstance(value, pyshard.ElasticBatchSampler):
        return next(iter(value))
    if isinstance(value, tuple):
        model, optimizer = value
        loss = model["head"](torch.from_numpy(EMBEDDINGS), torch.from_numpy(LABELS))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()
    import paddle

    optimizer = pyshard.paddle.Momentum(0.01, parameters=value.parameters())
    loss = value(paddle.to_tensor(EMBEDDINGS), paddle.to_tensor(LABELS))
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return loss.item()


def after_a_step(name):
    if name.startswith("paddle"):
        pytest.importorskip("paddle")
    torch.manual_seed(0)
    value = OBJECTS[name]()
    step(value)
    return value


def assert_go_on_alike(first, second):
    for _ in range(3):
        assert step(first) == pytest.approx(step(second), rel=1e-4)


def our_globals(data):
    """Unpickle, and return the names that the pickle looked up in pyshard."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    return {name for name in names if name.startswith("pyshard.")}


@pytest.mark.parametrize("name", OBJECTS)
def test_what_the_release_pickled_trains_on(name):
    expected = after_a_step(name)
    with zipfile.ZipFile(RELEASED) as archive:
        assert_go_on_alike(pickle.loads(archive.read(name)), expected)


def test_an_old_pickle_opens_before_pyshard_is_imported():
    path = DATA / "head" / "pickled-0.1.0.pt"
    code = f"import torch; assert torch.load({str(path)!r}, weights_only=False).draw == 1"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", OBJECTS)
def test_a_new_pickle_names_only_public_classes_and_trains_on(name):
    value = after_a_step(name)
    data = pickle.dumps(value)
    public = {line.partition("(")[0] for line in (DATA / "public-names.txt").read_text().split()}
    assert set() < our_globals(data) <= public
    assert_go_on_alike(pickle.loads(data), value)


def test_every_margin_is_pickled_by_its_public_path():
    classes = [getattr(pyshard, name) for name in pyshard.__all__]
    margins = [x for x in classes if isinstance(x, type) and issubclass(x, pyshard.Margin)]
    assert {margin.__module__ for margin in margins} == {"pyshard"}


def test_a_copy_shares_the_process_group_that_no_pickle_could_hold(tmp_path):
    dist = torch.distributed
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        head = pyshard.PartialFC(4, 20, group=dist.group.WORLD)
        assert copy.deepcopy(head)._shard.comm.group is dist.group.WORLD
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    with zipfile.ZipFile(RELEASED, "x", zipfile.ZIP_DEFLATED) as archive:
        for each in OBJECTS:
            archive.writestr(each, pickle.dumps(after_a_step(each)))
