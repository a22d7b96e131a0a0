"""The collective calls of a background save, over the key-value store of Paddle's job.

Paddle's process groups will not do. NCCL on a second thread can deadlock with training. A second
gloo group can read the first one's stale addresses, and gives up after 30 seconds.
"""

import pickle
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from pyshard.errors import PyshardError
from pyshard.paddle import private_api
from pyshard.paddle.communicator import PaddleCommunicator

Result = TypeVar("Result")

_POLL_SECONDS = 0.02
# A rank that is at work says so this often. After this long a silence, one is taken to be dead.
_HEARTBEAT_SECONDS = 1
_SILENCE_SECONDS = 120


class _Mailbox:
    """One group's keys in the store. Their number is fixed, since the store cannot delete any."""

    def __init__(self, comm: PaddleCommunicator) -> None:
        self._rank, self._world_size = comm.rank, comm.world_size
        self._prefix = comm.run_on_rank0(lambda: f"pyshard/{secrets.token_hex(8)}")
        self._store = comm.run_locally(private_api.connect_to_paddle_store)
        self._rounds = 0

    def count(self, name: str, increase: int = 0) -> int:
        return int(self._store.add(f"{self._prefix}/{name}", increase))

    def exchange(self, data: bytes) -> list[bytes]:
        """Return every rank's bytes."""
        self._rounds += 1
        # A rank is at most one round ahead of another, so two slots are enough.
        slot = f"{self._prefix}/{self._rounds % 2}"
        self._store.set(f"{slot}/{self._rank}", data)
        self.count("written", 1)
        self._wait_for_all("written")
        received = [self._store.get(f"{slot}/{rank}") for rank in range(self._world_size)]
        self.count("read", 1)
        if self._rank == 0:  # The store ends with rank 0's process.
            self._wait_for_all("read")
        return received

    def _wait_for_all(self, name: str) -> None:
        beats, heard = self.count("beats"), time.monotonic()
        while self.count(name) < self._rounds * self._world_size:
            if (now := self.count("beats")) != beats:
                beats, heard = now, time.monotonic()
            elif time.monotonic() - heard > _SILENCE_SECONDS:
                raise PyshardError(f"Another rank has not answered for {_SILENCE_SECONDS} seconds.")
            time.sleep(_POLL_SECONDS)


class _StoreCommunicator(PaddleCommunicator):
    """Exchanges objects only. Its `group` is a _Mailbox."""

    def all_gather_objects(self, value: Result) -> list[Result]:
        return [pickle.loads(data) for data in self.group.exchange(pickle.dumps(value))]

    def run_on_all_ranks(self, work: Callable[[], Result]) -> list[Result]:
        with ThreadPoolExecutor(1, "pyshard-save") as pool:
            future = pool.submit(work)
            while not wait([future], _HEARTBEAT_SECONDS).done:
                self.group.count("beats", 1)
        return super().run_on_all_ranks(future.result)


def background_communicator(comm: PaddleCommunicator) -> PaddleCommunicator:
    """Connect the same ranks again, for a thread that works while they train. Collective."""
    return comm if comm.is_alone else _StoreCommunicator(comm.rank, comm.world_size, _Mailbox(comm))
