"""`pyshard train`. test_docs.py runs it under torchrun, in the tutorial."""

import ast
import os
import re
import runpy
import shutil
import signal
import subprocess
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

import pyshard
from pyshard import PyshardError, find_checkpoint, open_checkpoint
from pyshard.data import RecordDataset
from pyshard.data.packing import PackOptions, pack
from pyshard.models import ImageInput, create_module
from pyshard.storage.paths import locate
from pyshard.trainer.augmentation import augmented
from pyshard.trainer.loop import Paths, Trainer
from pyshard.trainer.ranks import Ranks
from pyshard.trainer.recipe import Schedule, read_recipe
from tests.data_sets.people import write_people
from tests.notices import ANY, allow
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[2]
SMALL = [
    "backbone.params={embedding_size: 32, width: 0.25, depth: 0.1, input_size: [32, 32]}",
    "input_size=[3, 32, 32]",
    *("batch_size=8", "workers=0", "log_every=1", "steps=12", "jitter=0.02"),
]
SETTINGS = " ".join(f"--set '{each}'" for each in SMALL)
LINEAR = f"backbone={{name: {__name__}.linear}}"
EVERY_CHANGE = "augment={shrink: 0.3, blur: 0.3, colour: 0.5, grey: 0.2}"


def linear(dropout=0.0):
    """With no BatchNorm, it trains alike on any number of ranks."""
    return nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(3 * 32 * 32, 16))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Six people with six images each, and pairs of three others."""
    folder = tmp_path_factory.mktemp("data")
    people = write_people(folder / "people", 9)
    pack([people], folder / "set", PackOptions(held_out=3), lambda *_: None)
    return folder / "set"


def train(data, output, *changes, config="small", terminate_at=None, device="cpu", **paths):
    """Return what it prints. SIGTERM reaches the last rank."""
    device = torch.empty(0, device=device).device
    ranks = Ranks.of_process_group(device) if dist.is_initialized() else Ranks(device)
    lines, recipe = [], read_recipe(str(config), [*SMALL, *changes])
    paths = Paths(data=[str(data)], output=str(output), **paths)
    trainer = Trainer(recipe, paths, ranks, lines.append)
    step = trainer.model.step

    def step_and_terminate(*arguments):
        if trainer.step + 1 == terminate_at and ranks.rank == ranks.size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(*arguments)

    trainer.model.step = step_and_terminate
    trainer.run()
    return "\n".join(lines)


def losses(text):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]


def weights(output, best=False):
    checkpoint = open_checkpoint(find_checkpoint(output, best=best))
    return {"head": checkpoint.read("weight"), **checkpoint.model_state}


@pytest.mark.parametrize(
    "changes",
    [
        [EVERY_CHANGE, "workers=2", "margin={name: CurricularFace}", "sample_rate=0.5"],
        [LINEAR, "backbone.params.dropout=0.3", "optimizer=adamw", "lr=1e-3", "precision=float16"],
        ["accumulate=2", "warmup_epochs=2", "sub_centres=2", "margin={name: mv-softmax}"],
    ],
    ids=["workers", "adamw", "accumulation"],
)
def test_a_stopped_run_goes_on_exactly(data, tmp_path, changes):
    whole = train(data, tmp_path / "whole", *changes)
    parts = [train(data, tmp_path / "parts", *changes, terminate_at=step) for step in (3, 8, None)]
    assert "Stopped by SIGTERM, and saved step 3" in parts[0]
    assert "Resumed at step 8" in parts[2]
    assert losses("".join(parts)) == losses(whole)
    np.testing.assert_equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert "complete" in train(data, tmp_path / "parts", *changes)


def test_a_run_of_version_0_2_is_scored_and_resumed(run):
    subprocess.run(["tar", "-xf", ROOT / "tests/data/trainer-run.tar.xz"], check=True)
    assert "43.33%" in run("evaluate run set/pairs.bin")[1]
    tiny = "backbone.params={embedding_size: 8, width: 0.125, depth: 0.1, input_size: [32, 32]}"
    text = train("set", "run", tiny, terminate_at=4, pairs=["set/pairs.bin"])
    assert losses(text) == pytest.approx([9.951], abs=0.01)


def train_with_pairs(data, output, terminate_at):
    changes = LINEAR, EVERY_CHANGE, "accumulate=2", "lr=0.002", "evaluate_every=4"
    return train(data, output, *changes, terminate_at=terminate_at, pairs=[str(data / "pairs.bin")])


def test_another_rank_count_has_the_same_samples_schedule_and_scores(data, tmp_path):
    before, silent = run_ranks(2, train_with_pairs, data, tmp_path / "run", 5)
    after = train_with_pairs(data, tmp_path / "run", None)
    whole = train_with_pairs(data, tmp_path / "whole", None)
    assert (silent, len(losses(before))) == ("", 5)
    assert losses(before + after) == pytest.approx(losses(whole), abs=2e-3)
    assert re.findall(r"\S+% on", before + after) == re.findall(r"\S+% on", whole) != []


def test_a_run_learns_and_its_folder_is_scored_and_exported_with_no_configuration(data, run):
    status, out, _ = run(
        f"train small --data {data} --output run --pairs {data}/pairs.bin "
        + SETTINGS.replace("{", "{{").replace("}", "}}")
        + " --set steps=40 --set evaluate_every=10"
    )
    assert status == 0
    assert np.mean(losses(out)[-5:]) < np.mean(losses(out)[:5]) / 2
    assert re.search(r"images/s, \d+% waiting for data, 0:\d\d:\d\d left", out)
    scores = re.findall(r"([\d.]+%) on", out)
    best = max(scores, key=lambda score: float(score[:-1]))
    _, table, note = run(f"evaluate run {data}/pairs.bin")
    assert (f" {best} +-" in table, "run/best" in note) == (True, True)
    assert run("export run face.onnx")[0] == 0
    assert f" {best} +-" in run(f"evaluate face.onnx {data}/pairs.bin")[1]

    events = EventAccumulator("run/tensorboard").Reload()
    recorded = [each.value for each in events.Scalars("train/loss")]
    assert recorded == pytest.approx(losses(out), abs=1e-3)
    assert len(events.Scalars(f"pairs/{data}/pairs.bin")) == len(scores) == 4


def test_the_best_step_outlives_worse_ones_and_never_goes_stale(data, tmp_path, monkeypatch):
    scores = iter([0.6, 0.9, 0.7, 0.8, 0.8, 0.8])
    monkeypatch.setattr("pyshard.trainer.loop.PairSet.accuracy", lambda *_: next(scores))
    options = {"pairs": [str(data / "pairs.bin")]}
    train(data, tmp_path, "evaluate_every=2", terminate_at=4, **options)
    at_step_4 = weights(tmp_path)
    with pytest.raises(PyshardError, match="Pass --pairs"):
        train(data, tmp_path, "evaluate_every=2")
    train(data, tmp_path, "evaluate_every=2", **options)
    np.testing.assert_equal(weights(tmp_path, best=True), at_step_4)


@allow(ANY)
def test_a_run_that_diverges_stops_and_keeps_its_sound_step(data, tmp_path):
    train(data, tmp_path, terminate_at=2)
    sound = weights(tmp_path)
    with pytest.raises(PyshardError, match=r"not finite.*lower lr"):
        train(data, tmp_path, "lr=1e30", "save_every=6", "keep=1", "log_every=50")
    np.testing.assert_equal(weights(tmp_path), sound)


def test_a_run_resumes_only_on_its_own_data(data, tmp_path):
    (tmp_path / "map.txt").write_text("5\n4\n3\n2\n1\n0\n")
    options = PackOptions(label_map=locate(tmp_path / "map.txt", "map"))
    pack([data], tmp_path / "relabelled", options, lambda *_: None)
    train(data, tmp_path / "run", terminate_at=2)
    with pytest.raises(PyshardError, match="has other data"):
        train(tmp_path / "relabelled", tmp_path / "run")
    assert "Resumed" in train(shutil.copytree(data, tmp_path / "moved"), tmp_path / "run")


def test_a_recorded_network_that_is_code_needs_trust(data, run):
    train(data, "run", LINEAR, "steps=1")
    assert "pass --trust" in run(f"evaluate run {data}/pairs.bin")[2]
    assert run(f"evaluate run {data}/pairs.bin --trust")[0] == 0


def first_update(data, output, *changes):
    """The loss of one step of plain SGD at rate 1, and the length of the backbone's change."""
    plain = LINEAR, "steps=1", "weight_decay=0"
    train(data, output / "start", *plain, "lr=0")
    (loss,) = losses(train(data, output / "end", *plain, "lr=1", *changes))
    start, end = weights(output / "start"), weights(output / "end")
    return loss, np.sqrt(sum(np.square(end[k] - start[k]).sum() for k in ("2.weight", "2.bias")))


