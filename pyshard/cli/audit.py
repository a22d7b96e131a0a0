"""The audit command. Its docstring is the help text."""

from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pyshard.cli import display, options
from pyshard.cli.networks import ModelOptions, connected_ranks, runs_model
from pyshard.cli.options import Quiet, input_file
from pyshard.errors import CheckpointError
from pyshard.extras import import_optional

if TYPE_CHECKING:
    from pyshard.audit.findings import Findings
    from pyshard.models.evaluation.embedder import Embedder


def _embedder(network: ModelOptions, model: str | None, step: str) -> "Embedder":
    if model is not None:
        return network.embedder(options.step_to_use(model, quiet=True))
    try:
        return network.embedder(step)
    except CheckpointError as error:
        raise CheckpointError(f"{error} To name the backbone's file, pass --model.") from None


def _summary(findings: "Findings") -> list[str]:
    import numpy as np

    from pyshard.data.joins import lowest_of_groups

    sizes = np.bincount(lowest_of_groups(*findings.duplicates[:2], len(findings.names)))
    joined = f"{len(findings.duplicates.first):,} pairs of duplicate classes"
    if sizes.max() > 1:
        joined += (
            f". Joining them leaves {np.count_nonzero(sizes):,} of {len(findings.names):,} "
            f"classes, and makes at most {sizes.max():,} into one"
        )
    suspects = f"{len(findings.suspects) + len(findings.broken):,} of {len(findings.labels):,}"
    lines = [f"duplicates.csv has {joined}.", f"suspects.csv has {suspects} images."]
    if len(findings.broken):
        lines.append(f"Of those, {len(findings.broken):,} cannot be decoded.")
    if len(findings.excused):
        lines.append(
            f"Another {len(findings.excused):,} are near a listed duplicate of their class. If you "
            "reject such a pair, audit again with a higher --duplicate-threshold."
        )
    return lines


@runs_model
def audit(
    network: ModelOptions,
    checkpoint: Annotated[
        str, Argument(metavar="CHECKPOINT", help="A run's folder or a checkpoint, with its head.")
    ],
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA... OUT",
            help="The sets that it was trained on, in their order, and then the folder to write.",
        ),
    ],
    duplicate_threshold: Annotated[
        float, Option(metavar="X", help="List two classes if their cosine is above this.")
    ] = 0.5,
    suspect_threshold: Annotated[
        float,
        Option(
            metavar="X",
            help="List an image if its cosine with another class, less that with its own, is "
            "above this. A value below 0 lists more.",
        ),
    ] = 0.0,
    max_angle: Annotated[
        float,
        Option(metavar="DEGREES", help="With sub-centres, list images this far from the dominant."),
    ] = 75.0,
    model: Annotated[
        str | None, input_file("The head's backbone or its export, if CHECKPOINT lacks it.")
    ] = None,
    sub_centres: Annotated[
        int,
        Option(min=1, metavar="K", help="In a trainer's checkpoint, K adjacent rows are a class."),
    ] = 1,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier audit.")] = False,
    quiet: Quiet = False,
) -> None:
    """Find duplicate classes and mislabelled images.

    Writes duplicates.csv for `remap --join` and `pack --join`, suspects.csv for `pack --skip`, and
    audit.html, which shows the worst cases. For several ranks, start it as
    `torchrun --nproc-per-node N -m pyshard audit`.

    Example: pyshard audit run faces findings
    """
    if len(data) < 2:
        raise typer.BadParameter("expected CHECKPOINT, one or more sets, and then OUT.")
    for name, value, low, high in (
        ("--duplicate-threshold", duplicate_threshold, -1, 1),
        ("--suspect-threshold", suspect_threshold, -2, 2),
        ("--max-angle", max_angle, 0, 180),
    ):
        if not low <= value <= high:
            raise typer.BadParameter(f"expected {low} to {high}, got {value:g}.", param_hint=name)
    network.check(model or checkpoint)
    import_optional("torch", "An audit")
    from pyshard.audit.centres import Centres
    from pyshard.audit.findings import Thresholds
    from pyshard.audit.run import Audit, AuditFolder, open_head
    from pyshard.data.pictures import Pictures
    from pyshard.models.evaluation.modules import own_device
    from pyshard.storage.paths import as_path

    thresholds = Thresholds(
        duplicate=duplicate_threshold, suspect=suspect_threshold, angle=max_angle
    )
    sources = [as_path(path, "DATA", is_read=True) for path in data[:-1]]
    out = as_path(data[-1], "OUT")
    folder = AuditFolder(out, overwrite)
    with connected_ranks() as ranks, closing(folder), options.quiet_libraries():
        quiet = quiet or ranks.rank > 0
        ranks.run_on_rank0(folder.open)
        pictures = ranks.run_locally(lambda: Pictures(sources))
        step = ranks.run_on_rank0(lambda: options.step_to_use(checkpoint, quiet))
        centres = ranks.run_locally(
            lambda: Centres(open_head(step, pictures, sub_centres), own_device(network.device))
        )
        embedder = ranks.run_locally(lambda: _embedder(network, model, step))
        stages = partial(display.progress, quiet=quiet, in_bytes=False)
        job = Audit(pictures=pictures, embedder=embedder, ranks=ranks, stages=stages)
        findings = job.run(centres, thresholds)
        ranks.run_on_rank0(lambda: folder.commit(findings, pictures) if findings else None)
    if findings and not quiet:
        display.show(*_summary(findings), f"Look at {out / 'audit.html'} before you use them.")
