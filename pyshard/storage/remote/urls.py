"""Keeps a URL's secrets out of messages, ours and those of the libraries that it is given to."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from pyshard.errors import NotFoundError, PyshardError, StorageError, UnavailableError

# A password may have any character, as AWS's have slashes. "host:80/a@b" has none.
_USER = re.compile(r"://((?:[^/:@]*:(?!\d+/)[^@]*|[^/@?]*)(?:@[^/@?]*)*)@")
_URL = re.compile(r"\w+://[^\s'\"]+")


def without_secrets(url: str) -> str:
    """A URL's user, password and query often grant access. Of a chain, the last URL is left."""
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
    """The cause is dropped, since a traceback would print it with its secrets."""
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
