"""What the Paddle trainers' formats share in reading and writing a whole run."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyshard.checkpoint.backbones import translation
from pyshard.checkpoint.backbones.families import Family
from pyshard.checkpoint.backbones.networks import LAST_SCALE, Network
from pyshard.checkpoint.contents import Contents, StoredHead
from pyshard.checkpoint.formats.common.format import WritableFormat
from pyshard.checkpoint.io.arrays import StoredArray
from pyshard.checkpoint.io.containers import paddle_file
from pyshard.checkpoint.run import Run
from pyshard.errors import listed, require_allowed, warn


def sidecar_tree(contents: Contents, name: str) -> Any:
    """Return a sidecar's tree, or None. After the pyshard format, it is parsed again."""
    if contents.format_extras is not None and name in contents.format_extras.sidecar_trees:
        return contents.format_extras.sidecar_trees[name]
    data = contents.sidecars.get(name)
    return paddle_file.load_within(data) if isinstance(data, StoredArray) else None


class PaddleFormat(WritableFormat):
    """The base of the Paddle trainers' formats. A foreign run reaches them as `Contents.run`."""

    framework = "paddle"

    def write_run(
        self, run: Run, heads: dict[str, StoredHead], network: Network, family: Family, strict: bool
    ) -> Contents:
        if family.resets_last_scale and not np.allclose(
            run.weights[LAST_SCALE].load(), 1, atol=0.01
        ):
            loss = (
                "The last BatchNorm has a trained scale, which PLSC resets to 1 as soon as it "
                "trains. The plsc-2.3 and arcface-torch formats keep it."
            )
            require_allowed([loss], strict)
        run = self._for_own_optimizer(run, strict)
        self.report_schedule(run, strict)
        run = translation.in_float32(translation.from_torch(run, network, family))
        heads = {name: self._for_same_optimizer(head, run, strict) for name, head in heads.items()}
        return Contents(heads=heads, framework=self.framework, run=run)

    def _for_own_optimizer(self, run: Run, strict: bool) -> Run:
        """Drop the settings and the state that the trainer's optimizer has no place for."""
        if run.settings.get("nesterov") or run.settings.get("dampening"):
            warn(
                f"The {self.name} format has no Nesterov momentum or dampening, so those are lost."
            )
        if run.is_adam and "exp_avg" not in (self.tensors or ()):
            loss = (
                f"The {self.name} format is for SGD with momentum. The backbone's AdamW state is "
                "left out, and its momentum starts from zero."
            )
            require_allowed([loss], strict)
            return replace(run, moments={}, settings={"lr": run.rate} if run.rate else {})
        return run

    def _for_same_optimizer(self, head: StoredHead, run: Run, strict: bool) -> StoredHead:
        """Drop the head's state if the backbone's is of another kind: both share one optimizer."""
        # State that the format cannot store at all is reported when the head is adapted.
        unusable = [name for name in head.optimizer_state if name not in run.moment_names]
        unusable = [name for name in unusable if name in (self.tensors or ())]
        if not unusable:
            return head
        loss = (
            f"The head and the backbone have different optimizers, and {self.name} takes one. The "
            f"head's {listed(unusable)} is left out."
        )
        require_allowed([loss], strict)
        tensors = {name: array for name, array in head.tensors.items() if name not in unusable}
        return replace(head, tensors=tensors, settings={})
