"""SocialTGCN (Peng et al., 2023) as its released code trains it.

That code departs from the paper wherever a comment below says "as released". The authors'
checkpoints depend on each departure. `socialtgcn_paper` is the model without them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator import multi_person as mp
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks import motion
from motionboard.models.blocks.graph import GraphStack
from motionboard.models.blocks.layers import Dropout, nest_module
from motionboard.models.network import MultiPersonNetwork
from motionboard.models.settings import Hyperparameters

KERNEL = 10
SPANS = mp.OBSERVED_FRAMES - KERNEL
SOCIAL_WIDTHS = ((mp.COORDINATES, 512), (512, 512), (512, mp.COORDINATES))
_DECODER_LAYERS = 4


class _SocialLayer(nn.Module):
    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.gcn = nest_module("encoder.layers.0.linear", nn.Linear(inputs, outputs))
        self.tcn = nn.Sequential(
            nn.BatchNorm1d(outputs),
            nn.PReLU(),
            _Pointwise(outputs, outputs, 1),
            nn.BatchNorm1d(outputs),
            Dropout(dropout),
        )
        self.dropout = Dropout(dropout)
        if inputs != outputs:
            # Never used, but saved in the authors' checkpoints and counted in their Table 4.
            self.residual = nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs))

    def forward(self, features: Tensor, adjacency: Tensor) -> Tensor:
        """Mix `features`, (windows, spans, persons, channels), between persons."""
        aggregated = functional.leaky_relu(adjacency @ self.dropout(self.gcn(features)))
        result: Tensor = self.tcn(aggregated.flatten(0, 2)).view_as(aggregated)
        return result


class _Pointwise(nn.Conv2d):
    """A 1×1 convolution of rows that have their channels last."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight.flatten(1), self.bias)


class TemporalDecoder(MultiPersonNetwork):
    """The decoder of both variants: convolutions whose channel axis is time."""

    def add_decoder(self, kernel: tuple[int, int]) -> None:
        padding = kernel[0] // 2, kernel[1] // 2
        stages = (
            nn.Sequential(
                nn.Conv2d(inputs, mp.FRAMES_PER_SECOND, kernel, padding=padding),
                nn.BatchNorm2d(mp.FRAMES_PER_SECOND),
            )
            for inputs in [SPANS] + [mp.FRAMES_PER_SECOND] * (_DECODER_LAYERS - 1)
        )
        self.txcnns = nn.ModuleList(nest_module("block", stage) for stage in stages)
        self.prelus = nn.ModuleList(nn.PReLU() for _ in range(_DECODER_LAYERS))

    def decode(self, encoded: Tensor) -> Tensor:
        """Map (windows, 15, persons, 54) to (windows, 25, persons, 54)."""
        decoded: Tensor = self.prelus[0](self.txcnns[0](encoded))
        for stage, activation in zip(self.txcnns[1:], self.prelus[1:], strict=True):
            decoded = decoded + activation(stage(decoded))
        return decoded


class SocialTGCN(TemporalDecoder):
    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.dct = motion.Dct(mp.COORDINATES, orthonormal=False)
        self.conv = nn.Conv1d(mp.COORDINATES, mp.COORDINATES, KERNEL)
        self.skel_gcn = GraphStack(SPANS, hyperparameters["dropout"])
        self.social_tgcns = nn.ModuleList(
            _SocialLayer(*widths, hyperparameters["dropout"]) for widths in SOCIAL_WIDTHS
        )
        self.add_decoder(kernel=(3, 3))

    def forward(self, observed: Tensor) -> Tensor:
        windows, persons = observed.shape[:2]
        # As released, the DCT runs along the coordinates, not along time.
        spectrum = self.dct(motion.compute_displacements(observed)).flatten(0, 1)
        refined = self.skel_gcn(self.conv(spectrum.mT))

        # As released, these reshapes stand where transposes were meant.
        roots = motion.compute_mean_roots(observed, KERNEL).reshape(windows, SPANS, persons, 3)
        features = refined.reshape(windows, persons, SPANS, mp.COORDINATES).transpose(1, 2)
        adjacency = torch.exp(-100 * motion.compute_pairwise_distances(roots))
        social = features
        for layer in self.social_tgcns:
            social = layer(social, adjacency)
        encoded = (features + social).transpose(1, 2)
        encoded = encoded.reshape(windows, persons, mp.COORDINATES, SPANS).permute(0, 3, 1, 2)

        steps = self.dct.inverse(self.decode(encoded).transpose(1, 2))
        return motion.integrate_displacements(observed, steps)

    def compute_loss(self, observed: Tensor, predicted: Tensor, future: Tensor) -> Tensor:
        pose = motion.subtract_pelvis(predicted - future).square().mean()
        distance = motion.compute_pose_distance(predicted, future)
        return distance + self.hyperparameters["pose_loss_weight"] * pose
