"""pyshard's errors and warnings, and the helpers that check arguments and word messages.

Every error derives from PyshardError, and from the built-in that a caller would expect.
"""

import errno
import inspect
import math
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from pyshard import warn_once

_NOT_FOR_US = (errno.EACCES, errno.ELOOP, errno.ENOTDIR)


class PyshardError(Exception):
    """The base of every error for input that pyshard refuses, or work that it cannot finish."""


class PyshardWarning(UserWarning):
    """The category of pyshard's warnings. The result that follows one is still right."""


class ArgumentError(PyshardError, ValueError):
    """An argument has a wrong value."""


class ArgumentTypeError(PyshardError, TypeError, ValueError):
    """An argument has a wrong type or dtype. NumPy and torch differ on which built-in that is."""


class OutOfRangeError(ArgumentError, IndexError):
    """A rank, class, range or axis lies outside what exists."""


class UnknownNameError(ArgumentError, KeyError):
    """There is nothing of that name."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class UnimportableError(ArgumentError, ImportError):
    """A dotted name leads to nothing."""


class UnavailableError(PyshardError, RuntimeError):
    """This build, machine or process lacks what the call needs."""


class CheckpointError(PyshardError, ValueError):
    """A checkpoint is damaged, incomplete or ambiguous."""


class BadFileError(CheckpointError):
    """A file of a checkpoint is missing, damaged, or not what it should be."""


class AmbiguousError(CheckpointError):
    """A checkpoint can be read in more than one way. `option` is the argument that would say."""

    option = ""


def ambiguous(problem: str, option: str, meaning: str = "to choose") -> AmbiguousError:
    """Return an error that states `problem`, and asks for the option that would decide it."""
    error = AmbiguousError(f"{problem} Pass {option} (--{option.replace('_', '-')}) {meaning}.")
    error.option = option
    return error


class ChangedError(CheckpointError):
    """A checkpoint was saved again while it was being read. It may well be whole."""


class WeightsError(CheckpointError, RuntimeError):
    """A file holds no weights, or not the model's. torch raises RuntimeError for that."""


class DataError(PyshardError, ValueError):
    """A training set or a verification file is damaged, or is something else."""


class ConfigError(PyshardError, ValueError):
    """A configuration is malformed, or contradicts itself."""


class ModelError(PyshardError, RuntimeError):
    """A model cannot be run, quantized or exported, or its export computes something else."""


class WrongResultError(PyshardError, RuntimeError):
    """Work that was about to be timed computed something else than it should."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem} No times are given for wrong results. Please report this, with the "
            "command and the output of `pyshard info`."
        )


class StorageError(PyshardError, OSError):
    """The file system refused a read or a write."""


class NotFoundError(StorageError, FileNotFoundError):
    """A path does not exist."""


class ReplacedError(ChangedError, NotFoundError):
    """A file of an opened checkpoint is no longer there."""


class ExistsError(StorageError, FileExistsError):
    """A destination is in the way."""


def warn(message: str) -> None:
    """Issue a PyshardWarning that points at the first caller outside this package.

    Of the ranks that have the same one, only one gives it.
    """
    package = os.path.dirname(__file__) + os.sep
    level = 1
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(package):
        level += 1
        frame = frame.f_back
    if warn_once.should_show(message):
        warnings.warn(message, PyshardWarning, stacklevel=level)
        return
    # It is not shown. But where a filter makes it an error, all ranks must raise.
    with warnings.catch_warnings(record=True):
        warnings.warn(message, PyshardWarning, stacklevel=level)


def require_allowed(
    losses: Sequence[str], strict: bool, option: str = "strict=False (--no-strict)"
) -> None:
    """Raise for state that would be dropped or invented. Once the user has allowed it, warn."""
    if strict and losses:
        raise CheckpointError(f"{' '.join(losses)} To allow that, pass {option}.")
    for sentence in losses:
        warn(sentence)


def printable(text: object) -> str:
    """Escape control codes, line ends, and the bytes of a file's name that are not UTF-8."""
    if (string := str(text)).isprintable():
        return string
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in string)


def listed(items: Iterable[object], limit: int = 8) -> str:
    """Join items for a message, and cut the list short if it is long."""
    names = [str(item) for item in items]
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return a sentence that suggests the closest of `known` to `name`, if any is close."""
    close = get_close_matches(str(name), [str(each) for each in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def integer(value: Any, name: str, minimum: int | None = None) -> int:
    """Return an argument as an int. Booleans and floats are refused, since they are mistakes."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, got {value!r}.") from None
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, got {number}.")
    return number


def number(value: Any, name: str, low: float = -math.inf, high: float = math.inf) -> float:
    """Return an argument as a float, if it is finite and within these bounds."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}.")
    if not (math.isfinite(value) and low <= value <= high):
        raise ArgumentError(
            f"{name} must be a finite number from {low:g} to {high:g}, got {value}."
        )
    return float(value)


@contextmanager
def storage_errors(action: str, path: object) -> Iterator[None]:
    """Turn an OSError into a StorageError that names the file, and keeps the errno."""
    try:
        yield
    except OSError as error:
        if isinstance(error, PyshardError):
            raise
        kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
        translated = kind(f"Cannot {action} {path}: {error.strerror or error}.")
        translated.errno = error.errno
        raise translated from error


@contextmanager
def probing() -> Iterator[None]:
    """End the block quietly if the file that it looks into is damaged, foreign or closed to us.

    A store that fails is no answer, though: the file might have been the checkpoint.
    """
    try:
        yield
    except PyshardError as error:
        is_failure = isinstance(error, StorageError) and not isinstance(error, NotFoundError)
        if is_failure and getattr(error, "errno", None) not in _NOT_FOR_US:
            raise


@contextmanager
def model_errors(problem: str) -> Iterator[None]:
    """Report a failure of the user's model or of a runtime as a ModelError, not as a bug."""
    try:
        yield
    except PyshardError:
        raise
    except (Exception, SystemExit) as error:  # A script may exit when it is imported.
        cause = " ".join(str(error).split())[-300:]
        raise ModelError(f"{problem}: {type(error).__name__}: {cause}") from error


def root_cause(error: BaseException) -> str:
    """Summarise an error's first cause in a line. Converters' messages run to pages."""
    while error.__cause__ is not None and not isinstance(error, PyshardError):
        error = error.__cause__
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, PyshardError) else f"{type(error).__name__}: {text}"
