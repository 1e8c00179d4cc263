"""Learning Trajectory Dependencies (Mao et al., 2019).

The last ten frames are padded with the last pose, and a graph network corrects their DCT.
"""

from torch import Tensor

from motionboard.evaluator.protocol import Protocol
from motionboard.models.baselines.single_person import SinglePersonNetwork
from motionboard.models.blocks.graph import GraphStack
from motionboard.models.blocks.motion import Dct, repeat_last_frame
from motionboard.models.settings import Hyperparameters

_INPUT_FRAMES = 10
_DECAY_FACTOR, _DECAY_INTERVAL_EPOCHS = 0.96, 2


class LearnTrajDep(SinglePersonNetwork):
    step = 25
    frequencies = 30

    def __init__(self, hyperparameters: Hyperparameters, protocol: Protocol) -> None:
        super().__init__(hyperparameters, protocol)
        self.dct = Dct(_INPUT_FRAMES + self.step, orthonormal=True, frequencies=self.frequencies)
        self.gcn = GraphStack(self.frequencies, hyperparameters["dropout"], self.coordinate_count)

    def predict_once(self, history: Tensor) -> Tensor:
        padded = repeat_last_frame(history[..., -_INPUT_FRAMES:], self.step)
        return self.dct.inverse(self.gcn(self.dct(padded)))

    def compute_learning_rate_factor(self, epoch: int, epochs: int) -> float:
        return _DECAY_FACTOR ** ((epoch + 1) // _DECAY_INTERVAL_EPOCHS)


class ShortLearnTrajDep(LearnTrajDep):
    """The paper's short-term model. It has no figures after frame 10, where it reads its output."""

    step = 10
    frequencies = 15