def test_clipping_the_filter_and_bfloat16_reach_the_step(data, tmp_path):
    loss, length = first_update(data, tmp_path / "plain", "clip_norm=null")
    assert length > 1
    assert first_update(data, tmp_path / "clip", "clip_norm=0.5") == pytest.approx(
        (loss, 0.5), 1e-4
    )
    assert first_update(data, tmp_path / "filter", "margin.filter_threshold=0.01")[0] < loss - 0.1
    narrow = first_update(data, tmp_path / "narrow", "clip_norm=null", "precision=bfloat16")
    assert narrow[1] != length
    assert narrow == pytest.approx((loss, length), 0.05)


def test_several_sets_train_as_one(data, run):
    shutil.copytree(data, "other")
    settings = SETTINGS.replace("{", "{{").replace("}", "}}")
    output = run(f"train small --data {data} --data other --output run {settings} --set steps=1")[1]
    assert "72 images in 12 classes" in output
    assert open_checkpoint(find_checkpoint("run")).num_classes == 12


def test_activation_checkpointing_changes_nothing(data, tmp_path):
    for name, flag in (("plain", "false"), ("recomputed", "true")):
        train(data, tmp_path / name, "steps=3", f"checkpoint_activations={flag}")
    plain, recomputed = weights(tmp_path / "plain"), weights(tmp_path / "recomputed")
    counters = [key for key in plain if key.endswith("num_batches_tracked")]
    assert any(recomputed[key] > plain[key] for key in counters)
    for key in plain.keys() - set(counters):
        np.testing.assert_equal(plain[key], recomputed[key])


