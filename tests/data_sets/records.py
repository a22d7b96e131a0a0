"""The files that MXNet wrote, and a writer for others."""

import io
import struct
import subprocess

import numpy as np
from PIL import Image

from tests.checkpoint.cases import DATA

RECORD_SETS = ["header", "shuffled_idx", "no_header", "multi_label", "multipart", "im2rec"]
PAIR_SETS = ["bin_py2", "bin_bytes_p2", "bin_bytes_p4", "bin_numpy_p3", "bin_numpy2_p5"]


def unpack(folder):
    subprocess.run(["tar", "-xf", DATA / "recordio.tar.xz", "-C", folder], check=True)
    return folder


def expected(folder):
    with np.load(folder / "expected.npz") as arrays:
        return dict(arrays)


def png(pixels):
    data = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(data, "PNG")
    return data.getvalue()


IMAGE = png(np.zeros((2, 2, 3)))


def with_header(people, each):
    """insightface's layout: the images from key 1, the header, and each person's range."""
    stop = people * each + 1
    images = [(key, [(key - 1) // each, 1], IMAGE) for key in range(1, stop)]
    ranges = [(stop + n, [1 + n * each, 1 + (n + 1) * each], b"") for n in range(people)]
    return [*images, (0, [stop, stop + people], b""), *ranges]


def write_records(path, records):
    """Each is a key, a label or a list of them, and a payload."""
    lines = []
    with path.open("wb") as file:
        for key, label, payload in records:
            lines.append(f"{key}\t{file.tell()}\n")
            labels = label if isinstance(label, list) else []
            data = struct.pack("<IfQQ", len(labels), 0 if labels else label, key, 0)
            data += np.array(labels, "<f4").tobytes() + payload
            file.write(struct.pack("<II", 0xCED7230A, len(data)) + data + bytes(-len(data) % 4))
    path.with_suffix(".idx").write_text("".join(lines))
    return path
