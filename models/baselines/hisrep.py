"""History Repeats Itself (Mao et al., 2020), as its authors train it on Human3.6M and AMASS."""

from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.single_person import SinglePersonNetwork
from motionboard.models.blocks.motion_attention import MotionAttention
from motionboard.models.settings import Hyperparameters

_QUERY_FRAMES = 10
_FINAL_LEARNING_RATE_FACTOR = 0.1


class HisRep(MotionAttention, SinglePersonNetwork):
    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.step, frequencies = (25, 30) if self.is_smpl else (10, 20)
        self.add_layers(
            self.coordinate_count,
            query_frames=_QUERY_FRAMES,
            step=self.step,
            frequencies=frequencies,
            dropout=hyperparameters["dropout"],
        )

    def compute_learning_rate_factor(self, epoch: int, epochs: int) -> float:
        return float(_FINAL_LEARNING_RATE_FACTOR ** ((epoch + 1) / epochs))
