"""Reports a run's progress: as lines of text, and as TensorBoard events."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from pyshard.trainer.ranks import Ranks
from pyshard.trainer.recipe import TrainingError


def _event_writer(folder: str, step: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    try:
        # Events after this step are from a run that was cut short, and are to be replaced.
        return SummaryWriter(folder, purge_step=step + 1)
    except OSError as error:
        raise TrainingError(f"Cannot write events to {folder}: {error}. Pass --log-dir.") from None


class Monitor:
    """Sums stay on the device, so that only a report waits for it. Only rank 0 writes."""

    def __init__(self, ranks: Ranks, say: Callable[[str], object], folder: str, step: int) -> None:
        self._ranks, self._say = ranks, say
        self._events = _event_writer(folder, step) if ranks.rank == 0 else None
        self._restart()

    def _restart(self) -> None:
        self._sums = torch.zeros(2, device=self._ranks.device)
        self._steps = self._images = 0
        self._start, self._waited = time.monotonic(), 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._waited += time.monotonic() - start

    def add(self, sums: Tensor, images: int) -> None:
        self._sums += sums
        self._steps, self._images = self._steps + 1, self._images + images

    def report(self, step: int, total: int, rate: float) -> None:
        """Report on the steps since the last report. A collective call."""
        own = *self._sums.tolist(), self._images, self._waited
        losses, hits, counts, waits = zip(*self._ranks.gather(own), strict=True)
        seconds, images = time.monotonic() - self._start, sum(counts)
        loss, accuracy, speed = sum(losses) / images, sum(hits) / images, images / seconds
        waiting = min(max(waits) / seconds, 1)  # The slowest rank holds up all the others.
        left = timedelta(seconds=round((total - step) * seconds / self._steps))
        self._say(
            f"step {step} of {total}: loss {loss:.3f}, accuracy {accuracy:.1%}, {speed:,.0f} "
            f"images/s, {waiting:.0%} waiting for data, {left} left"
        )
        values = {"loss": loss, "accuracy": accuracy, "lr": rate}
        values |= {"images_per_second": speed, "waiting_for_data": waiting}
        self.record(step, {f"train/{name}": value for name, value in values.items()})
        self._restart()

    def record(self, step: int, values: dict[str, float]) -> None:
        if self._events is not None:
            for name, value in values.items():
                self._events.add_scalar(name, value, step)
            self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            self._events.close()
