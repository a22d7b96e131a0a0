"""A twin of every native pass, in torch's own operators.

They run on a device where our kernels cannot, and are the reference for the kernels in tests. They
use float64 only for a float64 head. Unlike the kernels, some of them wait for the device.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyshard.head import passes
from pyshard.training.plain import gradients, loss, sampling, softmax, update

TWINS: dict[type, Callable[[Any], None]] = {
    passes.DrawCentres: sampling.draw_centres,
    passes.MarkSample: sampling.mark_sample,
    passes.ListSample: sampling.list_sample,
    passes.PrepareSamples: softmax.prepare_samples,
    passes.GatherCentres: softmax.gather_centres,
    passes.Exponentiate: softmax.exponentiate,
    passes.KeepNearest: softmax.keep_nearest,
    passes.CombineRanks: softmax.combine_ranks,
    passes.CrossEntropy: loss.cross_entropy,
    passes.NextTile: gradients.next_tile,
    passes.ProjectCentres: gradients.project_centres,
    passes.AddOwnGradient: gradients.add_own_gradient,
    passes.ProjectEmbeddings: gradients.project_embeddings,
    passes.ExpandGradient: gradients.expand_gradient,
    passes.FlagNonFinite: update.flag_non_finite,
    passes.PrepareUpdate: update.prepare_update,
    passes.Update: update.update,
}


def run(work: Any) -> None:
    # Through `data`, autograd sees no more of a twin's writes than of a kernel's.
    fields = {name: getattr(work, name) for name in work.__slots__}
    arrays = {name: value.data for name, value in fields.items() if isinstance(value, Tensor)}
    with torch.no_grad(), torch.autocast(next(iter(arrays.values())).device.type, enabled=False):
        TWINS[type(work)](replace(work, **arrays))
