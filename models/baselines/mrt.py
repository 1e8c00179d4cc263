"""Multi-Range Transformers (Wang et al., 2021), as the MI-Motion code trains it.

A local encoder reads each person's displacements, and a global encoder the poses of all persons.
Each person's last pose then attends to both.
"""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from motionboard.evaluator import multi_person as mp
from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.transformer import (
    WIDTH,
    Attention,
    Decoder,
    FeedForward,
    PositionTables,
    SelfAttention,
    StepTransformer,
)
from motionboard.models.blocks import motion
from motionboard.models.blocks.layers import Dropout
from motionboard.models.network import Critic
from motionboard.models.settings import Hyperparameters

_LAYERS = 3
_POSITIONS = 100


def _build_layer(attention: SelfAttention, feed_forward: FeedForward) -> nn.Module:
    layer = nn.Sequential()
    layer.add_module("slf_attn", attention)
    layer.add_module("pos_ffn", feed_forward)
    return layer


class _Encoder(nn.Module):
    def __init__(self, table: str, dropout: float) -> None:
        super().__init__()
        self.table = table
        self.position_enc = PositionTables(pos_table=_POSITIONS, pos_table2=_POSITIONS)
        self.dropout = Dropout(dropout)
        self.layer_stack = nn.Sequential(
            *(_build_layer(SelfAttention(dropout), FeedForward(dropout)) for _ in range(_LAYERS))
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (batch, persons, frames, width) to (batch, persons × frames, width)."""
        positioned = tokens + self.position_enc(self.table, tokens.shape[-2])
        encoded: Tensor = self.layer_stack(self.dropout(positioned.flatten(1, 2)))
        return encoded


class MRT(StepTransformer):
    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol, head_width=4 * WIDTH)
        self.proj, self.proj2 = nn.Linear(mp.COORDINATES, WIDTH), nn.Linear(mp.COORDINATES, WIDTH)
        self.encoder = _Encoder("pos_table", hyperparameters["dropout"])
        self.encoder_global = _Encoder("pos_table2", hyperparameters["dropout"])
        self.decoder = Decoder(_LAYERS, hyperparameters["dropout"])
        self._add_unused_tensors()
        self.initialise_weights()

    def forward(self, observed: Tensor) -> Tensor:
        poses = observed.flatten(-2)
        last = poses[:, :, -1:]
        steps = self.dct(motion.compute_displacements(observed)).flatten(0, 1)
        local = self.encoder(self.proj(steps).unsqueeze(1))
        scene = self.encoder_global(self.proj2(poses))
        proximity = torch.exp(-(poses.flatten(1, 2).unsqueeze(1) - last).square().mean(-1, True))
        memory = torch.cat([local, (scene.unsqueeze(1) + proximity).flatten(0, 1)], dim=1)
        # As released, the query is the inverse DCT of a pose that was never transformed.
        queries = self.proj2(self.dct.inverse(last)).flatten(0, 1)
        summaries = self.decoder(queries, memory).view(*observed.shape[:2], WIDTH)
        return self.decode_future(observed, summaries)

    def build_critic(self) -> Critic:
        return _Discriminator(self.hyperparameters)

    def _add_unused_tensors(self) -> None:
        """Add the unused tensors that the authors' checkpoints hold and their Table 4 counts."""
        for encoder in (self.encoder, self.encoder_global):
            encoder.position_embeddings = nn.Embedding(_POSITIONS, WIDTH)
        for module in (self.encoder, self.encoder_global, self.decoder):
            module.layer_norm = nn.LayerNorm(WIDTH)
        self.decoder.position_enc = PositionTables(pos_table=_POSITIONS, pos_table2=_POSITIONS)
        for layer in self.decoder.layer_stack:
            layer.slf_attn = Attention(dropout=0)


class _Discriminator(Critic):
    """A least-squares GAN, applied every second step. Real motion is the batch's true future."""

    def __init__(self, hyperparameters: Hyperparameters) -> None:
        super().__init__()
        self.learning_rate = hyperparameters["discriminator_learning_rate"]
        self.weight = hyperparameters["adversarial_weight"]
        dropout, width = hyperparameters["dropout"], mp.COORDINATES
        self.times = PositionTables(width, frames=mp.FRAMES_PER_SECOND)
        layers = (
            _build_layer(
                SelfAttention(dropout, width, head_width=32), FeedForward(dropout, width, 256)
            )
            for _ in range(_LAYERS)
        )
        self.realism = nn.Sequential(Dropout(dropout), *layers, nn.Linear(width, 1))

    def is_active(self, step: int) -> bool:
        return step % 2 == 1 and bool(self.weight)

    def forward(self, predicted: Tensor, future: Tensor) -> Tensor:
        fake, real = (
            poses.flatten(0, 1).flatten(-2) + self.times("frames", mp.FRAMES_PER_SECOND)
            for poses in (predicted, future)
        )
        # The generator's loss must not update the discriminator, and vice versa.
        frozen = {name: weight.detach() for name, weight in self.realism.named_parameters()}
        generator_loss = (functional_call(self.realism, frozen, fake) - 1).square().mean()
        discriminator_loss = self.realism(fake.detach()).square().mean()
        discriminator_loss = discriminator_loss + (self.realism(real) - 1).square().mean()
        total: Tensor = self.weight * generator_loss + discriminator_loss
        return total
