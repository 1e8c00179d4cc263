"""History Repeats Itself (Mao et al., 2020), as the MI-Motion code trains it.

Each person's last five frames are the query, from which it predicts five frames. Five such rounds
make a second.
"""

from itertools import islice

import torch
from torch import Tensor

from motionboard.evaluator import multi_person as mp
from motionboard.evaluator.protocol import Protocol
from motionboard.models.blocks import motion
from motionboard.models.blocks.motion_attention import MotionAttention
from motionboard.models.network import MultiPersonNetwork
from motionboard.models.settings import Hyperparameters

_STEP = 5


class HRI(MultiPersonNetwork, MotionAttention):
    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.add_layers(
            mp.COORDINATES,
            query_frames=_STEP,
            step=_STEP,
            frequencies=2 * _STEP,
            dropout=hyperparameters["dropout"],
        )

    def forward(self, observed: Tensor) -> Tensor:
        predictions = self.iter_predictions(observed.flatten(0, 1).flatten(-2).mT)
        rounds = [p[..., _STEP:] for p in islice(predictions, mp.FRAMES_PER_SECOND // _STEP)]
        # As released and so as trained: step k of round i is frame 5k + i, not 5i + k.
        return torch.stack(rounds, dim=-1).flatten(-2).mT.reshape(observed.shape)

    def compute_loss(self, observed: Tensor, predicted: Tensor, future: Tensor) -> Tensor:
        return motion.compute_pose_distance(predicted, future)
