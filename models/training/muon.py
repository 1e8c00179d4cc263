"""Muon (Jordan et al., 2024), which steps along the orthogonalised momentum of each matrix.

`torch.optim.Muon` computes in bfloat16, which most CPUs emulate slowly, and accepts only matrices.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from motionboard.models.training.stages import ParameterGroup

_MOMENTUM = 0.95
# Five iterations of this published polynomial bring every singular value near 1.
_QUINTIC, _ITERATION_COUNT = (3.4445, -4.775, 2.0315), 5
# The typical RMS of an Adam update, so that one learning rate serves both (Liu et al., 2025).
_STEP_RMS = 0.2


class Muon(torch.optim.AdamW):
    """Applies Muon to the weights of `layers`, and AdamW to all other parameters."""

    def __init__(self, groups: Sequence[ParameterGroup], layers: Sequence[nn.Linear]) -> None:
        specs = [{"params": g.module.parameters(), "weight_decay": g.weight_decay} for g in groups]
        super().__init__(specs, betas=(0.9, 0.99), fused=True)
        self._matrices = {layer.weight for layer in layers}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            learning_rate, by_shape = torch.as_tensor(group["lr"]), defaultdict(list)
            for weight in filter(self._matrices.__contains__, group["params"]):
                by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                steps = orthogonalise_matrices(self._update_momenta(weights))
                size = learning_rate * _STEP_RMS * math.sqrt(max(shape))
                torch._foreach_mul_(weights, 1 - learning_rate * group["weight_decay"])
                # `alpha=` takes only a number, which a CUDA graph would freeze.
                stacked = torch.stack(weights).addcmul_(steps, -size.to(steps.dtype))
                torch._foreach_copy_(weights, stacked.unbind())
        super().step()

    def _update_momenta(self, weights: list[Tensor]) -> Tensor:
        """Return Nesterov updates, and clear the gradients so that AdamW skips `weights`."""
        gradients = torch.stack([weight.grad for weight in weights])  # type: ignore[misc]
        for weight in weights:
            weight.grad = None
        # AdamW requires a `step` entry in every state that it loads.
        state = self.state[weights[0]]
        if not state:
            state.update(step=gradients.new_zeros(()), momenta=torch.zeros_like(gradients))
        return gradients.lerp(state["momenta"].lerp_(gradients, 1 - _MOMENTUM), _MOMENTUM)


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Orthogonalise (matrices, rows, columns) by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise_matrices(matrices.mT).mT.contiguous()
    first, third, fifth = _QUINTIC
    result: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATION_COUNT):
        gram = result @ result.mT
        result = result.baddbmm(
            gram.baddbmm(gram, gram, beta=third, alpha=fifth), result, beta=first
        )
    return result
