"""arcface_torch's vision transformers, with its key names."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from pyshard.checkpoint.backbones import networks
from pyshard.errors import integer, number

_HEADS = 8
_INITIAL_DEVIATION = 0.02
_NORM_EPSILON = 2e-5


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)
        self.scale = (width // _HEADS) ** -0.5
        self.is_fused = True

    def forward(self, tokens: Tensor) -> Tensor:
        _, count, width = tokens.shape
        parts = self.qkv(tokens).reshape(-1, count, 3, _HEADS, width // _HEADS)
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind()
        if self.is_fused:
            mixed = scaled_dot_product_attention(query, key, value)
        else:
            mixed = (query @ key.transpose(2, 3) * self.scale).softmax(3) @ value
        result: Tensor = self.proj(mixed.transpose(1, 2).flatten(2))
        return result


def unfuse_attention(model: nn.Module) -> None:
    """Have the ViTs in a model compute their attention by plain products."""
    for module in model.modules():
        if isinstance(module, _Attention):
            module.is_fused = False


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, networks.VIT_EXPANSION * width)
        self.fc2 = nn.Linear(networks.VIT_EXPANSION * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        result: Tensor = self.fc2(nn.functional.relu6(self.fc1(tokens)))
        return result


class _Block(nn.Module):
    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.attn = _Attention(width)
        self.mlp = _Mlp(width)
        self.drop_path = drop_path

    def _dropped(self, branch: Tensor) -> Tensor:
        """Zero the branch for a random share of the samples, and scale up the others."""
        if not self.training or self.drop_path == 0:
            return branch
        return branch * nn.functional.dropout(branch.new_ones(len(branch), 1, 1), self.drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self._dropped(self.attn(self.norm1(tokens)))
        return tokens + self._dropped(self.mlp(self.norm2(tokens)))


class _Patches(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, width, networks.VIT_PATCH, stride=networks.VIT_PATCH)

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.proj(images).flatten(2).transpose(1, 2)
        return tokens


class Vit(nn.Module):
    def __init__(
        self, network: networks.Vit, drop_path: float = 0.0, mask_ratio: float = 0.0
    ) -> None:
        super().__init__()
        width, size = network.width, network.embedding_size
        self.embedding_size, self.mask_ratio = size, mask_ratio
        self.pos_embed = nn.Parameter(torch.empty(1, networks.VIT_TOKENS, width))
        # Without masking it gets no gradient, which DDP would wait for.
        self.mask_token = nn.Parameter(torch.empty(1, 1, width), requires_grad=mask_ratio > 0)
        self.patch_embed = _Patches(network.channels, width)
        rates = (drop_path * block / (network.depth - 1) for block in range(network.depth))
        self.blocks = nn.Sequential(*(_Block(width, rate) for rate in rates))
        self.norm = nn.LayerNorm(width)
        self.feature = nn.Sequential(
            nn.Linear(networks.VIT_TOKENS * width, width, bias=False),
            nn.BatchNorm1d(width, eps=_NORM_EPSILON),
            nn.Linear(width, size, bias=False),
            nn.BatchNorm1d(size, eps=_NORM_EPSILON),
        )
        nn.init.normal_(self.pos_embed, std=_INITIAL_DEVIATION)
        nn.init.normal_(self.mask_token, std=_INITIAL_DEVIATION)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=_INITIAL_DEVIATION)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def _with_masking(self, tokens: Tensor) -> Tensor:
        """Run the blocks on a random part of each image's tokens, and fill the gaps afterwards."""
        batch, count, width = tokens.shape
        order = torch.rand(batch, count, device=tokens.device).argsort(1)
        kept = order[:, : max(1, int(count * (1 - self.mask_ratio))), None].expand(-1, -1, width)
        seen = self.norm(self.blocks(tokens.gather(1, kept)))
        return self.mask_token.to(seen.dtype).expand(batch, count, width).scatter(1, kept, seen)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patch_embed(images) + self.pos_embed
        if self.training and self.mask_ratio > 0:
            tokens = self._with_masking(tokens)
        else:
            tokens = self.norm(self.blocks(tokens))
        embeddings: Tensor = self.feature(tokens.flatten(1))
        return embeddings


def _factory(name: str) -> Callable[..., Vit]:
    def build(embedding_size: int = 512, drop_path: float = 0.1, mask_ratio: float = 0.1) -> Vit:
        width, depth = networks.VIT_SIZES[name]
        size = integer(embedding_size, "embedding_size", 1)
        network = networks.Vit(width=width, depth=depth, embedding_size=size)
        return Vit(
            network, number(drop_path, "drop_path", 0, 1), number(mask_ratio, "mask_ratio", 0, 1)
        )

    return build


FACTORIES = {name: _factory(name) for name in networks.VIT_SIZES}
