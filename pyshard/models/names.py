"""Dotted names to the modules and objects that they mean."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any

from pyshard.errors import ArgumentError, ArgumentTypeError, UnimportableError


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence to append, if one of `known` is close to `name`."""
    close = get_close_matches(str(name), [str(each) for each in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _parts(name: str) -> list[str]:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"A dotted name must be a string, got {name!r}.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise ArgumentError(f"{name!r} is not a dotted name, such as 'torch.nn.Linear'.")
    return name.split(".")


def _imported(module: str) -> ModuleType | None:
    """None if there is no such module, which is not the same as one that fails to import."""
    try:
        return import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return None
        raise UnimportableError(f"Importing {module} failed: {error}.") from error


def resolve(name: str) -> Any:
    first, *rest = _parts(name)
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
