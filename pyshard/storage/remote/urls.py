"""Opens URLs with fsspec, and keeps their secrets out of pyshard's messages and fsspec's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from pyshard.errors import (
    ArgumentError,
    NotFoundError,
    PyshardError,
    StorageError,
    UnavailableError,
)
from pyshard.extras import import_optional

# A password may have any character, as AWS's have slashes. "host:80/a@b" has none.
_USER = re.compile(r"://((?:[^/:@]*:(?!\d+/)[^@]*|[^/@?]*)(?:@[^/@?]*)*)@")
_URL = re.compile(r"\w+://[^\s'\"]+")


def without_secrets(url: str) -> str:
    """Remove a URL's user, password and query. Of a chain, only the last URL is left."""
    scheme, _, rest = _USER.sub("://", url).partition("?")[0].rpartition("://")
    return f"{scheme.rpartition('::')[2]}://{rest}"


def password(url: str) -> str:
    found = _USER.search(url)
    return found[1].partition(":")[2] if found else ""


def query(url: str) -> str:
    return _USER.sub("://", url).partition("?")[2]


def _scrubbed(text: str, url: str) -> str:
    text = _URL.sub(lambda found: without_secrets(found[0]), text)
    for secret in filter(None, (query(url), password(url))):
        text = text.replace(secret, "...").replace(unquote(secret), "...")
    return text


@contextmanager
def remote_errors(action: str, shown: str, url: str) -> Iterator[None]:
    """Turn any error into a StorageError, and drop its cause, which could show secrets."""
    try:
        yield
    except PyshardError:
        raise
    except ImportError as error:
        raise UnavailableError(f"Cannot {action} {shown}: {error}") from None
    except Exception as error:  # Each file system has errors of its own.
        if isinstance(error, FileNotFoundError) and action == "read":
            raise NotFoundError(f"Cannot read {shown}: there is no such file.") from None
        detail = _scrubbed(str(error), url) or type(error).__name__
        raise StorageError(f"Cannot {action} {shown}: {detail.rstrip('.')}.") from None


def file_system(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path in it."""
    fsspec = import_optional("fsspec", "A URL")
    label = without_secrets(url)
    protocol = label.partition("://")[0]
    with remote_errors("use", label, url):
        system, name = fsspec.core.url_to_fs(url)
    if protocol not in ("http", "https", "file", "local") and password(url) and "@" in name:
        raise ArgumentError(
            f"Cannot use {label}: {protocol} takes no credentials in a URL. Give them as its own "
            "tools take them, in the environment or in their configuration files."
        )
    return system, name
