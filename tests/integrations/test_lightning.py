import os
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.testing import assert_close

import pyshard
from pyshard import PyshardError, optim
from pyshard.integrations.lightning import PartialFCStrategy
from tests.checkpoint.cases import DATA
from tests.integrations import recipe
from tests.integrations.recipe import run_ranks
from tests.storage.s3 import with_environment

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Faces(lightning.LightningModule):
    def __init__(self, built_in="__init__", kind=optim.SGD):
        super().__init__()
        self.kind = kind
        self.backbone = recipe.backbone()
        self.head = recipe.head() if built_in == "__init__" else None

    def setup(self, stage):
        self.head = self.head or recipe.head()

    def train_dataloader(self):
        return recipe.loader()

    def training_step(self, batch):
        images, labels = batch
        # Best at the second step, and worse with each one further from it.
        self.log("score", -abs(self.global_step - 1.2))
        return self.head(self.backbone(images), labels)

    def validation_step(self, batch):
        self.log("loss", self.head(self.backbone(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = recipe.optimizer(self, kind=self.kind)
        return [optimizer], [{"scheduler": recipe.schedule(optimizer), "interval": "step"}]


def trainer(steps, **options):
    if dist.is_initialized() and "MASTER_PORT" not in os.environ:
        recipe.as_under_torchrun()
    defaults = {
        "accelerator": "cpu",
        "devices": int(os.environ.get("WORLD_SIZE", 1)),
        "strategy": PartialFCStrategy(),
        "max_steps": steps,
        "gradient_clip_val": recipe.MAX_NORM,
        "use_distributed_sampler": False,
        "enable_checkpointing": "callbacks" in options,
        "limit_val_batches": 0,
    }
    return lightning.Trainer(**QUIET | defaults | options)


def fit(folder, steps, model_options, options):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_last=True)
    job, model = trainer(steps, callbacks=[saver], **options), Faces(**model_options)
    job.fit(model, ckpt_path="last")
    recipe.assert_alike_on_all_ranks(model.backbone)
    return len(model.head.weight)


@pytest.mark.parametrize(
    ("built_in", "kind", "accumulate", "stop"),
    [
        ("__init__", optim.SGD, 1, 5),
        ("setup", torch.optim.AdamW, 2, 3),
        ("setup", optim.AdamW, 1, 4),
    ],
)
def test_two_ranks_resume_on_three_as_if_unbroken(tmp_path, built_in, kind, accumulate, stop):
    options = {"built_in": built_in, "kind": kind}, {"accumulate_grad_batches": accumulate}
    assert run_ranks(2, fit, tmp_path, stop, *options) == [51, 50]
    assert run_ranks(3, fit, tmp_path, recipe.STEPS, *options) == [34, 34, 33]
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", "step=10.ckpt"]
    expected = recipe.unbroken(accumulate=accumulate, kind=kind)
    recipe.assert_matches(tmp_path / "last.ckpt", expected)


def fit_in_mixed_precision(path, precision):
    from lightning.pytorch.plugins import MixedPrecision

    # On a CPU, Lightning would put bfloat16 in float16's place, and use no scaler.
    scaler = torch.amp.GradScaler("cpu", 2.0**24) if precision == "16-mixed" else None
    plugin = MixedPrecision(precision, "cpu", scaler)
    job = trainer(40 if scaler else recipe.STEPS, plugins=[plugin])
    job.fit(model := Faces())
    job.save_checkpoint(path)
    recipe.assert_alike_on_all_ranks(model.backbone)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert not torch.equal(model.backbone[0].weight, recipe.backbone()[0].weight)
    return scaler and scaler.get_scale()


def test_mixed_precision(tmp_path):
    run_ranks(2, fit_in_mixed_precision, tmp_path, "bf16-mixed")
    recipe.assert_matches(tmp_path, recipe.unbroken(), tolerance=0.03)
    first, second = run_ranks(2, fit_in_mixed_precision, tmp_path, "16-mixed")
    assert first == second < 2.0**24


def keep_the_best(folder, last):
    saver = ModelCheckpoint(
        folder, "{step}", "score", mode="max", save_top_k=2, every_n_train_steps=1, save_last=last
    )
    job = trainer(5, callbacks=[saver], limit_val_batches=None, num_sanity_val_steps=0)
    job.fit(model := Faces())
    (result,) = job.validate(model, recipe.loader(), ckpt_path="best", verbose=False)
    assert_close(model.backbone.state_dict(), expected_backbone(folder))
    return saver.best_model_path, result["loss"]


def expected_backbone(folder):
    backbone = recipe.backbone()
    pyshard.models.load_checkpoint(backbone, f"{folder}/step=2.ckpt", strict=True)
    return backbone.state_dict()


@pytest.mark.parametrize(("is_remote", "last"), [(False, True), (False, "link"), (True, True)])
def test_the_best_are_kept_and_the_rest_removed(tmp_path, bucket, is_remote, last):
    folder = f"{bucket.url}/run" if is_remote else str(tmp_path)
    (best, loss), other = run_ranks(
        2, with_environment, bucket.environment, keep_the_best, folder, last
    )
    assert (best, loss) == other
    assert best == f"{folder}/step=2.ckpt"
    names = {name.split("/")[1] for name in bucket.names()} or set(os.listdir(tmp_path))
    assert names == {"last.ckpt", "step=2.ckpt", "step=3.ckpt"}
    recipe.assert_matches(best, recipe.unbroken(2))
    assert pyshard.verify(f"{folder}/last.ckpt").ok


def resume_in_a_bucket(folder):
    fit(folder, 2, {}, {})
    with pytest.raises(PyshardError, match=f'Pass ckpt_path="{folder}/last.ckpt"'):
        fit(folder, 4, {}, {})
    resume(f"{folder}/last.ckpt", f"{folder}/final")


def test_the_last_checkpoint_in_a_bucket_is_never_overlooked(bucket):
    run_ranks(2, with_environment, bucket.environment, resume_in_a_bucket, f"{bucket.url}/run")
    recipe.assert_matches(f"{bucket.url}/run/final", recipe.unbroken())


def test_a_head_may_be_built_anywhere_before_the_process_group_but_not_used(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    head = recipe.head()
    with pytest.raises(PyshardError, match="there is no process group"):
        head(torch.ones(1, 8), torch.tensor([0]))


def fit_without_the_strategy(folder):
    job = trainer(1, strategy="ddp", callbacks=[ModelCheckpoint(folder)])
    with pytest.raises(PyshardError, match=r"keep only rank 0's classes.*PartialFCStrategy"):
        job.fit(Faces("setup"))
    assert job.global_step == 0

    # With no checkpoints, it trains rightly.
    job, model = trainer(1, strategy="ddp"), Faces("setup")
    model.setup("fit")
    job.fit(pyshard.exclude_from_ddp(model))
    with pytest.raises(PyshardError, match="keep only rank 0's classes"):
        job.save_checkpoint(folder / "last.ckpt")

    job = trainer(1, callbacks=[ModelCheckpoint(folder), WeightAveraging()])
    with pytest.raises(PyshardError, match="WeightAveraging keeps its own copy"):
        job.fit(Faces())
    assert job.global_step == 0


def test_what_would_save_only_rank_0s_classes_is_refused(tmp_path):
    run_ranks(2, fit_without_the_strategy, tmp_path)
    assert not os.listdir(tmp_path)


class Averaged(Faces):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: v * 1.5 for k, v in checkpoint["state_dict"].items()}


def save_an_average(path):
    (job := trainer(1)).fit(Averaged())
    with pytest.raises(PyshardError, match="keeps its own copy of the head"):
        job.save_checkpoint(path)


def test_an_averaged_backbone_is_not_saved_with_the_live_head(tmp_path):
    run_ranks(1, save_an_average, tmp_path / "last.ckpt")


class Requeued(Faces):
    def training_step(self, batch):
        if (self.global_step, self.global_rank) == (3, 1):
            signal.raise_signal(signal.SIGUSR1)
        return super().training_step(batch)


def fit_under_slurm(folder):
    recipe.as_under_torchrun()
    rank = os.environ["RANK"]
    os.environ |= {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NODEID": "0"}
    os.environ |= {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_ID": "7"}
    os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
    trainer(6, plugins=[SLURMEnvironment()], default_root_dir=folder).fit(Requeued())


def test_slurms_requeue_signal_saves_between_two_steps(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    run_ranks(2, fit_under_slurm, tmp_path)
    assert (tmp_path / "calls").read_text() == "requeue 7\n"
    run_ranks(1, resume, tmp_path / "hpc_ckpt_1.ckpt", tmp_path / "final")
    recipe.assert_matches(tmp_path / "final", recipe.unbroken())


def fit_a_whole_head_without_the_strategy():
    job = trainer(1, strategy="ddp")
    with pytest.raises(PyshardError, match="PartialFCStrategy"):
        job.fit(Faces())


def test_without_the_strategy_a_head_that_was_built_too_early_is_refused():
    run_ranks(2, fit_a_whole_head_without_the_strategy)


def resume(source, destination):
    job = trainer(recipe.STEPS)
    job.fit(Faces(), ckpt_path=source)
    job.save_checkpoint(destination)


def test_a_file_that_one_process_saved_without_the_strategy_resumes_on_two(tmp_path):
    job = trainer(4, strategy="auto")
    job.fit(Faces())
    job.save_checkpoint(tmp_path / "plain.ckpt")
    run_ranks(2, resume, tmp_path / "plain.ckpt", tmp_path / "ours")
    recipe.assert_matches(tmp_path / "ours", recipe.unbroken())


def test_a_run_saved_in_version_1_still_resumes(tmp_path):
    run_ranks(1, resume, DATA / "pyshard-v1" / "lightning", tmp_path)
    recipe.assert_matches(tmp_path, recipe.unbroken())


def train_the_head_alone():
    job, model = trainer(2), Faces()
    model.backbone.requires_grad_(False)
    model.backbone[0].weight += job.global_rank
    job.fit(model)
    recipe.assert_alike_on_all_ranks(model.backbone)
    assert not torch.equal(model.head.weight, recipe.head().weight)


def test_a_frozen_backbone():
    run_ranks(2, train_the_head_alone)


class WithSettings(Faces):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["settings"] = Namespace(path=Path("faces"))

    def on_load_checkpoint(self, checkpoint):
        self.settings = checkpoint["settings"]


def misuse(folder):
    job = trainer(1)
    job.fit(model := WithSettings())
    job.save_checkpoint(folder / "objects")
    with pytest.raises(PyshardError, match="pass trust=True"):
        trainer(2).fit(WithSettings(), ckpt_path=folder / "objects")
    trainer(2, strategy=PartialFCStrategy(trust=True)).fit(model, ckpt_path=folder / "objects")
    assert model.settings.path == Path("faces")

    with pytest.raises(FileExistsError, match="checkpoints are folders"):
        job.save_checkpoint(folder / "file.ckpt")
    pyshard.save_training_state(folder / "plain", {"model": model})
    with pytest.raises(PyshardError, match="not saved by Lightning"):
        trainer(2).fit(Faces(), ckpt_path=folder / "plain")
    with pytest.raises(PyshardError, match="Leave start_method out"):
        PartialFCStrategy(start_method="spawn")


def test_misuse_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "file.ckpt").write_text("precious")
    run_ranks(2, misuse, tmp_path)
    assert (tmp_path / "file.ckpt").read_text() == "precious"


def test_the_older_package_gets_a_strategy_of_its_own_kind():
    script = """
import pytorch_lightning
from pyshard.integrations.lightning import PartialFCStrategy
pytorch_lightning.Trainer(strategy=PartialFCStrategy(), accelerator="cpu", logger=False)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
