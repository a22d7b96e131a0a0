"""Folders of synthetic people, who are easy to tell apart."""

import io

import numpy as np
from PIL import Image


def write_people(folder, count, images=6):
    random = np.random.default_rng(0)
    for person in range(1, count + 1):
        (folder / f"s{person}").mkdir(parents=True)
        face = random.uniform(40, 215, (4, 4))
        for number in range(images):
            pixels = (face + random.normal(0, 8, face.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((24, 24)).save(folder / f"s{person}" / f"{number}.pgm")
    return folder


def jpeg(seed=0, size=(24, 32), **options):
    pixels = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size).save(file, "JPEG", **options)
    return file.getvalue()
