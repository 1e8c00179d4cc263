"""SocialTGCN as appendix E.4 of its paper describes it (Peng et al., 2023).

Where the paper is silent, this follows the released code. docs/models.md lists the choices.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.evaluator import multi_person as mp
from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.socialtgcn import KERNEL, SOCIAL_WIDTHS, SPANS, TemporalDecoder
from motionboard.models.blocks import motion
from motionboard.models.blocks.graph import GraphStack
from motionboard.models.blocks.layers import Dropout
from motionboard.models.settings import Hyperparameters

# The paper gives no unit. Dividing by a walker's displacement per frame gives values near 1.
_STEP_M = 0.05


class _SocialLayer(nn.Module):
    """Equation 10 between persons, then a convolution along time."""

    def __init__(self, inputs: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.weight = nn.Linear(inputs, outputs)
        self.dropout = Dropout(dropout)
        # Separable, since a full kernel would add a million parameters to those of Table 4.
        self.temporal = nn.Sequential(
            nn.BatchNorm1d(outputs),
            nn.PReLU(),
            nn.Conv1d(outputs, outputs, 3, padding=1, groups=outputs, bias=False),
            nn.Conv1d(outputs, outputs, 1),
            nn.BatchNorm1d(outputs),
            Dropout(dropout),
        )

    def forward(self, features: Tensor, adjacency: Tensor) -> Tensor:
        """Mix `features`, (windows, spans, persons, channels), between persons."""
        aggregated = functional.leaky_relu(adjacency @ self.dropout(self.weight(features)))
        tracks = aggregated.permute(0, 2, 3, 1)
        mixed: Tensor = self.temporal(tracks.flatten(0, 1)).view(tracks.shape)
        return mixed.permute(0, 3, 1, 2)


class UnsocialTGCN(TemporalDecoder):
    """The ablation without the social encoder, which predicts each person independently."""

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.observed_dct = motion.Dct(mp.OBSERVED_FRAMES - 1, orthonormal=True)
        self.future_dct = motion.Dct(mp.FRAMES_PER_SECOND, orthonormal=True)
        self.downsample = nn.Conv1d(mp.COORDINATES, mp.COORDINATES, KERNEL)
        self.pose_refine = GraphStack(SPANS, hyperparameters["dropout"])
        self.add_decoder(kernel=(1, 3))
        # The paper's fifth layer. It is initialised to zero, which predicts zero velocity.
        self.output = nn.Conv2d(mp.FRAMES_PER_SECOND, mp.FRAMES_PER_SECOND, (1, 3), padding=(0, 1))
        for parameter in self.output.parameters():
            nn.init.zeros_(parameter)

    def forward(self, observed: Tensor) -> Tensor:
        spectrum = self.observed_dct(motion.compute_displacements(observed).mT / _STEP_M)
        refined = self.pose_refine(self.downsample(spectrum.flatten(0, 1)))
        features = refined.unflatten(0, observed.shape[:2]).permute(0, 3, 1, 2)
        decoded = self.output(self.decode(self.encode(features, observed)))
        steps = self.future_dct.inverse(decoded.permute(0, 2, 3, 1)).mT
        return motion.integrate_displacements(observed, steps * _STEP_M)

    def encode(self, features: Tensor, observed: Tensor) -> Tensor:
        return features

    def compute_loss(self, observed: Tensor, predicted: Tensor, future: Tensor) -> Tensor:
        """Return the GJPE of the displacements plus the AJPE of the poses (equations 12, 13)."""
        steps = motion.compute_displacement_errors(observed, predicted, future)
        steps = steps.unflatten(-1, (mp.JOINTS, 3))
        poses = motion.subtract_pelvis(predicted - future)
        reconstruction, ajpe = (error.norm(dim=-1).mean() for error in (steps, poses))
        total: Tensor = reconstruction + self.hyperparameters["pose_loss_weight"] * ajpe
        return total


class PaperSocialTGCN(UnsocialTGCN):
    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.social = nn.ModuleList(
            _SocialLayer(*widths, hyperparameters["dropout"]) for widths in SOCIAL_WIDTHS
        )

    def encode(self, features: Tensor, observed: Tensor) -> Tensor:
        # Equation 11. Its scale θ is left at 1, since the batch norm that follows cancels it.
        roots = motion.compute_mean_roots(observed, KERNEL).transpose(1, 2)
        adjacency = torch.exp(-motion.compute_pairwise_distances(roots))
        social = features
        for layer in self.social:
            social = layer(social, adjacency)
        return features + social
