"""The motion attention of Mao et al. (2020), on histories of shape (batch, coordinates, frames)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from motionboard.models.blocks.graph import GraphStack
from motionboard.models.blocks.motion import Dct, build_subsequence_encoder, repeat_last_frame

_WIDTH = 256
# As released, also where the history is in metres. It cancels except against `_MIN_SCORE`.
_INPUT_DIVISOR = 1000
_MIN_SCORE = 1e-15


class MotionAttention(nn.Module):
    """A base class, so that its tensors have the top-level names of the authors' checkpoints.

    The last frames attend to earlier subsequences. What followed the similar ones then guides a
    graph network, which predicts the next frames.
    """

    def add_layers(
        self, coordinates: int, *, query_frames: int, step: int, frequencies: int, dropout: float
    ) -> None:
        """Create layers that predict `step` frames from the lowest DCT `frequencies`."""
        self._query_frames, self._step, self._frequencies = query_frames, step, frequencies
        self.dct = Dct(query_frames + step, orthonormal=True, frequencies=frequencies)
        self.convQ = build_subsequence_encoder(_WIDTH, coordinates, query_frames)
        self.convK = build_subsequence_encoder(_WIDTH, coordinates, query_frames)
        self.gcn = GraphStack(2 * frequencies, dropout, coordinates)

    def iter_predictions(self, history: Tensor) -> Iterator[Tensor]:
        """Yield the reconstructed query frames and the next `step`, which then extend `history`."""
        keys: list[Tensor] = []
        while True:
            key_count = sum(key.shape[-1] for key in keys)
            keys.append(self.convK(history[..., key_count : -self._step] / _INPUT_DIVISOR))
            yield (predicted := self._predict_frames(history, torch.cat(keys, dim=-1)))
            history = torch.cat([history, predicted[..., self._query_frames :]], dim=-1)

    def _predict_frames(self, history: Tensor, keys: Tensor) -> Tensor:
        recent = history[..., -self._query_frames :]
        scores = (self.convQ(recent / _INPUT_DIVISOR).float() * keys).sum(dim=1) + _MIN_SCORE
        attention = scores / scores.sum(dim=-1, keepdim=True)
        values = history.unfold(-1, self._query_frames + self._step, 1)
        attended = (values * attention[:, None, :, None]).sum(dim=-2)
        padded = repeat_last_frame(recent, self._step)
        refined = self.gcn(torch.cat([self.dct(padded), self.dct(attended)], dim=-1))
        return self.dct.inverse(refined[..., : self._frequencies])
