"""The options of the commands that run a model on images, and the ranks that share that work."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from pyshard.cli import options
from pyshard.cli.options import Bgr, InputSize, Key, Rgb, Trust, input_file
from pyshard.communicator import Communicator, LoneCommunicator
from pyshard.errors import ArgumentError, UnavailableError
from pyshard.extras import import_optional

if TYPE_CHECKING:
    from pyshard.models.evaluation.embedder import Embedder

# One rank may be slow to list its images, while the others wait.
_PATIENCE = timedelta(hours=2)


def is_export(model: str) -> bool:
    from pyshard.models.runtimes import LOADERS

    return PurePath(model).suffix.lower() in LOADERS


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    config: Annotated[
        str | None, input_file("YAML or JSON, with backbone and input_size, as for export.")
    ] = None
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Images at a time.")] = 64
    device: Annotated[
        str | None,
        Option(
            metavar="DEV",
            help="Such as cpu or cuda. By default, embed and audit use a GPU if there is one.",
        ),
    ] = None
    input_size: InputSize = None
    mean: Annotated[
        str | None, Option(metavar="X[,X,X]", help="Subtract this from the pixels, not 127.5.")
    ] = None
    scale: Annotated[
        str | None, Option(metavar="X[,X,X]", help="Then divide by this, not by 127.5.")
    ] = None
    rgb: Rgb = False
    bgr: Bgr = False
    key: Key = None
    trust: Trust = False

    def check(self, model: str) -> None:
        """Refuse a wrong command line before any slow work."""
        self._input()
        if is_export(model) and (self.config or self.key or self.device not in (None, "cpu")):
            raise typer.BadParameter("--config, --key and --device are for a checkpoint.")

    def _input(self) -> dict[str, Any]:
        from pyshard.models import inputs

        given = options.input_options(self.input_size, self.rgb, self.bgr)
        for name, text in (("mean", self.mean), ("scale", self.scale)):
            if numbers := options.per_channel(text, f"--{name}"):
                given[name] = inputs.per_channel(numbers, name)
        return given

    def embedder(self, model: str) -> "Embedder":
        """Load an export, or a checkpoint's backbone."""
        from pyshard.models.evaluation import files
        from pyshard.models.inputs import ImageInput
        from pyshard.storage.paths import as_path

        if is_export(model):
            path = as_path(model, "MODEL", is_read=True)
            return files.embedder(path, self.batch_size, self._input())
        import_optional("torch", "Running a checkpoint")
        from pyshard.models.evaluation import modules
        from pyshard.models.exporting.builder import ModelBuilder

        device = modules.own_device(self.device)
        builder = ModelBuilder(self.config, model, self._input(), key=self.key, trust=self.trust)
        source = builder.build(precision=None)
        return modules.embedder(source.model, ImageInput(**source.input), self.batch_size, device)


def runs_model(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter by the fields of `ModelOptions`, as its last options."""
    fields = inspect.signature(ModelOptions).parameters

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        command(ModelOptions(**{name: arguments.pop(name) for name in fields}), **arguments)

    _, *own = inspect.signature(command).parameters.values()
    return options.with_parameters(wrapper, [*own, *fields.values()])


@contextmanager
def connected_ranks() -> Iterator[Communicator]:
    """Join torchrun's other processes, if it has started this one. They talk through the host."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and "RANK" not in os.environ:
            raise ArgumentError("srun has started several tasks. Start one torchrun on each node.")
        yield LoneCommunicator()
        return
    import torch.distributed as dist

    from pyshard.training.communicator import TorchCommunicator

    try:
        dist.init_process_group("gloo", timeout=_PATIENCE)
        yield TorchCommunicator.from_group()
        dist.destroy_process_group()
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise UnavailableError(f"Another rank has stopped: {error}") from error
        raise
