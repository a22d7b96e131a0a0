"""The description of one module, and the dotted names by which it refers to classes."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from importlib import import_module
from types import ModuleType
from typing import Any

from pyshard.errors import (
    ArgumentError,
    ArgumentTypeError,
    ConfigError,
    UnimportableError,
    listed,
    suggestion,
)

_PATH = (str, os.PathLike, type(None)), "a path"
_FLAG = (bool,), "true or false"
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "name": ((str,), "a registered name or a dotted path"),
    "params": ((Mapping, type(None)), "a mapping of argument names to values"),
    "shared_module_key": ((str, type(None)), "a string"),
    "load_path": _PATH,
    "save_path": _PATH,
    "freeze": _FLAG,
    "trust": _FLAG,
}


@dataclass(frozen=True)
class ModuleConfig:
    """How `create_module` builds a module. A mapping with these keys will do as well.

    Args:
        name: A registered name, or the dotted path of a class or function.
        params: Its keyword arguments.
        shared_module_key: Configurations with the same key and factory give the same module.
        load_path: A file, checkpoint folder or URL that holds all of the module's weights.
        save_path: Where `save_modules` writes it.
        freeze: Stop its gradients and its BatchNorm statistics.
        trust: Let `load_path` be TorchScript or a pickled module, which can run any code.
    """

    name: str
    params: Mapping[str, Any] | None = None
    _: KW_ONLY
    shared_module_key: str | None = None
    load_path: str | os.PathLike[str] | None = None
    save_path: str | os.PathLike[str] | None = None
    freeze: bool = False
    trust: bool = False

    def __post_init__(self) -> None:
        for name, (kinds, expected) in _KINDS.items():
            value = getattr(self, name)
            if not isinstance(value, kinds) or value == "":
                raise ConfigError(f"A module's {name} must be {expected}, got {value!r}.")
        if "://" in str(self.save_path):
            raise ConfigError(
                "A module's save_path must be a local path. Save there, and copy the result."
            )


def as_module_config(config: Any) -> ModuleConfig:
    if isinstance(config, ModuleConfig):
        return config
    if not isinstance(config, Mapping):
        raise ConfigError(
            f"A module needs a ModuleConfig or a mapping with a name, got {config!r}."
        )
    known = [field.name for field in fields(ModuleConfig)]
    for key in config:
        if key not in known:
            hint = suggestion(key, known) or " Its arguments go under 'params'."
            raise ConfigError(f"A module has no setting {key!r}. It has: {listed(known)}.{hint}")
    settings: dict[str, Any] = {"name": None, **config}
    return ModuleConfig(**settings)


def _name_parts(name: str) -> list[str]:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"A dotted name must be a string, got {name!r}.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise ArgumentError(f"{name!r} is not a dotted name, such as 'torch.nn.Linear'.")
    return name.split(".")


def _imported(module: str) -> ModuleType | None:
    """Import a module, or return None if there is none. One that fails to import raises."""
    try:
        return import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return None
        raise UnimportableError(f"Importing {module} failed: {error}.") from error


def resolve(name: str) -> Any:
    first, *rest = _name_parts(name)
    found: Any = _imported(first)
    if found is None:
        raise UnimportableError(
            f"Cannot resolve {name!r}: there is no module {first!r}. Install it, or put its "
            "folder on PYTHONPATH."
        )
    path = first
    for part in rest:
        if hasattr(found, part):
            found = getattr(found, part)
        elif isinstance(found, ModuleType) and (module := _imported(f"{path}.{part}")):
            found = module
        else:
            raise UnimportableError(
                f"Cannot resolve {name!r}: {path} has no {part!r}.{suggestion(part, dir(found))}"
            )
        path += f".{part}"
    return found


def get_module(name: str) -> ModuleType:
    """Import a Python module, such as "torch.nn"."""
    found = resolve(name)
    # A package may hold a function under the name of one of its modules.
    module = found if isinstance(found, ModuleType) else None
    if module is None and isinstance(resolve(name.rpartition(".")[0]), ModuleType):
        module = _imported(name)
    if module is None:
        raise ArgumentTypeError(f"{name} is not a module. For a class, use get_class.")
    return module


def get_class(name: str) -> Any:
    """Import a class, or a function that stands in for one, such as "torch.nn.Linear"."""
    found = resolve(name)
    if not callable(found):
        raise ArgumentTypeError(f"{name} is a {type(found).__name__}, not a class or a function.")
    return found
