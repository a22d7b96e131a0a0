"""Builds modules from their configurations, shares them, and saves them."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from typing_extensions import Self

from pyshard.checkpoint.backbones.select import SeveralFitError
from pyshard.checkpoint.io.containers import numpy_file, safetensors_file
from pyshard.checkpoint.io.sink import ProgressMeter, Save, staged_output
from pyshard.checkpoint.io.torch_tensors import lazy_array
from pyshard.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    ConfigError,
    StorageError,
    UnknownNameError,
    listed,
    root_cause,
    storage_errors,
    suggestion,
    warn,
)
from pyshard.models import iresnet, mbf, vit
from pyshard.models.loading import load_checkpoint
from pyshard.models.mobilefacenet import MobileFaceNet
from pyshard.models.module_config import ModuleConfig, as_module_config, get_class
from pyshard.models.modules import freeze, is_quantized, require_no_head
from pyshard.storage.local.staging import FileStaging
from pyshard.storage.paths import is_url, locate, shown
from pyshard.training.communicator import TorchCommunicator
from pyshard.training.head import PartialFC
from pyshard.training.resume import load_training_state, save_training_state
from pyshard.training.resume.state import device_of
from pyshard.training.rng import capture_streams, restore_streams

Factory = Callable[..., nn.Module]

_FLAT: dict[str, Save] = {".safetensors": safetensors_file.save, ".npz": numpy_file.save}


class _Shared(NamedTuple):
    module: nn.Module
    settings: dict[str, Any]


class ModuleRegistry:
    """A scope that holds factories by name, the shared modules, and the modules to save.

    Inside `with ModuleRegistry():`, `create_module` and `save_modules` use that registry. It
    knows the default registry's names, and shares no module with it.
    """

    def __init__(self) -> None:
        self._factories: dict[str, Factory] = {}
        self._shared: dict[tuple[Any, ...], _Shared] = {}
        self._to_save: dict[Path, nn.Module] = {}

    @staticmethod
    def current() -> "ModuleRegistry":
        """Return the innermost registry in scope, or else the default one."""
        return _SCOPES.get()[-1]

    def __enter__(self) -> Self:
        _SCOPES.set((*_SCOPES.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _SCOPES.set(_SCOPES.get()[:-1])

    def register(self, name: str, factory: Factory) -> None:
        """Give a class or a function a name, in this registry alone."""
        _add_factory(_SHARED_FACTORIES if self is _DEFAULT else self._factories, name, factory)

    def clear(self) -> None:
        """Forget the modules that were made. Registered names stay."""
        self._shared.clear()
        self._to_save.clear()

    def create(
        self,
        config: ModuleConfig | Mapping[str, Any],
        /,
        *args: Any,
        create_fn: Factory | None = None,
        **kwargs: Any,
    ) -> Any:
        """Do what `create_module` does, in this registry."""
        config = as_module_config(config)
        factory = create_fn or self._factory(config.name)
        params = dict(config.params or {})
        if twice := [name for name in kwargs if name in params and create_fn is None]:
            raise ConfigError(f"{config.name} gets {listed(twice)} from both params and the call.")
        save_path = None if config.save_path is None else Path(os.path.abspath(config.save_path))
        settings = {
            **_copied(params | kwargs),
            "the positional arguments": _copied(args),
            "the load_path": config.load_path and _location(config.load_path),
            "the save_path": save_path,
            "freezing": config.freeze,
        }
        key = config.shared_module_key, factory, config.name if create_fn else None
        if config.shared_module_key is not None and key in self._shared:
            _require_same(config.shared_module_key, self._shared[key].settings, settings)
            return self._shared[key].module
        if save_path in self._to_save:
            raise ConfigError(
                f"Another module already has the save_path {save_path}. Give both one "
                "shared_module_key, choose another path, or clear the registry."
            )
        with self:  # The factory may create modules of its own.
            if create_fn:
                module = create_fn(config, *args, **kwargs)
            else:
                _require_arguments(config.name, factory, args, params | kwargs)
                module = factory(*args, **params, **kwargs)
        _prepare(module, config)
        if config.shared_module_key is not None:
            self._shared[key] = _Shared(module, settings)
        if save_path is not None:
            self._to_save[save_path] = module
        return module

    def save(self) -> list[Path]:
        """Do what `save_modules` does, in this registry."""
        for path, module in self._to_save.items():
            _save_module(module, path)
        return list(self._to_save)

    def _factory(self, name: str) -> Factory:
        known = _NETWORKS | _SHARED_FACTORIES | self._factories
        if name not in known and "." not in name:
            raise UnknownNameError(
                f"No module is registered as {name!r}. The registered names are "
                f"{listed(sorted(known), 32)}. Register it, or give its dotted path."
                f"{suggestion(name, known)}"
            )
        factory: Factory = known[name] if name in known else get_class(name)
        return factory


def _add_factory(factories: dict[str, Factory], name: str, factory: Factory) -> None:
    if not isinstance(name, str) or not name or not callable(factory):
        raise ArgumentTypeError(
            f"Expected a name and a class or function, got {name!r} and {factory!r}."
        )
    known = factories.get(name, factory)
    # Running a notebook's cell again defines the same class anew.
    if _origin(known) != _origin(factory):
        raise ConfigError(
            f"{name!r} is already registered, for {_origin(known)}. Choose another name."
        )
    factories[name] = factory


def _origin(factory: Any) -> str:
    name = getattr(factory, "__qualname__", None)
    if name is None or name.endswith("<lambda>"):
        return repr(factory)
    return f"{factory.__module__}.{name}"


class _Url(str):
    """A URL that is compared whole, and shown without its secrets."""

    def __repr__(self) -> str:
        return repr(shown(self))


def _location(path: Any) -> str:
    return _Url(path) if is_url(path) else os.path.abspath(path)


def _copied(value: Any) -> Any:
    """Copy containers, which callers may change, but not the modules in them."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list | tuple) else value


