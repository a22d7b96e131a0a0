from functools import partial

import pytest
import torch

import pyshard
from pyshard import Checkpointer, PyshardError, optim
from tests.integrations import recipe
from tests.integrations.recipe import run_ranks


def accelerator(**options):
    from accelerate import Accelerator

    recipe.as_under_torchrun()
    return Accelerator(cpu=True, **options)


def fabric():
    from lightning.fabric import Fabric

    launched = Fabric(accelerator="cpu", strategy="ddp", devices=recipe.as_under_torchrun())
    launched.launch()
    return launched


def train(path, stop, state, backward, clip):
    loader = recipe.loader()
    state["sampler"] = loader.batch_sampler
    step = (pyshard.load_training_state(path, state, missing_ok=True) or {"step": 0})["step"]
    for images, labels in recipe.batches(loader, stop - step):
        backward(state["head"](state["backbone"](images), labels))
        clip([*state["backbone"].parameters(), *state["head"].parameters()], recipe.MAX_NORM)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()
    recipe.assert_alike_on_all_ranks(state["backbone"])
    pyshard.save_training_state(path, state | {"step": stop})


def with_accelerate(path, stop, clipping, kind):
    framework = accelerator(step_scheduler_with_optimizer=False)
    backbone, head = recipe.backbone(), recipe.head()
    optimizer = recipe.optimizer(backbone, head, kind=kind)
    prepared = framework.prepare(backbone, optimizer, recipe.schedule(optimizer))
    state = dict(zip(["backbone", "optimizer", "schedule"], prepared, strict=True), head=head)
    clip = optim.clip_grad_norm_ if clipping == "ours" else framework.clip_grad_norm_
    train(path, stop, state, framework.backward, clip)


def with_fabric(path, stop, clipping, kind):
    framework = fabric()
    backbone, head = recipe.backbone(), recipe.head()
    backbone, optimizer = framework.setup(backbone, recipe.optimizer(backbone, head, kind=kind))
    state = {"backbone": backbone, "head": head, "optimizer": optimizer}

    def clip_gradients(_, max_norm):
        framework.clip_gradients(backbone, optimizer, max_norm=max_norm)

    clip = optim.clip_grad_norm_ if clipping == "ours" else clip_gradients
    train(path, stop, state | {"schedule": recipe.schedule(optimizer)}, framework.backward, clip)


@pytest.mark.parametrize(("clipping", "kind"), [("ours", optim.SGD), ("theirs", torch.optim.AdamW)])
@pytest.mark.parametrize("job", [with_accelerate, with_fabric])
def test_two_ranks_resume_on_three_as_if_unbroken(tmp_path, job, clipping, kind):
    run_ranks(2, job, tmp_path, 5, clipping, kind)
    run_ranks(3, job, tmp_path, recipe.STEPS, clipping, kind)
    recipe.assert_matches(tmp_path, recipe.unbroken(kind=kind))


def wrap_the_head_too(path, launch):
    framework = launch()
    wrap = framework.prepare if launch is accelerator else framework.setup
    images, labels = next(iter(recipe.loader()))
    with pytest.raises(PyshardError, match="exclude_from_ddp"):
        wrap(recipe.Whole())

    pyshard.exclude_from_ddp(model := recipe.Whole())
    model, optimizer = wrap(model, recipe.optimizer(model))
    framework.backward(model(images, labels))
    optim.clip_grad_norm_(model.parameters(), recipe.MAX_NORM)
    optimizer.step()
    with Checkpointer(path) as checkpointer:
        checkpointer.save(1, {"model": model, "optimizer": optimizer})
        checkpointer.load({"model": model, "optimizer": optimizer})
    assert set(pyshard.dcp_state_dict(model.module.head, optimizer)) > {"weight"}


@pytest.mark.parametrize("launch", [accelerator, fabric])
def test_a_head_inside_the_wrapped_model(tmp_path, launch):
    run_ranks(2, wrap_the_head_too, tmp_path, launch)
    recipe.assert_matches(tmp_path / "step-000000001", recipe.unbroken(1))


def prepare_the_loader(options):
    from accelerate import DataLoaderConfiguration

    framework = accelerator(dataloader_config=DataLoaderConfiguration(**options))
    with pytest.raises(PyshardError, match=r"out of accelerator.prepare"):
        list(framework.prepare(recipe.loader()))


@pytest.mark.parametrize("options", [{}, {"even_batches": False}])
def test_accelerate_may_not_divide_the_samples_again(options):
    run_ranks(2, prepare_the_loader, options)


def test_accelerates_loader_is_refused_in_one_process_too():
    from accelerate.data_loader import prepare_data_loader

    with pytest.raises(PyshardError, match="could not resume"):
        list(prepare_data_loader(recipe.loader(), num_processes=1, process_index=0))


def set_up_the_loader():
    framework, loader = fabric(), recipe.loader()
    with pytest.raises(Exception, match="use_distributed_sampler=False"):
        framework.setup_dataloaders(loader)
    wrapped = framework.setup_dataloaders(loader, use_distributed_sampler=False)
    seen = [labels.tolist() for _, labels in recipe.batches(wrapped, 10)]
    assert seen == [labels.tolist() for _, labels in recipe.batches(recipe.loader(), 10)]
    resumed = recipe.loader()
    resumed.batch_sampler.load_state_dict(loader.batch_sampler.state_dict())
    wrapped = framework.setup_dataloaders(resumed, use_distributed_sampler=False)
    seen += [labels.tolist() for _, labels in recipe.batches(wrapped, 5)]
    assert seen == [labels.tolist() for _, labels in recipe.batches(recipe.loader(), 15)]


def test_fabrics_loader_keeps_the_samplers_order_or_raises():
    run_ranks(2, set_up_the_loader)


def clip_a_dense_gradient():
    head = recipe.head()
    images, labels = next(iter(recipe.loader()))
    (head(recipe.backbone()(images).detach(), labels) + head.weight.square().sum()).backward()
    return float(torch.nn.utils.clip_grad_norm_(head.parameters(), 1e9))


def test_torchs_clipping_sees_all_shards_when_the_loss_has_another_term():
    assert run_ranks(2, clip_a_dense_gradient) == [pytest.approx(clip_a_dense_gradient())] * 2


def save_as_the_framework_does(path, launch):
    framework, backbone, head = launch(), recipe.backbone(), recipe.head()
    wrap = framework.prepare if launch is accelerator else framework.setup
    backbone, optimizer = wrap(backbone, recipe.optimizer(backbone, head))
    images, labels = next(iter(recipe.loader()))
    framework.backward(head(backbone(images), labels))
    optimizer.step()
    if launch is accelerator:
        saves = [partial(framework.save_state, path)]
        of_state_dict = partial(framework.save, head.state_dict(), path / "head.pt")
    else:
        saves = [partial(framework.save, path / "head.pt", {"a": x}) for x in (head, optimizer)]
        of_state_dict = partial(framework.save, path / "head.pt", {"head": head.state_dict()})
    for save in [*saves, of_state_dict] if head.rank == 0 else saves:
        with pytest.raises(PyshardError, match="writes only rank 0's classes"):
            save()


@pytest.mark.parametrize("launch", [accelerator, fabric])
def test_their_own_saving_is_refused(tmp_path, launch):
    run_ranks(2, save_as_the_framework_does, tmp_path, launch)
    for file in tmp_path.glob("[aho]*"):  # torch.save has begun its file before it sees the head.
        with pytest.raises((EOFError, RuntimeError)):
            torch.load(file)
