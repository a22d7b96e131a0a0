"""Training images, from a RecordIO file or from a folder of photographs for each person."""

import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from pyshard.data import RecordDataset
from pyshard.models import ImageInput

SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".pgm", ".ppm"}


@dataclass
class Augment:
    """A random mirror. `jitter` crops up to that share from each side, and varies brightness."""

    input: ImageInput
    jitter: float

    def __call__(self, image: Image.Image) -> np.ndarray:
        left, right = (random.uniform(0, self.jitter) * image.width for _ in range(2))
        top, bottom = (random.uniform(0, self.jitter) * image.height for _ in range(2))
        box = left, top, image.width - right, image.height - bottom
        _, height, width = self.input.size
        image = image.resize((width, height), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            image = ImageOps.mirror(image)
        return self.input.prepare(image) + random.gauss(0, self.jitter)


def people_in(folder: Path) -> dict[str, list[Path]]:
    """Each person's photographs, in the order of their classes."""
    people = {}
    for person in sorted(folder.glob("[!.]*/")):
        files = [file for file in person.glob("[!.]*") if file.suffix.lower() in SUFFIXES]
        if files:
            people[person.name] = sorted(files)
    if len(people) < 2:
        sys.exit(f"{folder} must have a folder of photographs for each of two or more people.")
    return people


class FolderDataset:
    def __init__(self, folder: Path, transform: Augment) -> None:
        people = people_in(folder).values()
        self.samples = [(file, label) for label, files in enumerate(people) for file in files]
        self.num_classes = len(people)
        self.transform = transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        file, label = self.samples[index]
        image = Image.open(file)
        if image.mode.startswith(("I", "F")):  # Converting it would clip its values at 255.
            raise ValueError(f"{file} has more than 8 bits for each pixel. Save it with 8.")
        return self.transform(image.convert("RGB")), label


def open_faces(path: Path, transform: Augment) -> RecordDataset | FolderDataset:
    if path.is_dir() and not any(path.glob("*.rec")):
        return FolderDataset(path, transform)
    return RecordDataset(path, transform)