def _is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return type(first) is type(second) and torch.equal(first.cpu(), second.cpu())
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return bool(first == second)


def _require_same(key: str, first: dict[str, Any], second: dict[str, Any]) -> None:
    for name in first | second:
        if name not in first or name not in second or not _is_same(first[name], second[name]):
            was, now = (f"{s[name]!r:.100}" if name in s else "not given" for s in (first, second))
            raise ConfigError(
                f"The modules that share the key {key!r} differ in {name}: first {was}, now "
                f"{now}. Give them the same settings, or different keys."
            )


def _require_arguments(name: str, factory: Factory, args: Any, kwargs: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(factory)
    except ValueError:  # Native code may not have one.
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        known = signature.parameters
        hint = "".join(suggestion(key, known) for key in kwargs if key not in known)
        raise ConfigError(
            f"Cannot build {name}: {error}. It takes: {listed(known)}.{hint}"
        ) from None


def _prepare(module: Any, config: ModuleConfig) -> None:
    if not isinstance(module, nn.Module):
        raise ConfigError(f"{config.name} gives a {type(module).__name__}, not a torch.nn.Module.")
    is_head = isinstance(module, PartialFC)
    if config.save_path is not None and not is_head:
        require_no_head(module, "Give the head and the backbone a save_path each.")
    if config.load_path is not None and is_head:
        device = device_of(module)
        streams = capture_streams(device)  # This starts a new run, which keeps its own seeds.
        location = locate(config.load_path, "load_path")
        try:
            with closing(location.store):
                load_training_state(location, {"head": module})
        except CheckpointError as error:
            error.args = (f"{error} A load_path takes no options, but load_training_state does.",)
            raise
        restore_streams(streams, device)
    elif config.load_path is not None:
        try:
            _, state = load_checkpoint(
                module, config.load_path, strict=True, weights="tuned", trust=config.trust
            )
        except SeveralFitError as error:
            raise SeveralFitError(
                f"{error.problem} A load_path cannot choose: leave it out, and call "
                "load_checkpoint with one of them as key."
            ) from None
        if state is not None and not is_quantized(module):
            warn(
                f"{shown(config.load_path)} is quantized, and only its float weights were "
                "loaded. For the quantizers, use restore_quantized."
            )
    if config.freeze:
        freeze(module)


def _save_module(module: nn.Module, path: Path) -> None:
    """Write a module to its `save_path`. This is a collective call."""
    if isinstance(module, PartialFC):
        save_training_state(path, {"head": module})
    else:
        comm = TorchCommunicator.from_group().on_device(device_of(module))
        comm.run_on_rank0(lambda: _write_state_dict(module, path))


def _write_state_dict(module: nn.Module, path: Path) -> None:
    state = module.state_dict()
    staging = FileStaging(locate(path, "save_path"), overwrite=True)
    if path.suffix in _FLAT:
        if is_quantized(module) or not all(isinstance(v, torch.Tensor) for v in state.values()):
            raise ArgumentError(
                f"{path} can hold only tensors, but {type(module).__name__} has quantizers or "
                "other state as well. Give it a save_path that ends in .pt."
            )
        arrays = {key: lazy_array(tensor) for key, tensor in state.items()}
        with staged_output(staging, ProgressMeter()) as sink:
            sink.save(staging.name, arrays, _FLAT[path.suffix])
        return
    with staging as draft, storage_errors("write", path):
        try:
            torch.save(state, draft.folder / staging.name)
        except RuntimeError as error:  # How torch reports a full disk.
            raise StorageError(f"Cannot write {path}: {root_cause(error)}") from error
        draft.sync_file(staging.name)
        staging.commit()


# A program may register its own classes under these names, which then take precedence.
_NETWORKS: dict[str, Factory] = {**iresnet.FACTORIES, **mbf.FACTORIES, **vit.FACTORIES}
# The default registry's names, which every registry knows.
_SHARED_FACTORIES: dict[str, Factory] = {"mobilefacenet": MobileFaceNet, "partial_fc": PartialFC}
_DEFAULT = ModuleRegistry()
_SCOPES: ContextVar[tuple[ModuleRegistry, ...]] = ContextVar("registries", default=(_DEFAULT,))


def register_module(name: str, factory: Factory | None = None) -> Any:
    """Give a class or a function a name in every registry. Without `factory`, it is a decorator."""

    def register(factory: Factory) -> Factory:
        # Not the current one: an import that happens inside a scope does not happen again.
        _DEFAULT.register(name, factory)
        return factory

    if not isinstance(name, str):
        raise ArgumentTypeError('register_module needs a name, as in @register_module("net").')
    return register if factory is None else register(factory)


def create_module(
    config: ModuleConfig | Mapping[str, Any],
    /,
    *args: Any,
    create_fn: Factory | None = None,
    **kwargs: Any,
) -> Any:
    """Build, load and freeze a module, or return the one that its `shared_module_key` has.

    The factory that `config.name` means gets `args`, `config.params` and `kwargs`. With
    `create_fn`, the module is `create_fn(config, *args, **kwargs)` instead.
    """
    return ModuleRegistry.current().create(config, *args, create_fn=create_fn, **kwargs)


def save_modules() -> list[Path]:
    """Write each module that has a `save_path`, once, and return the paths. All ranks call it."""
    return ModuleRegistry.current().save()
