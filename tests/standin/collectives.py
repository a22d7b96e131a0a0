"""Collectives on the stand-in's tensors, which gloo carries through the host."""

import torch
import torch.distributed as dist


def _through_host(name):
    collective = getattr(dist, name)

    def call(out, *args, **options):
        tensors = [out, *(each for each in args if isinstance(each, torch.Tensor))]
        assert all(each.is_contiguous() for each in tensors), f"{name} needs contiguous tensors"
        assert len({each.device for each in tensors}) == 1, f"{name} needs one device"
        host = out.to("cpu", non_blocking=True)
        on_host = [x.to("cpu", non_blocking=True) if torch.is_tensor(x) else x for x in args]
        collective(host, *on_host, **options)
        out.copy_(host, non_blocking=True)

    return call


def patch():
    for name in ("all_gather_single", "reduce_scatter_single", "all_reduce"):
        setattr(dist, name, _through_host(name))
