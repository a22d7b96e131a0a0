"""Sub-centres, CurricularFace and MV-Softmax as their authors define them: dense, in float64."""

import math
from dataclasses import dataclass, field

import torch
from torch.nn.functional import cross_entropy, normalize, one_hot


def class_cosines(embeddings, weight):
    centres = normalize(weight.view(-1, embeddings.shape[1]))
    return (normalize(embeddings) @ centres.T).view(len(embeddings), len(weight), -1).max(2).values


def arcface(cosines, own, t):
    return (own.arccos() + 0.5).cos() * 64, cosines * 64


def curricular(cosines, own, t):
    wider = (own.arccos() + 0.5).cos()
    target = torch.where(own > math.cos(math.pi - 0.5), wider, own - 0.5 * math.sin(0.5))
    return target * 64, torch.where(cosines > wider, cosines * (t + cosines), cosines) * 64


def mv_softmax(angular=False, easy_margin=True):
    def logits(cosines, own, t):
        wider = (own.arccos() + 0.35).cos() if angular else own - 0.35
        target = torch.where(own > 0, wider, own) if easy_margin else wider
        return target * 32, torch.where(cosines > wider, 1.2 * cosines + 0.2, cosines) * 32

    return logits


@dataclass(frozen=True)
class Variant:
    margin: str
    logits: object
    sub_centres: int = 1
    options: dict = field(default_factory=dict)

    def head(self, package, width, classes, **options):
        margin = getattr(package, self.margin)(**self.options)
        return package.PartialFC(
            width, classes, margin=margin, sub_centres=self.sub_centres, **options
        )

    def expected(self, embeddings, weight, labels, *, classes=None, weights=None, t=0.0):
        """Return the loss, both gradients, and CurricularFace's `t` after this training step."""
        x, w = (torch.as_tensor(a).detach().cpu().double() for a in (embeddings, weight))
        labels = torch.as_tensor(labels).cpu()
        cosines = class_cosines(x.requires_grad_(), w.requires_grad_())
        own = cosines.gather(1, labels[:, None])
        t = 0.99 * t + 0.01 * own.mean().item()
        target, others = self.logits(cosines, own, t)
        logits = torch.where(one_hot(labels, len(w)).bool(), target, others)
        if classes is not None:
            is_sampled = torch.isin(torch.arange(len(w)), torch.as_tensor(classes).cpu())
            logits = logits.masked_fill(~is_sampled, -torch.inf)
        losses = cross_entropy(logits, labels, reduction="none")
        weights = torch.ones(len(x)) if weights is None else torch.as_tensor(weights)
        loss = (losses * weights).sum() / weights.sum()
        return loss.detach(), *torch.autograd.grad(loss, [x, w]), t


def _mv(sub_centres=1, **options):
    return Variant("MVSoftmax", mv_softmax(**options), sub_centres, options)


VARIANTS = {
    "arcface-3": Variant("ArcFace", arcface, 3),
    "arcface-5": Variant("ArcFace", arcface, 5),
    "curricular": Variant("CurricularFace", curricular),
    "curricular-2": Variant("CurricularFace", curricular, 2),
    "mv-am": _mv(),
    "mv-am-strict-4": _mv(4, easy_margin=False),
    "mv-arc": _mv(angular=True),
    "mv-arc-strict": _mv(angular=True, easy_margin=False),
}


def near_their_centres(weight, width, size=24, seed=0):
    """A batch from nearly opposite its centres to near them, so that every branch is taken."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.as_tensor(weight).detach().cpu().float()
    labels = torch.randint(len(weight), [size], generator=generator)
    labels[size // 2 :: 3] = labels[0]
    centres = weight.view(len(weight), -1, width)
    chosen = normalize(centres[labels, torch.arange(size) % centres.shape[1]])
    noise = normalize(torch.randn(size, width, generator=generator))
    return torch.linspace(-6, 3, size)[:, None] * chosen + noise, labels


def distance(actual, expected):
    actual = torch.as_tensor(actual).detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()
