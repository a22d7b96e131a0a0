"""A reference for every native op, in torch's own operators.

The references run on a device where our kernels cannot, and tests compare the kernels with them.
They use float64 only for a float64 head. Unlike the kernels, some of them wait for the device.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyshard.head import ops
from pyshard.training.reference import backward, forward, loss, sampling, update

IMPLEMENTATIONS: dict[type, Callable[[Any], None]] = {
    ops.InitCentres: sampling.init_centres,
    ops.MarkClasses: sampling.mark_classes,
    ops.ListClasses: sampling.list_classes,
    ops.PrepareBatch: forward.prepare_batch,
    ops.PrepareReweighting: loss.prepare_reweighting,
    ops.GatherCentres: forward.gather_centres,
    ops.Exponentiate: forward.exponentiate,
    ops.UpdateTopK: forward.update_topk,
    ops.CombineRanks: forward.combine_ranks,
    ops.CrossEntropy: loss.cross_entropy,
    ops.TileBackward: backward.tile_backward,
    ops.CentresBackward: backward.centres_backward,
    ops.AddPositiveGradient: backward.add_positive_gradient,
    ops.EmbeddingsBackward: backward.embeddings_backward,
    ops.ExpandGradient: backward.expand_gradient,
    ops.FlagNonFinite: update.flag_non_finite,
    ops.PrepareUpdate: update.prepare_update,
    ops.Update: update.update,
}


def run(op: Any) -> None:
    # Through `data`, autograd sees no more of a reference's writes than of a kernel's.
    fields = {name: getattr(op, name) for name in op.__slots__}
    arrays = {name: value.data for name, value in fields.items() if isinstance(value, Tensor)}
    with torch.no_grad(), torch.autocast(next(iter(arrays.values())).device.type, enabled=False):
        IMPLEMENTATIONS[type(op)](replace(op, **arrays))
