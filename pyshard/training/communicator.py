"""Collective calls over one of torch's process groups, or in a single process."""

import atexit
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from pyshard.communicator import Communicator
from pyshard.errors import ArgumentError, UnavailableError
from pyshard.partition import Partition
from pyshard.training import private_api

Result = TypeVar("Result")

# Freeing a gloo group just after a call can deadlock, as in torch 2.4: it holds the GIL while it
# joins a thread that needs the GIL to free that call's tensors. So the last few are freed later.
_destroyed: deque[Any] = deque(maxlen=8)

# A gloo group for each group that has only NCCL, so that hosts can talk without a GPU.
_gloo_beside: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

_HOST = torch.device("cpu")
# The GPU of this process's latest call to NCCL, for later calls that bring only host data. NCCL
# hangs if some ranks keep their GPU and others change it.
_latest_gpu: torch.device | None = None


@cache
def _pause_at_exit() -> None:
    """Let gloo's threads finish before Python shuts down.

    They free a call's tensors after the call has returned, and need the GIL for that. Asking for
    it during the shutdown aborts the process, even after `destroy_process_group`, so a script that
    ends with a save would sometimes fail. torch has no call that waits for them.
    """
    atexit.register(time.sleep, 0.1)


@cache
def _parsed(config: str) -> dict[str, str]:
    return dict(pair.split(":") for pair in config.split(","))


def _newest(*names: str) -> Any:
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


def _as_bytes(tensor: Tensor) -> Tensor:
    """View a contiguous tensor as bytes, since no backend knows every dtype."""
    # view(-1) could keep the stride of an axis of size 1, and view(dtype) would refuse that.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class Message(NamedTuple):
    """A peer's rank, with the rows to send to it, or a contiguous tensor to receive its rows."""

    peer: int
    rows: Tensor


