"""TBIFormer (Peng et al., 2023), as the MI-Motion code trains it.

Tokens are five frames of one body part of one person. Their attention is biased by how alike two
persons' paths are. Unlike the released evaluation, this one starts from the last observed frame,
and gives person p the identity code p.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from motionboard.evaluator import multi_person as mp
from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.transformer import (
    HEAD_WIDTH,
    HEADS,
    WIDTH,
    Attention,
    Decoder,
    FeedForward,
    PositionTables,
    StepTransformer,
    build_sinusoids,
)
from motionboard.models.blocks import motion
from motionboard.models.blocks.layers import Dropout
from motionboard.models.settings import Hyperparameters

_LAYERS = 2
_SPAN = 5
_SPANS = mp.OBSERVED_FRAMES - _SPAN
# As released, joints 10 and 11 are in no part, and every sum is divided by five.
_PARTS = ((0, 1, 8, 9), (2, 3, 4), (5, 6, 7), (12, 13, 14), (15, 16, 17))
_RELATIONS = 10
_MAX_DISTANCE = 2000
_SOFT_DTW_GAMMA = 0.1


def _iter_warping_paths(row: int, column: int) -> Iterator[list[int]]:
    """Yield every monotonic path from (0, 0) to (`row`, `column`), as flat indices."""
    cell = row * _SPAN + column
    if cell == 0:
        yield [0]
    for before in ((row - 1, column), (row, column - 1), (row - 1, column - 1)):
        if min(before) >= 0:
            yield from ([*path, cell] for path in _iter_warping_paths(*before))


def _build_membership_matrix(groups: list[list[int]], size: int) -> Tensor:
    return torch.tensor([[float(index in group) for index in range(size)] for group in groups])


class Relations(nn.Module):
    """Gives each pair of (person, span) an index, 0 to 9, that grows with head path distance."""

    paths: Tensor

    def __init__(self) -> None:
        super().__init__()
        paths = _build_membership_matrix(list(_iter_warping_paths(_SPAN - 1, _SPAN - 1)), _SPAN**2)
        self.register_buffer("paths", paths.T, persistent=False)

    def forward(self, observed: Tensor) -> Tensor:
        heads = observed[:, :, :-1, mp.HEAD].unfold(2, _SPAN, 1)
        offsets = heads[:, :, None, ..., None] - heads[:, None, ..., None, :]
        # Soft-DTW is a soft minimum over all warpings, and five frames have only 321 of them.
        costs = motion.multiply_in_float32(offsets.square().sum(dim=-3).flatten(-2), self.paths)
        min_cost = costs.amin(dim=-1, keepdim=True)
        log_sum = ((min_cost - costs) / _SOFT_DTW_GAMMA).clamp(min=-50).exp().sum(dim=-1).log()
        distance = (min_cost.squeeze(-1) - _SOFT_DTW_GAMMA * log_sum).abs().floor()
        log_distance = distance.clamp(min=1).log()
        bucket = (1 + (_RELATIONS - 2) * log_distance / math.log(_MAX_DISTANCE)).round()
        same_span = torch.minimum(bucket, distance).clamp(max=_RELATIONS - 1).long()

        persons, spans = (torch.arange(n, device=heads.device) for n in heads.shape[1:3])
        index = torch.where(spans[:, None] == spans, same_span[..., None], _RELATIONS - 1)
        index = index * (persons[:, None] != persons)[..., None, None]
        return index.transpose(2, 3).flatten(3, 4).flatten(1, 2)


class _Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.sbi_msa = Attention(dropout, weight_dropout=dropout)
        self.pos_ffn = FeedForward(dropout)

    def forward(self, tokens: Tensor, relations: Tensor, embeddings: Tensor) -> Tensor:
        attention = self.sbi_msa
        # As released, five consecutive tokens share an index, though their order is by part first.
        # Keys are taken in strides of five, so that the bias repeats in whole blocks.
        strided = tokens.unflatten(1, (-1, len(_PARTS))).transpose(1, 2).flatten(1, 2)
        queries = attention.project_heads(attention.w_qs, tokens)
        keys, values = (
            attention.project_heads(p, strided) for p in (attention.w_ks, attention.w_vs)
        )
        bias = (queries @ embeddings).gather(-1, relations.expand(-1, HEADS, -1, -1))
        bias = torch.cat([bias] * len(_PARTS), dim=-1)
        attended = attention.merge_heads(attention.attend(queries, keys, values, bias))
        result: Tensor = attended + self.pos_ffn(attention.layer_norm(attended))
        return result


class _Encoder(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        # `ae` has codes for ten persons. We compute the same codes, for any number.
        self.embeddings = PositionTables(pe=1000, ae=10)
        self.embeddings_table = nn.Embedding(_RELATIONS, HEADS * HEAD_WIDTH)
        self.dropout = Dropout(dropout)
        self.layer_stack = nn.ModuleList(_Block(dropout) for _ in range(_LAYERS))

    def forward(self, tokens: Tensor, relations: Tensor) -> Tensor:
        """Encode `tokens` of shape (windows, persons, parts, spans, width)."""
        numbering = torch.randperm if self.training else torch.arange
        identities = build_sinusoids(numbering(tokens.shape[1], device=tokens.device))
        tokens = tokens + self.embeddings("pe", _SPANS) + identities[:, :, None, None]
        encoded: Tensor = self.dropout(tokens.flatten(1, 3))
        by_token = relations.unsqueeze(2).expand(-1, -1, len(_PARTS), -1).flatten(1, 2)
        embeddings = self.embeddings_table.weight.view(_RELATIONS, HEADS, -1).permute(1, 2, 0)
        for layer in self.layer_stack:
            encoded = layer(encoded, by_token.unsqueeze(1), embeddings)
        return encoded


class TBIFormer(StepTransformer):
    pooling: Tensor

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol, head_width=8 * WIDTH)
        pooling = _build_membership_matrix([list(part) for part in _PARTS], mp.JOINTS) / 5
        self.register_buffer("pooling", pooling, persistent=False)
        self.relations = Relations()
        self.conv2d = nn.Sequential(nn.Conv2d(3, WIDTH, (1, _SPAN), bias=False), nn.ReLU())
        self.mlp = motion.build_subsequence_encoder(WIDTH)
        self.encoder = _Encoder(hyperparameters["dropout"])
        self.decoder = Decoder(_LAYERS, hyperparameters["dropout"])
        self.initialise_weights()

    def forward(self, observed: Tensor) -> Tensor:
        windows, persons = observed.shape[:2]
        steps = self.dct(motion.compute_displacements(observed)).flatten(0, 1)
        parts = self.pooling @ steps.unflatten(-1, (mp.JOINTS, 3))
        tokens = self.conv2d(parts.permute(0, 3, 2, 1)).permute(0, 2, 3, 1)
        memory = self.encoder(tokens.unflatten(0, (windows, persons)), self.relations(observed))
        queries = self.mlp(steps[:, -_SPAN:].mT).view(windows, persons, WIDTH)
        return self.decode_future(observed, self.decoder(queries, memory))
