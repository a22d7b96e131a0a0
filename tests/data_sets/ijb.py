"""A small set in IJB-C's layout, whose faces lie turned and shifted in larger pictures."""

from typing import NamedTuple

import numpy as np
from PIL import Image

TEMPLATE = np.array(
    [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
)


class Written(NamedTuple):
    # For each image: the face as alignment should find it, and its line in the lists.
    faces: np.ndarray
    templates: np.ndarray
    media: np.ndarray
    weights: np.ndarray
    # The first template of each of the people is in a gallery, and the others are probes.
    pairs: np.ndarray


def person_of(template):
    return template // 10


def write_ijb(folder, people=12, prefix="ijbc", galleries=("G1", "G2")):
    random = np.random.default_rng(0)
    (folder / "meta").mkdir(parents=True)
    (folder / "loose_crop").mkdir()
    own = [10 * person + n for person in range(1, people + 1) for n in range(4)]
    templates = random.permutation(np.repeat(own, random.integers(1, 4, len(own))))
    media = random.integers(2, size=len(templates))
    weights = random.uniform(0.1, 1, len(templates)).round(3)
    looks, faces, lines = random.uniform(60, 195, (people + 1, 4, 4, 3)), [], []
    for number, template in enumerate(templates):
        look = (looks[person_of(template)] + random.normal(0, 40, (4, 4, 3))).clip(0, 255)
        faces.append(Image.fromarray(look.astype(np.uint8)).resize((112, 112)))
        angle, shift = random.uniform(-0.2, 0.2), random.uniform(30, 50, 2)
        turn = 1.3 * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        back, padded = np.linalg.inv(turn), np.pad(faces[-1], [(4, 4), (4, 4), (0, 0)], "edge")
        matrix = np.c_[back, 4.5 - back @ (shift + 0.5)].ravel()
        picture = Image.fromarray(padded).transform(
            (230, 220), Image.AFFINE, matrix, Image.BILINEAR
        )
        picture.save(folder / f"loose_crop/{number}.jpg", quality=98, subsampling=0)
        points = " ".join(f"{x:.3f}" for x in (TEMPLATE @ turn.T + shift).ravel())
        lines.append(f"{number}.jpg {points} {weights[number]}")

    def write(name, rows):
        (folder / f"meta/{prefix}_{name}").write_text("".join(f"{row}\n" for row in rows))

    def write_subjects(name, chosen):
        rows = [f"{t},{person_of(t)},img/{n}.jpg" for n, t in enumerate(templates) if t in chosen]
        write(f"1N_{name}.csv", ["TEMPLATE_ID,SUBJECT_ID,FILENAME", *rows])

    enrolled, probes = own[::4], sorted(set(own) - set(own[::4]))
    pairs = np.array([(a, b, person_of(a) == person_of(b)) for a in enrolled for b in probes])
    write("name_5pts_score.txt", lines)
    write("face_tid_mid.txt", [f"{n}.jpg {t} {media[n]}" for n, t in enumerate(templates)])
    write("template_pair_label.txt", [" ".join(map(str, pair)) for pair in pairs])
    write_subjects("probe_mixed", probes)
    for number, name in enumerate(galleries):
        write_subjects(f"gallery_{name}", enrolled[number::2])
    return Written(np.stack(faces), templates, media, weights, pairs)
