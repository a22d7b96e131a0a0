"""A stand-in for NCCL, and for gloo on a GPU. Every group is really gloo, on the host.

A group answers to the backend that it was asked for, and each call is held to that backend's
rules. Where NCCL would hang, or its behaviour is undefined, the call raises instead.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.cuda.nccl
import torch.distributed as dist

_real = SimpleNamespace(**vars(dist))


@dataclass
class _Group:
    # As the user gave it.
    name: str
    # This rank's GPU, once a call by all ranks has set NCCL up.
    gpu: torch.device | None = None

    @property
    def config(self):
        known = {"gloo": "cpu:gloo,cuda:gloo", "nccl": "cuda:nccl", "undefined": "cuda:nccl"}
        return known.get(self.name, self.name)

    @property
    def backends(self):
        return dict(pair.split(":") for pair in self.config.split(","))


_groups = {}


def _state(group):
    return _groups[group or dist.group.WORLD]


def _current_gpu():
    return torch.device("cuda", torch.cuda.current_device())


def _init_process_group(backend=None, **options):
    _real.init_process_group("gloo", **options)
    _groups[dist.group.WORLD] = _Group(backend or "undefined")


def _new_group(ranks=None, *, backend=None, device_id=None, **options):
    group = _real.new_group(ranks, backend="gloo", **options)
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        _groups[group] = _Group(backend or _state(None).name)
        if device_id is not None:
            group.bound_device_id = device_id
            _enter_collective(group, device_id)
    return group


def _backend(group, device):
    backends = _state(group).backends
    if device.type not in backends:
        raise RuntimeError(f"No backend type associated with device type {device.type}")
    return backends[device.type]


def _device(tensors):
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Tensors must be contiguous")
    if len({tensor.device for tensor in tensors}) > 1:
        raise ValueError("Tensors must be on one device")
    return tensors[0].device


def _require_same_gpu(group, device):
    gpu = _state(group).gpu
    if device != gpu:
        raise RuntimeError(f"NCCL would hang: this rank has used {gpu}, and now uses {device}.")


def _enter_collective(group, device):
    if _backend(group, device) != "nccl":
        return
    if _state(group).gpu is None:
        gpus = [None] * dist.get_world_size(group)
        _real.all_gather_object(gpus, device.index, group)
        if len(set(gpus)) < len(gpus):
            raise dist.DistBackendError(f"Duplicate GPU detected: the ranks are on {gpus}.")
        _state(group).gpu = device
    _require_same_gpu(group, device)


def _on_host(tensor):
    # A blocking copy would be logged as a wait, which a real collective is not.
    return tensor.to("cpu", non_blocking=True)


def _all_reduce(tensor, op=dist.ReduceOp.SUM, group=None):
    _enter_collective(group, _device([tensor]))
    host = _on_host(tensor)
    _real.all_reduce(host, op, group)
    tensor.copy_(host, non_blocking=True)


def _from_input_to_output(collective):
    def call(out, tensor, group=None):
        _enter_collective(group, _device([out, tensor]))
        host = torch.empty_like(out, device="cpu")
        collective(host, _on_host(tensor), group=group)
        out.copy_(host, non_blocking=True)

    return call


def _all_gather_object(values, value, group=None):
    if "cpu" not in _state(group).backends:
        _enter_collective(group, _current_gpu())
    _real.all_gather_object(values, value, group)


def _enter_exchange(group, device):
    if _backend(group, device) == "gloo":
        if device.type != "cpu":
            raise RuntimeError("gloo sends only host memory from rank to rank.")
        return
    # Stricter than NCCL, which allows it if every rank takes part. One rank cannot tell.
    if _state(group).gpu is None:
        raise RuntimeError("A group's first call to NCCL must be one that all ranks make.")
    _require_same_gpu(group, device)
    if device != _current_gpu():
        raise RuntimeError(f"NCCL may hang: {device} sends while {_current_gpu()} is current.")


def _batch_isend_irecv(operations):
    group = operations[0].group
    device = _device([operation.tensor for operation in operations])
    _enter_exchange(group, device)
    if device.type == "cpu":
        return _real.batch_isend_irecv(operations)

    # NCCL lets a rank send to itself, and gloo does not.
    rank = dist.get_rank()
    to_self = [each.tensor for each in operations if each.peer == rank and each.op is dist.isend]
    requests, arrivals = [], []
    for each in operations:
        if each.peer != rank:
            host = _on_host(each.tensor)
            requests.append(each.op(host, each.peer, group))
            if each.op is dist.irecv:
                arrivals.append((each.tensor, host))
        elif each.op is dist.irecv:
            arrivals.append((each.tensor, to_self.pop(0)))
    for request in requests:
        request.wait()
    for tensor, values in arrivals:
        tensor.copy_(values, non_blocking=True)
    return []


def patch():
    replacements = {
        "all_gather_object": _all_gather_object,
        "all_gather_single": _from_input_to_output(_real.all_gather_single),
        "all_reduce": _all_reduce,
        "batch_isend_irecv": _batch_isend_irecv,
        "get_backend": lambda group=None: _state(group).name,
        "get_backend_config": lambda group=None: _state(group).config,
        "init_process_group": _init_process_group,
        "new_group": _new_group,
        "reduce_scatter_single": _from_input_to_output(_real.reduce_scatter_single),
    }
    vars(dist).update(replacements)
    # torch logs it when a call fails, and its absence would hide that error.
    torch.cuda.nccl.version = lambda: (0, 0, 0)
