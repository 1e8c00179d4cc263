"""The post-norm transformer layers of MRT and TBIFormer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator import multi_person as mp
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks import motion
from motionboard.models.blocks.layers import Dropout
from motionboard.models.network import MultiPersonNetwork
from motionboard.models.settings import Hyperparameters

WIDTH = 128
HEADS = 8
HEAD_WIDTH = 64
_INNER = 1024
_WEIGHT_DROPOUT = 0.1


def build_sinusoids(positions: Tensor, width: int = WIDTH) -> Tensor:
    """Return (1, positions, width), with sines and cosines interleaved."""
    rates = 10000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[None]


class PositionTables(nn.Module):
    """Sinusoid tables by name and length, which the authors' checkpoints hold as tensors."""

    def __init__(self, width: int = WIDTH, **lengths: int) -> None:
        super().__init__()
        for name, length in lengths.items():
            self.register_buffer(name, build_sinusoids(torch.arange(length), width))

    def forward(self, name: str, length: int) -> Tensor:
        return self.get_buffer(name)[:, :length]


class Attention(nn.Module):
    def __init__(
        self,
        dropout: float,
        width: int = WIDTH,
        head_width: int = HEAD_WIDTH,
        weight_dropout: float = _WEIGHT_DROPOUT,
    ) -> None:
        super().__init__()
        self.w_qs, self.w_ks, self.w_vs = (
            nn.Linear(width, HEADS * head_width, bias=False) for _ in range(3)
        )
        self.fc = nn.Linear(HEADS * head_width, width, bias=False)
        self.layer_norm = nn.LayerNorm(width, eps=1e-6)
        self.dropout, self.weight_dropout = Dropout(dropout), Dropout(weight_dropout)
        self.scale: float = head_width**-0.5

    def project_heads(self, projection: nn.Linear, tokens: Tensor) -> Tensor:
        """Map (batch, tokens, width) to (batch, heads, tokens, head width)."""
        projected: Tensor = projection(tokens).unflatten(-1, (HEADS, -1))
        return projected.transpose(1, 2).contiguous()

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        if not (self.training and queries.is_cpu):
            dropout = self.weight_dropout.p if self.training else 0
            return functional.scaled_dot_product_attention(
                queries, keys, values, bias, dropout, scale=self.scale
            )
        # On a CPU, the fused kernel of torch has no dropout, and its fallback has slow dropout.
        logits = queries * self.scale @ keys.mT
        weights = (logits if bias is None else logits.add_(bias)).softmax(dim=-1)
        attended: Tensor = self.weight_dropout(weights) @ values
        return attended

    def merge_heads(self, heads: Tensor) -> Tensor:
        merged: Tensor = self.dropout(self.fc(heads.transpose(1, 2).flatten(2)))
        return merged


class SelfAttention(Attention):
    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = (
            self.project_heads(p, tokens) for p in (self.w_qs, self.w_ks, self.w_vs)
        )
        attended = self.merge_heads(self.attend(queries, keys, values))
        result: Tensor = self.layer_norm(tokens + attended)
        return result


class CrossAttention(Attention):
    """Attention for few queries: it applies the key projection to them, not to the memory."""

    def forward(self, tokens: Tensor, memory: Tensor) -> Tensor:
        to_keys, to_values = (p.weight.unflatten(0, (HEADS, -1)) for p in (self.w_ks, self.w_vs))
        queries = torch.einsum("bhqd,hdw->bhqw", self.project_heads(self.w_qs, tokens), to_keys)
        context = self.attend(queries.flatten(1, 2)[:, None], memory[:, None], memory[:, None])
        attended = torch.einsum("bhqw,hdw->bhqd", context.reshape(queries.shape), to_values)
        result: Tensor = self.layer_norm(tokens + self.merge_heads(attended))
        return result


class FeedForward(nn.Module):
    def __init__(self, dropout: float, width: int = WIDTH, inner: int = _INNER) -> None:
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.layer_norm = nn.LayerNorm(width, eps=1e-6)
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        result: Tensor = self.layer_norm(tokens + self.dropout(self.w_2(self.w_1(tokens).relu_())))
        return result


class _DecoderLayer(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.enc_attn, self.pos_ffn = CrossAttention(dropout), FeedForward(dropout)

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        result: Tensor = self.pos_ffn(self.enc_attn(queries, memory))
        return result


class Decoder(nn.Module):
    def __init__(self, layers: int, dropout: float) -> None:
        super().__init__()
        self.layer_stack = nn.ModuleList(_DecoderLayer(dropout) for _ in range(layers))

    def forward(self, queries: Tensor, memory: Tensor) -> Tensor:
        for layer in self.layer_stack:
            queries = layer(queries, memory)
        return queries


class StepTransformer(MultiPersonNetwork):
    """Reads the DCT of observed displacements, and decodes one vector per person to 25 frames."""

    def __init__(
        self, hyperparameters: Hyperparameters, protocol: Protocol, head_width: int
    ) -> None:
        super().__init__(hyperparameters, protocol)
        # As released, the DCT runs along the coordinates, not along time.
        self.dct = motion.Dct(mp.COORDINATES, orthonormal=False)
        self.l1 = nn.Linear(WIDTH, head_width)
        self.l2 = nn.Linear(head_width, mp.FRAMES_PER_SECOND * WIDTH)
        self.proj_inverse = nn.Linear(WIDTH, mp.COORDINATES)

    def initialise_weights(self) -> None:
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)

    def decode_future(self, observed: Tensor, summaries: Tensor) -> Tensor:
        """Predict the future from `summaries` of shape (windows, persons, width)."""
        frames = self.l2(self.l1(summaries)).unflatten(-1, (mp.FRAMES_PER_SECOND, WIDTH))
        return motion.integrate_displacements(observed, self.dct.inverse(self.proj_inverse(frames)))

    def compute_loss(self, observed: Tensor, predicted: Tensor, future: Tensor) -> Tensor:
        return motion.compute_displacement_errors(observed, predicted, future).square().mean()
