"""What sub-centres gain on synthetic identities with wrong labels.

Run it as `python -m benchmarks.noisy_labels`. It prints the table of docs/noisy-labels.md.
"""

import argparse
import copy
import math
import statistics

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

import pyshard

CLASSES, IMAGES, TEST_PEOPLE = 500, 40, 500
IDENTITY, NUISANCE, PIXELS, EMBEDDING = 16, 16, 64, 32
BATCH, SCALE = 256, 32
FAR = 1e-3
MIN_COSINE = math.cos(math.radians(75))


class World:
    """A picture is a fixed, nonlinear mix of a person's vector, a pose's, and some noise."""

    def __init__(self) -> None:
        self.mix = torch.randn(IDENTITY + NUISANCE, PIXELS) / math.sqrt(IDENTITY + NUISANCE)

    def pictures(self, people: Tensor) -> Tensor:
        varied = people + 0.35 * torch.randn_like(people)
        return torch.tanh(torch.cat([varied, torch.randn(len(people), NUISANCE)], 1) @ self.mix)

    def training_set(self, wrong_share: float, kind: str) -> tuple[Tensor, Tensor]:
        """A wrong picture shows a random other class, or one of its class's two intruders."""
        people, labels = torch.randn(CLASSES, IDENTITY), torch.arange(CLASSES).repeat(IMAGES)
        is_wrong = torch.rand(len(labels)) < wrong_share
        if kind == "scattered":
            others = people[(labels + torch.randint(1, CLASSES, labels.shape)) % CLASSES]
        else:
            others = torch.randn(CLASSES, 2, IDENTITY)[labels, torch.randint(2, labels.shape)]
        return self.pictures(torch.where(is_wrong[:, None], others, people[labels])), labels

    def test_set(self) -> tuple[Tensor, Tensor]:
        people = torch.randn(TEST_PEOPLE, IDENTITY)
        return self.pictures(people.repeat(4, 1)), torch.arange(TEST_PEOPLE).repeat(4)


def train(
    backbone: nn.Module, head: nn.Module, pictures: Tensor, labels: Tensor, steps: int
) -> None:
    parameters = [*backbone.parameters(), *head.parameters()]
    optimizer = pyshard.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, steps)
    backbone.train()
    for _ in range(steps):
        rows = torch.randint(len(labels), [BATCH])
        head(backbone(pictures[rows]), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    backbone.eval()


@torch.no_grad()
def true_accept_rate(backbone: nn.Module, pictures: Tensor, labels: Tensor) -> float:
    embeddings = normalize(backbone(pictures))
    first, second = torch.triu_indices(len(labels), len(labels), 1)
    scores, same = (embeddings @ embeddings.T)[first, second], labels[first] == labels[second]
    threshold = scores[~same].topk(int(FAR * (~same).sum())).values[-1]
    return (scores[same] > threshold).float().mean().item()


def experiment(wrong_share: float, kind: str, seed: int, steps: int) -> dict[str, float]:
    """Every model trains in two stages of `steps`. Return each one's rate on unseen people."""
    torch.manual_seed(seed)
    world = World()
    (pictures, labels), test = world.training_set(wrong_share, kind), world.test_set()
    start = nn.Sequential(
        *(nn.Linear(PIXELS, 256), nn.BatchNorm1d(256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU()),
        *(nn.Linear(256, EMBEDDING), nn.BatchNorm1d(EMBEDDING)),
    )
    rates = {}

    def second_stage(name: str, backbone: nn.Module, head: nn.Module, kept: Tensor) -> None:
        backbone, head = copy.deepcopy((backbone, head))
        train(backbone, head, pictures[kept], labels[kept], steps)
        rates[name] = true_accept_rate(backbone, *test)

    for count in (1, 3):
        backbone, margin = copy.deepcopy(start), pyshard.ArcFace(SCALE)
        head = pyshard.PartialFC(EMBEDDING, CLASSES, margin=margin, sub_centres=count, seed=seed)
        train(backbone, head, pictures, labels, steps)
        second_stage(f"K = {count}", backbone, head, torch.arange(len(labels)))
        with torch.no_grad():
            embeddings = backbone(pictures)
            single = head.with_dominant_sub_centres([(embeddings, labels)])
            is_near = single.eval()(embeddings, labels, details=True).cosines > MIN_COSINE
        second_stage(f"K = {count}, then cleaned", backbone, single.train(), is_near)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    cases = [(0, "scattered")] + [
        (x, kind) for kind in ("scattered", "intruders") for x in (0.2, 0.4)
    ]
    for share, kind in cases:
        runs = [experiment(share, kind, seed, options.steps) for seed in range(options.seeds)]
        print(f"{share:.0%} wrong, {kind}")
        for name in runs[0]:
            rates = [100 * run[name] for run in runs]
            print(
                f"  {name:20} {statistics.mean(rates):.1f}% ({min(rates):.1f} to {max(rates):.1f})"
            )


if __name__ == "__main__":
    main()
