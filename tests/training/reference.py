"""The head as a formula, unsharded and dense."""

import torch
from torch.nn.functional import cross_entropy, normalize, one_hot


def plain_loss(embeddings, weight, labels, scale=64, m1=1, m2=0.5, m3=0, threshold=0, classes=None):
    cosines = normalize(embeddings) @ normalize(weight).T
    is_own = one_hot(labels, len(weight)).bool()
    own = (m1 * cosines[is_own].arccos() + m2).cos() - m3
    if threshold:
        cosines = cosines * (cosines <= threshold)
    logits = scale * torch.where(is_own, own[:, None], cosines)
    if classes is not None:
        logits = logits.masked_fill(
            ~torch.isin(torch.arange(len(weight)).to(classes), classes), -torch.inf
        )
    return cross_entropy(logits, labels)


def batch(size, width, classes, seed=0, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    embeddings = torch.randn(size, width, generator=generator).to(device, dtype).requires_grad_()
    return embeddings, torch.randint(classes, [size], generator=generator).to(device)


def sampled_classes(head):
    index = head.weight.grad.rows.index
    return index[index < len(head.weight)] + head.partition.range(head.rank).start