def test_a_bad_record_stops_the_run_by_its_key_unless_it_is_allowed(data, tmp_path):
    broken = shutil.copytree(data, tmp_path / "set")
    content, image = (broken / "train.rec").read_bytes(), RecordDataset(data).encoded(17)
    (broken / "train.rec").write_bytes(content.replace(image, b"X" * len(image)))
    with pytest.raises(PyshardError, match=r"record 17 is not a JPEG.*after step (\d+)") as raised:
        train(broken, tmp_path / "run", "workers=1")
    step = re.search(r"after step (\d+)", str(raised.value))[1]
    text = train(broken, tmp_path / "run", "max_bad_records=1")
    assert f"Resumed at step {step}," in text
    assert (text.count("record 17"), "step 12 of 12" in text) == (1, True)


def test_init_takes_a_run_or_a_backbone(data, tmp_path):
    train(data, tmp_path / "first", "steps=2")
    first = weights(tmp_path / "first")
    torch.save({k: torch.tensor(v) for k, v in first.items() if k != "head"}, tmp_path / "net.pt")
    for number, (source, count) in enumerate([("first", 1), ("net.pt", 1), ("first", 2)]):
        changes = "lr=0", "steps=1", "seed=5", f"sub_centres={count}"
        text = train(data, tmp_path / f"{number}", *changes, init=str(tmp_path / source))
        found = weights(tmp_path / f"{number}")
        np.testing.assert_equal(found["linear.weight"], first["linear.weight"])
        assert np.array_equal(found["head"], first["head"]) == (number == 0)
        assert ("head is new" in text) == (number > 0)


@allow(ANY)
def test_resume_takes_over_another_trainers_run(data, tmp_path):
    whole = train(data, tmp_path / "whole")
    train(data, tmp_path / "half", terminate_at=6)
    source = find_checkpoint(tmp_path / "half")
    pyshard.convert(source, tmp_path / "theirs", format="arcface-torch", world_size=2)
    text = train(data, tmp_path / "run", resume=str(tmp_path / "theirs"))
    assert "Took over the run at step 6" in text
    assert losses(text) == losses(whole)[6:]
    with pytest.raises(PyshardError, match="is at step 6"):
        train(data, tmp_path / "short", "steps=6", resume=str(tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("learning_rate=1", "no key 'learning_rate'"),
        ("warmup_step=1", "Did you mean 'warmup_steps'"),
        ("augment.gray=1", "Did you mean 'grey'"),
        ("margin.scal=1", "Did you mean 'scale'"),
        ("margin.straight_through='no'", "true or false"),
        ("margin.name=arkface", "Did you mean 'arcface'"),
        ("backbone.params.widht=1", "widht"),
        ("optimizer=adam", "Did you mean 'adamw'"),
        ("epochs=2", "either steps or epochs"),
        ("lr=fast", "lr must be a number"),
        ("sample_rate=10", "from 0 to 1"),
        ("warmup_steps=12", "more than its warm-up"),
        ("batch_size=64", "do not fill one batch"),
        ("input_size=[3, 112, 112]", "does not take images"),
        ("lr", "KEY=VALUE"),
    ],
)
def test_a_wrong_recipe_is_refused_before_anything_is_written(data, tmp_path, change, message):
    with pytest.raises(PyshardError, match=message):
        train(data, tmp_path / "run", change)
    assert not (tmp_path / "run").exists()


