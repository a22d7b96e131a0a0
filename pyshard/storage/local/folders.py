"""Carries a user's own files over to a folder's replacement, read-only ones included."""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FULL_ACCESS = os.R_OK | os.W_OK | os.X_OK


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _unlock(folder: Path) -> None:
    if not os.access(folder, _FULL_ACCESS):
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)


@contextmanager
def _unlocked(folder: Path) -> Iterator[None]:
    mode = folder.stat().st_mode
    _unlock(folder)
    try:
        yield
    finally:
        if folder.stat().st_mode != mode:
            folder.chmod(mode)


def find_immovable(path: Path) -> Path | None:
    """Return a folder at or below `path` that this user can neither enter nor unlock."""
    if not _is_folder(path):
        return None
    if not os.access(path, _FULL_ACCESS) and path.stat().st_uid != os.geteuid():
        return path
    with suppress(PermissionError):
        for entry in path.iterdir():
            if found := find_immovable(entry):
                return found
    return None


def link(source: Path, target: Path) -> None:
    """Hard-link a tree into the new folder. What cannot be linked is salvaged after the commit."""
    with suppress(OSError):
        if not _is_folder(source):
            os.link(source, target, follow_symlinks=False)
            return
        target.mkdir()
        with suppress(PermissionError):
            for entry in source.iterdir():
                link(entry, target / entry.name)
        shutil.copystat(source, target)


def salvage(retired: Path, destination: Path, obsolete: Collection[str] = ()) -> None:
    """Move across whatever is not part of the old checkpoint, unless a link to it is there."""
    destination.mkdir(exist_ok=True)
    _unlock(retired)
    with _unlocked(destination):
        for entry in retired.iterdir():
            if entry.name in obsolete:
                continue
            target = destination / entry.name
            if not os.path.lexists(target):
                _move(entry, target)
            elif _is_folder(entry) and target.is_dir():
                salvage(entry, target)
            elif not os.path.samestat(entry.lstat(), target.lstat()):
                _move(entry, target.with_name(f"{target.name}.{entry.lstat().st_ino}"))


def _move(source: Path, target: Path) -> None:
    if not _is_folder(source):
        source.rename(target)
        return
    # A folder that gets another parent is itself written to.
    mode = source.stat().st_mode
    _unlock(source)
    source.rename(target)
    if target.stat().st_mode != mode:
        target.chmod(mode)


def remove(folder: Path) -> None:
    """Remove a folder with all that is in it."""
    _unlock(folder)
    for parent, children, _ in os.walk(folder):
        for child in children:
            if _is_folder(Path(parent, child)):
                _unlock(Path(parent, child))
    shutil.rmtree(folder)
