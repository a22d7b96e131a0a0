"""The embed command. Its docstring is the help text."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from pyshard.cli import display, options
from pyshard.cli.networks import ModelOptions, connected_ranks, runs_model
from pyshard.cli.options import Landmarks, Model, Quiet, Skip


@runs_model
def embed(
    network: ModelOptions,
    model: Model,
    images: Annotated[
        str, Argument(metavar="IMAGES", help="A RecordIO set, a folder of images, or a list file.")
    ],
    out: Annotated[str, Argument(metavar="OUT.npy", help="The file to write.")],
    landmarks: Landmarks = None,
    skip: Skip = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
    quiet: Quiet = False,
) -> None:
    """Write an embedding for each image.

    Each row is the sum of an image's embedding and its mirror image's. The rows' labels, the
    classes' names and the images' names go beside OUT. For several ranks, start it as
    `torchrun --nproc-per-node N -m pyshard embed`.

    Example: pyshard embed run faces embeddings.npy
    """
    from pyshard.data.pictures import Pictures
    from pyshard.models.evaluation.embedding import EmbeddingsFile, write_embeddings
    from pyshard.storage.paths import as_path, locate

    network.check(model)
    source = as_path(images, "IMAGES", is_read=True)
    file = EmbeddingsFile(as_path(out, "OUT"), overwrite)
    skipped = None if skip is None else locate(skip, "--skip")
    points = None if landmarks is None else locate(landmarks, "--landmarks")
    with connected_ranks() as ranks, closing(file), options.quiet_libraries():
        quiet = quiet or ranks.rank > 0
        ranks.run_on_rank0(file.open)
        pictures = ranks.run_locally(
            lambda: Pictures([source], skip=skipped, landmarks=points, needs_people=False)
        )
        step = ranks.run_on_rank0(lambda: options.step_to_use(model, quiet))
        embedder = ranks.run_locally(lambda: network.embedder(step))
        with display.progress("Embedding", quiet, in_bytes=False) as progress:
            size = write_embeddings(file, embedder, pictures, ranks, progress)
    if not quiet:
        beside = ", ".join(path.name for path in file.sidecars)
        display.show(f"Wrote {out}: {len(pictures):,} embeddings of size {size}, with {beside}.")
        display.left_out(pictures.left_out)
        display.show(f"Input: {embedder.input}.")
