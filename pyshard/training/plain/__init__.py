"""A twin of every native pass, in torch's own operators.

They run on a device where our kernels cannot, and are the reference for the kernels in tests. Like
the kernels they never wait for the device, and use float64 only for a float64 head.
"""

from collections.abc import Callable
from typing import Any

import torch

from pyshard.head import passes
from pyshard.training.plain import sampling, softmax, update

TWINS: dict[type, Callable[[Any], None]] = {
    passes.DrawCentres: sampling.draw_centres,
    passes.MarkSample: sampling.mark_sample,
    passes.ListSample: sampling.list_sample,
    passes.PrepareSamples: softmax.prepare_samples,
    passes.GatherCentres: softmax.gather_centres,
    passes.Exponentiate: softmax.exponentiate,
    passes.CombineRanks: softmax.combine_ranks,
    passes.TileFactors: softmax.tile_factors,
    passes.StartUnitGradient: softmax.start_unit_gradient,
    passes.AddUnitGradient: softmax.add_unit_gradient,
    passes.WeighUnits: softmax.weigh_units,
    passes.ProjectCentres: softmax.project_centres,
    passes.AddOwnGradient: softmax.add_own_gradient,
    passes.AddCommonGradient: softmax.add_common_gradient,
    passes.ProjectEmbeddings: softmax.project_embeddings,
    passes.Update: update.update,
}


def run(work: Any) -> None:
    with torch.no_grad():
        TWINS[type(work)](work)
