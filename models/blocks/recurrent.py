"""The layers of the recurrent autoencoders in DLow and BeLFusion."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.models.blocks.layers import tanh


class Mlp(nn.ModuleList):
    def __init__(self, *widths: int) -> None:
        super().__init__(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, values: Tensor) -> Tensor:
        for layer in self:
            values = tanh(layer(values))
        return values


class GruEncoder(nn.Module):
    """Encodes (windows, frames, joints, 3) as the final state of a GRU."""

    def __init__(self, coordinates: int, state: int) -> None:
        super().__init__()
        self.gru = nn.GRU(coordinates, state, batch_first=True)

    def forward(self, motion: Tensor) -> Tensor:
        state: Tensor = self.gru(motion.flatten(2))[1][0]
        return state


def step_gru(cell: nn.GRUCell, projected_input: Tensor, state: Tensor) -> Tensor:
    """Advance `cell` by one step, given the precomputed linear projection of its input."""
    gates, candidate = projected_input.split(2 * cell.hidden_size, dim=1)
    projected_state = functional.linear(state, cell.weight_hh, cell.bias_hh)
    state_gates, state_candidate = projected_state.split(2 * cell.hidden_size, dim=1)
    reset, update = (gates + state_gates).sigmoid_().chunk(2, dim=1)
    return tanh(candidate.addcmul(reset, state_candidate)).lerp(state, update)


def unroll_gru(cell: nn.GRUCell, inputs: Tensor, frames: int) -> Tensor:
    """Return the states, (rows, frames, width), of `cell` given the same input at every frame."""
    projected_input = functional.linear(inputs, cell.weight_ih, cell.bias_ih)
    states = [inputs.new_zeros(len(inputs), cell.hidden_size)]
    for _ in range(frames):
        states.append(step_gru(cell, projected_input, states[-1]))
    return torch.stack(states[1:], dim=1)
