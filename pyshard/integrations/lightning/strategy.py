"""The strategy, on whichever of Lightning's two packages the program has imported."""

import signal
import sys
import threading
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from pyshard.errors import ArgumentError, ExistsError
from pyshard.extras import import_optional
from pyshard.head.base import own_shard
from pyshard.integrations.lightning import checkpoints
from pyshard.resume.matching import require_declared
from pyshard.storage.paths import is_url, locate
from pyshard.training import private_api
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.guards.ddp import exclude_from_ddp, names_to_hide
from pyshard.training.head import PartialFC, split
from pyshard.training.rng import capture_streams, restore_streams
from pyshard.training.sampler import ElasticBatchSampler


def _heads_in(module: nn.Module) -> dict[str, PartialFC]:
    return {name: child for name, child in module.named_modules() if isinstance(child, PartialFC)}


def _split_heads(module: nn.Module) -> None:
    """Split the heads over all ranks, if they were built before there were any."""
    comm = TorchCommunicator.from_group()
    for head in _heads_in(module).values():
        own = own_shard(head).comm
        if own.group is not None or not own.is_alone:
            continue
        if not comm.is_alone:
            require_declared(head, head.state_dict())
        split(head, comm)


def _package() -> str:
    """Choose the package, since neither one's Trainer takes the other's strategies."""
    for name in ("lightning.pytorch", "pytorch_lightning"):
        if name in sys.modules:
            return name
    has_only_the_old = find_spec("pytorch_lightning") and not find_spec("lightning")
    return "pytorch_lightning" if has_only_the_old else "lightning.pytorch"


if TYPE_CHECKING:
    from lightning.pytorch import Callback
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.utilities import CombinedLoader
else:
    _lightning = import_optional(_package(), "PartialFCStrategy")
    Callback = _lightning.Callback
    DDPStrategy = _lightning.strategies.DDPStrategy
    CombinedLoader = _lightning.utilities.CombinedLoader

_SAMPLERS = "pyshard_samplers"


def _require_no_last_checkpoint(trainer: Any) -> None:
    """Refuse ckpt_path="last" at a URL, where Lightning finds none and starts again."""
    for saver in trainer.checkpoint_callbacks:
        if is_url(folder := getattr(saver, "dirpath", None)):
            last = locate(folder, "dirpath") / (saver.CHECKPOINT_NAME_LAST + saver.FILE_EXTENSION)
            if last.exists():
                raise ArgumentError(
                    'Lightning does not look for ckpt_path="last" at a URL, and would train from '
                    f'the start. Pass ckpt_path="{last}".'
                )


def _refuse_averaging(trainer: Any) -> None:
    """Refuse weight averaging before training, since the first checkpoint would be refused."""
    for callback in trainer.callbacks if trainer.checkpoint_callbacks else ():
        kinds = {kind.__name__ for kind in type(callback).__mro__}
        has_shards = "StochasticWeightAveraging" in kinds and trainer.world_size > 1
        if has_shards or "WeightAveraging" in kinds:
            raise checkpoints.own_copy_of_head(type(callback).__name__)


class _Requeue(Callback):
    """Holds Slurm's requeue signal back until all ranks are between two steps.

    Lightning saves inside its handler, where a rank may be in the middle of a collective.
    """

    _number: int | None = None
    _handler: Any = None
    _has_come = False

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            self._number = trainer.strategy.cluster_environment.requeue_signal
            self._handler = signal.signal(self._number, self._note)

    def _note(self, *_: Any) -> None:
        self._has_come = True

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        flags = TorchCommunicator.from_group().all_gather_integers([int(self._has_come)])
        if any(flag for (flag,) in flags) and callable(self._handler):
            self._handler(self._number, None)
            self._has_come = False  # The other ranks' copies of the signal have come by now.

    def on_train_end(self, *_: Any) -> None:
        if self._number is not None:
            signal.signal(self._number, self._handler)


