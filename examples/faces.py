"""A folder with one folder of photographs for each person, and verification accuracy on it.

To score an exported model: `python faces.py CONFIG MODEL.xml --data DIR`.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, Dataset

from pyshard.models import load_config

MAX_HELD_OUT = 3000  # Every pair of them is compared.


class Faces(Dataset[tuple[Tensor, int]]):
    def __init__(
        self, photographs: list[tuple[Path, int]], size: Sequence[int], augment: bool
    ) -> None:
        self.photographs, self.size, self.augment = photographs, size, augment

    def __len__(self) -> int:
        return len(self.photographs)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.photographs[index]
        image = Image.open(path).convert("RGB")
        margins = (torch.rand(4) * 0.12 * self.augment * torch.tensor(image.size * 2)).tolist()
        box = margins[0], margins[1], image.width - margins[2], image.height - margins[3]
        pixels = np.array(image.resize((self.size[2], self.size[1]), box=box), np.float32)
        x = torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1
        if self.augment:
            x = (x.flip(2) if torch.rand(()) < 0.5 else x) + 0.1 * torch.randn(())
        return x, label


def read_folder(folder: Path, size: Sequence[int], held_out: int) -> tuple[list[str], Faces, Faces]:
    """The people's names in the order of their classes, and the training and held-out sets."""
    names, training, held = [], [], []
    for person in sorted(path for path in folder.glob("[!.]*") if path.is_dir()):
        files = sorted(
            p for p in person.glob("[!.]*") if p.suffix.lower() in Image.registered_extensions()
        )
        if files:
            count = min(held_out, len(files) // 2, MAX_HELD_OUT - len(held))
            held += [(file, len(names)) for file in files[:count]]
            training += [(file, len(names)) for file in files[count:]]
            names.append(person.name)
    if len(names) < 2:
        sys.exit(f"{folder} must have a folder of photographs for each of two or more people.")
    return names, Faces(training, size, augment=True), Faces(held, size, augment=False)


@torch.no_grad()
def accuracy(embed: Callable[[Tensor], Tensor], faces: Faces) -> float:
    """Same person or not, with both kinds of pair weighing the same.

    Each half of the pairs is judged at the threshold that is best for the other half.
    """
    if len(faces) < 4:
        return float("nan")
    embeddings = normalize(torch.cat([embed(x).cpu() for x, _ in DataLoader(faces, 64)]))
    labels = torch.tensor([label for _, label in faces.photographs])
    first, second = torch.triu_indices(len(labels), len(labels), 1)
    scores, is_same = (embeddings @ embeddings.T)[first, second], labels[first] == labels[second]
    thresholds = torch.linspace(-1, 1, 401)

    def curve(half: int) -> Tensor:
        same, other = (scores[mask][half::2].sort().values for mask in (is_same, ~is_same))
        missed = torch.searchsorted(same, thresholds) / len(same)
        return (1 - missed + torch.searchsorted(other, thresholds) / len(other)) / 2

    a, b = curve(0), curve(1)
    return float(a[b.argmax()] + b[a.argmax()]) / 2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    config = load_config(arguments.config)
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    model = openvino.Core().compile_model(arguments.model, "CPU")
    *_, held = read_folder(arguments.data, config["input_size"], config["held_out"])
    print(
        "verification accuracy: "
        f"{accuracy(lambda x: torch.from_numpy(model(x.numpy())[0]), held):.2%}"
    )
