"""What the commands print. Names come from files, so none is read as markup or a control code."""

import json
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

from pyshard.errors import printable, storage_errors


def say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def show(*lines: object) -> None:
    for line in lines:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def table(rows: Iterable[tuple[object, ...]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    show(*("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def left_out(counts: Mapping[str, int]) -> None:
    if counts:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        show(f"Files left out: {reasons}.")


def size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def checkpoint(summary: dict[str, Any]) -> None:
    rows = [("Path", summary["path"])]
    if summary["heads"]:
        backbone_tensors = summary["backbone_tensors"]
        rows += [
            ("Format", summary["format"]),
            ("Ranks", summary["world_size"]),
            ("Files", f"{summary['files']}, {size(summary['bytes'])}"),
            ("Backbone", f"{backbone_tensors} tensors" if backbone_tensors else "none"),
        ]
    if network := summary["network"]:
        name = f"{network['name']}, embedding size {network['embedding_size']}"
        rows.append(("Network", f"{name}, stored as {network['stored_as']}"))
    for label, key in (("Epoch", "epoch"), ("Step", "global_step")):
        if key in summary:
            rows.append((label, summary[key]))
    if summary["heads"]:
        rows.append(("State", ", ".join(summary["state"]) or "none"))
    table(rows)
    for name, head in summary["heads"].items():
        _head(name, head)
    if summary["notes"]:
        show("", *(f"Note: {note}" for note in summary["notes"]))


def _head(name: str, head: dict[str, Any]) -> None:
    runs = [f"{len(list(run))} x {classes:,}" for classes, run in groupby(head["partition"])]
    classes = f"{head['num_classes']:,} classes of size {head['embedding_size']}"
    if head["sub_centres"] > 1:
        classes += f", with {head['sub_centres']} sub-centres each"
    show("", f"{name}: {classes}, in shards of {', '.join(runs)}")
    rows = []
    for tensor, entry in head["tensors"].items():
        rows.append(("", tensor, entry["dtype"], " x ".join(map(str, entry["shape"]))))
    table(rows)


@contextmanager
def progress(
    label: str, quiet: bool, *, in_bytes: bool = True
) -> Iterator[Callable[[int, int], object] | None]:
    """Yield a callback for a progress bar, on standard error and only on a terminal."""
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    if in_bytes:
        columns += [progress.DownloadColumn(), progress.TransferSpeedColumn()]
    else:
        columns.append(progress.MofNCompleteColumn())
    terminal = console.Console(stderr=True, markup=False, emoji=False, highlight=False)
    with progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=terminal, transient=True
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def status(label: str) -> Iterator[Callable[[str], object]]:
    """Yield a callback for a status line, on standard error and only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, live

    terminal = console.Console(stderr=True, markup=False, emoji=False, highlight=False)
    # Drawn only when it changes: a thread that animated it would disturb what is being timed.
    with live.Live(label, console=terminal, auto_refresh=False, transient=True) as line:
        yield lambda text: line.update(text, refresh=True)


@contextmanager
def writing(destination: str, quiet: bool) -> Iterator[Callable[[int, int], object]]:
    """Yield a progress callback, and afterwards print what was written."""

    from pyshard.storage.paths import shown

    start, written = time.perf_counter(), 0
    with progress("Writing", quiet) as bar:

        def advance(done: int, total: int) -> None:
            nonlocal written
            written = done
            if bar:
                bar(done, total)

        yield advance
    if not quiet:
        seconds = time.perf_counter() - start
        speed = f"{size(written / seconds)}/s"
        show(f"Wrote {shown(destination)}: {size(written)} in {seconds:.1f} s, {speed}.")


class _JsonLines(logging.Handler):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._has_failed = path, False

    def emit(self, record: logging.LogRecord) -> None:
        line = json.dumps(getattr(record, "event", {}), default=str)
        try:
            with storage_errors("write events to", self._path), self._path.open("a") as file:
                print(line, file=file)
        except OSError as error:
            if not self._has_failed:
                say("warning", error)
            self._has_failed = True


@contextmanager
def events(path: str | None) -> Iterator[None]:
    """Append the run's events to a file, a line each."""
    if path is None:
        yield
        return

    from pyshard.events import LOGGER
    from pyshard.storage.paths import as_path

    handler = _JsonLines(as_path(path, "--events"))
    level, propagate = LOGGER.level, LOGGER.propagate
    LOGGER.addHandler(handler)
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    try:
        yield
    finally:
        LOGGER.removeHandler(handler)
        LOGGER.setLevel(level)
        LOGGER.propagate = propagate