class PartialFCStrategy(DDPStrategy):
    """Lightning's DDP, with each head split by class, and checkpoints that any world size loads.

    A checkpoint is a folder in the pyshard format. The arguments are those of `DDPStrategy`.

    Args:
        trust: Load checkpoints that hold pickled objects, which can run code.
    """

    # Heads look for this, and raise under a strategy that lacks it.
    _saves_every_shard = True

    def __init__(self, *args: Any, trust: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if kwargs.get("start_method", "popen") != "popen":
            raise ArgumentError(
                "With spawn or fork, Lightning hands only rank 0's weights back to your script, "
                "which would lose the other classes. Leave start_method out, and run a script."
            )
        self._trust = trust
        self._folder: checkpoints.SavedFolder | None = None
        # What a checkpoint has for the samplers of the training loaders, which come later.
        self._sampler_states: list[dict[str, int]] = []

    @property
    def _module(self) -> Any:
        return self.lightning_module

    @property
    def _heads(self) -> dict[str, PartialFC]:
        return _heads_in(self._module)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._folder, self._sampler_states = None, []
        _split_heads(self._module)

    def setup(self, trainer: Any) -> None:
        if trainer.ckpt_path is None and private_api.requested_checkpoint() == "last":
            TorchCommunicator.from_group().run_on_rank0(
                lambda: _require_no_last_checkpoint(trainer)
            )
        _split_heads(self._module)
        exclude_from_ddp(self._module)
        if trainer.state.fn == "fit" and self._heads:
            _refuse_averaging(trainer)
            is_requeued = getattr(self.cluster_environment, "auto_requeue", False)
            if is_requeued and not any(isinstance(x, _Requeue) for x in trainer.callbacks):
                trainer.callbacks.append(_Requeue())
        super().setup(trainer)

    def configure_ddp(self) -> None:
        module: nn.Module = self._module
        hidden = set(names_to_hide(module))
        trained = {name for name, each in module.named_parameters() if each.requires_grad}
        if trained - hidden:
            super().configure_ddp()
            return
        # Only heads are trained, and DDP refuses a module with nothing to average.
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if name not in hidden:
                dist.broadcast(tensor.detach(), 0)

    def process_dataloader(self, dataloader: Any) -> Any:
        sampler, trainer = getattr(dataloader, "batch_sampler", None), self._module.trainer
        if isinstance(sampler, ElasticBatchSampler) and trainer.training:
            if self._sampler_states:
                sampler.load_state_dict(self._sampler_states.pop(0))
            elif sampler.epoch == 0 and trainer.current_epoch > 0:  # It is made anew each epoch.
                sampler.set_epoch(trainer.current_epoch)
        return super().process_dataloader(dataloader)

    def _samplers(self) -> list[ElasticBatchSampler]:
        loaders = CombinedLoader(self._module.trainer.train_dataloader).flattened
        samplers = [getattr(loader, "batch_sampler", None) for loader in loaders]
        return [sampler for sampler in samplers if isinstance(sampler, ElasticBatchSampler)]

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        checkpoint = checkpoint | {_SAMPLERS: [each.state_dict() for each in self._samplers()]}
        if not self._heads:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        if storage_options is not None:
            raise ArgumentError("storage_options is not used here. Configure fsspec instead.")
        path = locate(filepath, "filepath")
        if TorchCommunicator.from_group().run_on_rank0(
            lambda: path.exists() and not path.is_folder()
        ):
            raise ExistsError(
                f"{path} is a file, and PartialFCStrategy's checkpoints are folders. Move it away, "
                "or give ModelCheckpoint another dirpath."
            )
        checkpoints.save(checkpoint, path, self._heads, self.optimizers)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        path = locate(checkpoint_path, "ckpt_path")
        is_fitting = self._module.trainer.state.fn == "fit"
        if TorchCommunicator.from_group().run_on_rank0(path.is_folder):
            is_trusted = self._trust or kwargs.get("weights_only") is False
            streams = capture_streams(self.root_device)
            self._folder = checkpoints.SavedFolder(path, self._heads)
            checkpoint = self._folder.load(weights_only=not is_trusted)
            if not is_fitting:
                restore_streams(streams, self.root_device)
        else:
            checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
            checkpoints.take_own_centres(checkpoint["state_dict"], self._heads)
        self._sampler_states = checkpoint.pop(_SAMPLERS, [])
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = checkpoint["optimizer_states"]
        if self._folder is not None:
            self._folder.load_optimizers(self.optimizers, states)
            return
        for optimizer, state in zip(self.optimizers, states, strict=False):
            checkpoints.take_own_state(optimizer, state, self._heads)
        super().load_optimizer_state_dict(checkpoint)

    def teardown(self) -> None:
        if self._module is not None:
            for head in self._heads.values():
                head.weight.grad = None  # Moving it to the host would make it dense.
        super().teardown()
