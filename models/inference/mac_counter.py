"""Counts the multiply-accumulates (MACs) of the torch operations on the current thread."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from motionboard.models.inference.predictor import count_einsum_macs, count_matmul_macs


class MacCounter(TorchFunctionMode):
    """Replaces `FlopCounterMode`, whose import of the torch compiler takes seconds."""

    total = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        match func.__name__.strip("_"):
            case "matmul" | "mm" | "bmm" | "linear":
                self.total += count_matmul_macs(result.shape, args[0].shape[-1])
            case "addmm" | "baddbmm":
                self.total += count_matmul_macs(result.shape, args[1].shape[-1])
            case "gru" | "lstm":
                self.total += _count_recurrent_macs(args[0], args[2])
            case "gru_cell" | "lstm_cell":
                self.total += _count_recurrent_macs(args[0], args[2:4])
            case "conv1d" | "conv2d":
                self.total += count_matmul_macs(result.shape, math.prod(args[1].shape[1:]))
            case "scaled_dot_product_attention":
                widths = args[0].shape[-1] + result.shape[-1]
                self.total += count_matmul_macs(result.shape[:-1], args[1].shape[-2] * widths)
            case "einsum":
                self.total += count_einsum_macs(args[0], [factor.shape for factor in args[1:]]) or 0
        return result


def _count_recurrent_macs(inputs: Tensor, weights: Iterable[Tensor]) -> int:
    """Count one product with each weight matrix for each frame of each sequence."""
    return count_matmul_macs(inputs.shape[:-1], sum(w.numel() for w in weights if w.dim() == 2))
