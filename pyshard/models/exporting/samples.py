"""The images that an export is checked and calibrated on."""

from pathlib import Path

import numpy as np
import torch

from pyshard.checkpoint.io.arrays import LazyArray
from pyshard.checkpoint.io.containers import numpy_file
from pyshard.checkpoint.io.source import SourceFile
from pyshard.data import RecordDataset
from pyshard.models.inputs import ImageInput
from pyshard.storage.paths import PathLike, locate

# As many as NNCF calibrates on by default.
_FROM_RECORDS = 300


def are_records(path: PathLike) -> bool:
    return Path(path).suffix == ".rec" or Path(path).is_dir()


def from_records(path: PathLike, input: ImageInput) -> torch.Tensor:
    """Spread evenly over the set, since it is often sorted by person."""
    dataset = RecordDataset(path, transform=input.prepare)
    count = min(len(dataset), _FROM_RECORDS)
    images = [dataset[n * len(dataset) // count][0] for n in range(count)]
    return torch.from_numpy(np.stack(images)).float().contiguous()


def from_array(path: PathLike) -> torch.Tensor:
    file = SourceFile(locate(path, "images"))
    array = numpy_file.load(file)
    if not isinstance(array, LazyArray):
        raise file.error("is an archive. Save the images as one array, with numpy.save.")
    if array.dtype.kind != "f" or len(array.shape) < 2 or 0 in array.shape:
        raise file.error(
            f"holds {array.dtype} of shape {array.shape}, but must hold a batch of images as the "
            "backbone takes them: normalised floats."
        )
    return torch.from_numpy(array.load()).float()