def test_a_wrong_place_is_refused_before_the_first_step(data, tmp_path):
    with pytest.raises(PyshardError, match="pyshard pack"):
        train(data.parent / "people", tmp_path / "run")
    with pytest.raises(PyshardError, match="Cannot"):
        train(data, data / "property" / "run")
    train(data, tmp_path / "run", terminate_at=2)
    for change in ("batch_size=4", "backbone.params.width=0.5", "optimizer=adamw", "seed=1"):
        with pytest.raises(PyshardError, match=r"new (output )?folder") as raised:
            train(data, tmp_path / "run", change)
        assert "strict=" not in str(raised.value)
    text = train(data, tmp_path / "run", "batch_size=4", "accumulate=2", "steps=3")
    assert "steps was 12 and is now 3" in text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["faces.yaml", "ms1mv3_r50.yaml"])
def test_the_example_recipes_train_as_they_are(data, tmp_path, name, device):
    config = ROOT / "examples" / name
    train(data, tmp_path, LINEAR, "steps=20", "jitter=0", config=config, device=device)
    # A scaler skips steps until its scale fits, and only then is there any momentum.
    momentum = open_checkpoint(find_checkpoint(tmp_path)).read("momentum")
    assert 0 < np.abs(momentum).max() < np.inf


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("pyshard/trainer/recipes/*")), ids=lambda x: x.stem
)
def test_each_shipped_recipe_builds_its_network(path):
    recipe = read_recipe(path.stem)
    with torch.device("meta"):
        assert create_module(recipe.backbone)(torch.empty(2, *recipe.input_size)).ndim == 2


def test_the_rate_rises_and_falls():
    recipe = read_recipe("ms1mv3_r50", ["epochs=3", "warmup_epochs=1", "power=2"])
    rates = list(map(Schedule(recipe, 2).rate, range(6)))
    assert rates == pytest.approx([0, 0.05, 0.1, 0.1 * 0.75**2, 0.025, 0.1 * 0.25**2])


@pytest.mark.parametrize("name", ["flip", "shrink", "blur", "colour", "grey"])
def test_each_augmentation_changes_its_share_of_the_images(name):
    changes = ["jitter=0", "batch_size=400", "augment.flip=0", f"augment.{name}=0.25"]
    pixels = torch.randint(256, [400, 16, 12, 3], dtype=torch.uint8)
    images = augmented(pixels, read_recipe("small", changes), 0, slice(None))
    plain = (pixels.permute(0, 3, 1, 2) - 127.5) / 127.5
    is_changed = (images - plain).abs().amax((1, 2, 3)) > 1e-4
    assert 70 < is_changed.sum() < 130
    changed, plain = images[is_changed], plain[is_changed]
    if name == "flip":
        assert_close(changed, plain.flip(3))
    elif name == "grey":
        assert_close(changed[:, 0], changed[:, 2], atol=1e-4, rtol=0)
    elif name != "colour":
        assert changed.std() < 0.6 * plain.std()
    assert abs(changed.mean() - plain.mean()) < 0.01


def test_a_grey_model_gets_what_evaluation_gives_it(data):
    recipe = read_recipe("small", ["input_size=[1, 24, 24]", "jitter=0", "augment.flip=0"])
    records = RecordDataset(data)
    images = augmented(torch.tensor(records.pixels(0)[0])[None], recipe, 0, slice(1))
    assert_close(images[0].numpy(), ImageInput([1, 24, 24]).prepare(records[0][0]))


def test_the_trainer_uses_only_public_names():
    public = (ROOT / "tests/data/public-names.txt").read_text()
    for path in ROOT.glob("pyshard/trainer/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            module = getattr(node, "module", "")
            if module.startswith("pyshard") and not module.startswith("pyshard.trainer"):
                assert {name.name for name in node.names} <= set(import_module(module).__all__)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pyshard":
                assert f"pyshard.{node.attr}" in public


def run_plain_loop(data, output, steps):
    runpy.run_path(str(ROOT / "examples/loop.py"))["train"](
        data, output, steps, torch.device("cpu")
    )


def test_the_plain_loop_trains_and_resumes(data, tmp_path):
    run_ranks(2, run_plain_loop, data, tmp_path, 1)
    run_ranks(1, run_plain_loop, data, tmp_path, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000000001", "step-000000002"]
