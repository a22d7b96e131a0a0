"""Scores the backbone on verification pairs, with the images divided among the ranks."""

import zlib

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pyshard import PyshardError
from pyshard.data import decode_image, read_pairs, score_pairs
from pyshard.models import ImageInput
from pyshard.trainer.augmentation import normalized
from pyshard.trainer.batches import fitted
from pyshard.trainer.ranks import Ranks
from pyshard.trainer.recipe import TrainingError

_BATCH_SIZE = 128


class PairSet:
    """One verification file. This rank's part of it is decoded at once, and so checked."""

    def __init__(self, path: str, input: ImageInput, ranks: Ranks) -> None:
        self.name, self._input, self._ranks = path, input, ranks
        encoded, self._same = read_pairs(path)
        if self._same.all() or not self._same.any():
            raise TrainingError(f"All pairs in {path} are of one kind, so it cannot rank models.")
        self.checksum = zlib.crc32(b"".join(encoded))
        own = range(len(encoded))[ranks.share(len(encoded))]
        _, height, width = input.size
        self._pixels = np.empty((len(own), height, width, 3), np.uint8)
        for row, index in enumerate(own):
            try:
                self._pixels[row] = fitted(decode_image(encoded[index]), height, width)
            except PyshardError as error:
                raise TrainingError(f"{path}, image {index}: {error}") from None

    def _embed(self, backbone: nn.Module, pixels: Tensor) -> Tensor:
        images = normalized(pixels.to(self._ranks.device).permute(0, 3, 1, 2), self._input)
        embeddings: Tensor = backbone(images) + backbone(images.flip(3))
        return embeddings.cpu()

    @torch.no_grad()
    def accuracy(self, backbone: nn.Module) -> float:
        """Return what `pyshard evaluate` would for the saved backbone. A collective call."""
        if self._ranks.size > 1:  # A checkpoint has rank 0's BatchNorm statistics.
            for buffer in backbone.buffers():
                dist.broadcast(buffer, 0)
        backbone.eval()
        batches = torch.from_numpy(self._pixels).split(_BATCH_SIZE) if len(self._pixels) else ()
        own = [self._embed(backbone, pixels) for pixels in batches]
        backbone.train()
        embeddings = torch.cat([part for parts in self._ranks.gather(own) for part in parts])
        if not embeddings.isfinite().all():
            return 0.0
        return score_pairs(embeddings.numpy(), self._same).accuracy