@dataclass(frozen=True)
class TorchCommunicator(Communicator):
    # The device that this rank works on. By default, each tensor's own device.
    device: torch.device | None = field(default=None, compare=False)

    @staticmethod
    def from_group(group: Any = None) -> "TorchCommunicator":
        """Return this process's communicator in `group`, by default in all processes."""
        if dist.is_available() and dist.is_initialized():
            if (rank := dist.get_rank(group)) < 0:
                raise ArgumentError("This process is not a member of the group that it passed.")
            _pause_at_exit()
            return TorchCommunicator(rank, dist.get_world_size(group), group)
        if os.environ.get("WORLD_SIZE", "1").strip() not in ("", "0", "1"):
            raise UnavailableError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group, so each "
                "process would train alone. Call torch.distributed.init_process_group first. In "
                "Lightning, build this in the module's setup or train_dataloader."
            )
        return TorchCommunicator(0, 1)

    def on_device(self, device: torch.device) -> "TorchCommunicator":
        """Return a copy whose calls go through `device`, whichever GPU is the current one."""
        return replace(self, device=device)

    def new_host_group(self, timeout: timedelta) -> "TorchCommunicator":
        """Put the same ranks in a new gloo group, whose calls meet no others. Collective."""
        if self.is_alone:
            return self
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        is_part = len(members) < dist.get_world_size()  # Then the others are not calling.
        group = dist.new_group(
            members, timeout=timeout, backend="gloo", use_local_synchronization=is_part
        )
        return TorchCommunicator(dist.get_rank(group), self.world_size, group)

    def destroy(self) -> None:
        """Destroy a group from `new_host_group`, unless it has gone with the default group."""
        if not self.is_alone and dist.is_initialized():
            dist.destroy_process_group(self.group)
            _destroyed.append(self.group)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if self.is_alone:
            return tensor[None]
        gather = _newest("all_gather_single", "all_gather_into_tensor")
        with self._transport_device(self.device or tensor.device) as transport:
            out = tensor.new_empty((self.world_size, *tensor.shape), device=transport)
            gather(out.view(-1), tensor.to(transport).contiguous().view(-1), group=self.group)
        return out.to(tensor.device)

    def all_gather_coalesced(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Pack the tensors, so that one call gathers them all."""
        words = [_as_bytes(tensor).view(torch.int32) for tensor in tensors]
        parts = self.all_gather(torch.cat(words)).split([len(each) for each in words], dim=1)
        return [
            _as_bytes(part.contiguous()).view(tensor.dtype).view(self.world_size, *tensor.shape)
            for part, tensor in zip(parts, tensors, strict=True)
        ]

    def all_gather_integers(self, values: Sequence[int]) -> list[list[int]]:
        if self.is_alone:
            return [list(values)]
        own = torch.tensor(values, dtype=torch.int64, device=_HOST)
        if "cpu" in self._backends():
            rows = self.on_device(_HOST).all_gather(own)
        else:
            group = self.group or dist.group.WORLD
            if group not in _gloo_beside:
                _gloo_beside[group] = private_api.gloo_beside(group)
            rows = own.new_empty(self.world_size, len(values))
            _gloo_beside[group].allgather([list(rows)], [own]).wait()
        found: list[list[int]] = rows.tolist()
        return found

    def _reduce_scatter_equal(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks of their `tensor[self.rank]`."""
        scatter = _newest("reduce_scatter_single", "reduce_scatter_tensor")
        with self._transport_device(self.device or tensor.device) as transport:
            out = tensor.new_empty(tensor.shape[1:], device=transport)
            scatter(out.view(-1), tensor.to(transport).contiguous().view(-1), group=self.group)
        return out.to(tensor.device)

    def reduce_scatter(self, tensor: Tensor, rows: Partition) -> Tensor:
        sizes = rows.sizes
        if len(set(sizes)) == 1:
            return self._reduce_scatter_equal(tensor.view(len(sizes), sizes[0], -1))
        padded = torch.nn.utils.rnn.pad_sequence(list(tensor.split(list(sizes))), batch_first=True)
        return self._reduce_scatter_equal(padded)[: sizes[self.rank]]

    def all_reduce_max(self, flag: Tensor) -> None:
        """Set each element, in place, to the largest that any rank has there."""
        if self.is_alone:
            return
        with self._transport_device(self.device or flag.device) as transport:
            staged = flag.to(transport)
            dist.all_reduce(staged, dist.ReduceOp.MAX, group=self.group)
        if staged is not flag:
            flag.copy_(staged)

    def all_gather_objects(self, value: Result) -> list[Result]:
        values = [value] * self.world_size
        if not self.is_alone:
            # torch sends objects from the host if it can, and otherwise from the current GPU.
            with self._transport_device(_HOST):
                dist.all_gather_object(values, value, group=self.group)
        return values

    def connect(self) -> "TorchCommunicator":
        """Return a copy that is ready for `exchange`. A collective call."""
        device, backends = self.device or _HOST, self._backends()
        # Both ends of a message must use the same backend, and gloo sends only host memory.
        kinds_differ = len(set(self.all_gather_objects(device.type))) > 1
        if "cpu" in backends and (kinds_differ or backends.get(device.type) == "gloo"):
            device = _HOST
        with self._transport_device(device) as transport:
            if transport != _HOST and backends[transport.type] == "gloo":
                raise UnavailableError(
                    "gloo sends only host memory from rank to rank, but this group has no backend "
                    'for the CPU. Create it with backend="gloo" or "cpu:gloo,cuda:nccl".'
                )
            # Every rank must take part in a group's first call to NCCL, and not all may exchange.
            dist.all_reduce(torch.zeros(1, device=transport), group=self.group)
        return self.on_device(transport)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Send and receive, after `connect`. A rank with no messages need not call this."""
        if not sends and not receives:
            return
        with self._transport_device(self.device or _HOST) as transport:
            operations, arrivals = [], []
            for peer, rows in sends:
                outgoing = rows.to(transport).resolve_conj().resolve_neg().contiguous()
                operations.append(self._operation(dist.isend, peer, outgoing))
            for peer, room in receives:
                incoming = room
                if room.device != transport:
                    incoming = torch.empty_like(room, device=transport)
                    arrivals.append((room, incoming))
                operations.append(self._operation(dist.irecv, peer, incoming))
            for request in dist.batch_isend_irecv(operations):
                request.wait()
        for room, incoming in arrivals:
            room.copy_(incoming)

    def _operation(self, call: Callable[..., Any], peer: int, tensor: Tensor) -> "dist.P2POp":
        global_peer = peer if self.group is None else dist.get_global_rank(self.group, peer)
        return dist.P2POp(call, _as_bytes(tensor), global_peer, self.group)

    def _backends(self) -> dict[str, str]:
        """Return the backend for each device type. `get_backend` has only what the user typed."""
        return _parsed(dist.get_backend_config(self.group))  # Such as "cpu:gloo,cuda:nccl".

    def _known_gpu(self, device: torch.device) -> torch.device | None:
        group = dist.group.WORLD if self.group is None else self.group
        given_to_torch = getattr(group, "bound_device_id", None)
        for candidate in (device, self.device, given_to_torch, _latest_gpu):
            if candidate is not None and candidate.type == "cuda":
                return candidate
        return None

    @contextmanager
    def _transport_device(self, device: torch.device) -> Iterator[torch.device]:
        """Yield the device through which the group sends data on `device`, and make it current."""
        global _latest_gpu
        backends = self._backends()
        kind = next(kind for kind in (device.type, "cpu", *backends) if kind in backends)
        if backends[kind] != "nccl":
            yield device if kind == device.type else torch.device(kind)
            return
        known = self._known_gpu(device)
        with torch.cuda.device(known or torch.cuda.current_device()):
            gpu = torch.device("cuda", torch.cuda.current_device())
            try:
                yield gpu
            except dist.DistBackendError as error:
                if known is not None:
                    raise
                raise UnavailableError(
                    f"The group has no backend for the CPU, so host data went through {gpu}, the "
                    "current GPU, and NCCL failed. Give each rank its own GPU with "
                    "torch.cuda.set_device, or create the group with "
                    f'backend="cpu:gloo,cuda:nccl". NCCL said: {error}'
                ) from error
        _latest_gpu = gpu
