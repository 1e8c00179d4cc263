"""Basic layers, most of them CPU-optimized replacements for those of torch."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_MINUS_ONE = torch.tensor(-1.0)
_LEVELS = 2**16
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def apply_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `functional.linear` to `values`, which has at least three axes.

    On a CPU, torch dispatches a convolution of 16 or more images to oneDNN, and a matrix product to
    MKL, which is less than half as fast on AMD processors with AVX-512. Without AVX-512, MKL is the
    faster one.
    """
    if not (values.is_cpu and _HAS_AVX512):
        return functional.linear(values, weight, bias)
    images = values.flatten(0, -3)[:, None].permute(0, 3, 1, 2)
    mapped = functional.conv2d(images, weight[:, :, None, None], bias)
    return mapped.permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)


def is_sigmoid_faster(values: Tensor) -> bool:
    """Return whether to compute tanh from sigmoid. In bfloat16 that would lose small values."""
    return values.is_cpu and values.dtype == torch.float32


def apply_half_tanh_(doubled: Tensor) -> Tensor:
    """Return tanh(doubled / 2), overwriting `doubled`. Sigmoid is several times faster on a CPU."""
    return torch.add(_MINUS_ONE, doubled.sigmoid_(), alpha=2)


def tanh(values: Tensor) -> Tensor:
    return apply_half_tanh_(values + values) if is_sigmoid_faster(values) else values.tanh()


class BatchNorm(nn.BatchNorm1d):
    """Batch norm of (rows, features). A single row has no variance and uses running statistics."""

    def forward(self, input: Tensor, gain: float = 1) -> Tensor:
        """Normalize `input` and multiply it by `gain` in the same pass."""
        return functional.batch_norm(
            input,
            self.running_mean,
            self.running_var,
            gain * self.weight,
            gain * self.bias,
            self.training and len(input) > 1,
        )

    def apply_with_tanh_(self, values: Tensor, offset: Tensor | None) -> Tensor:
        """Overwrite `values` with the tanh of the eval-mode norm of `values + offset`.

        `values` is (rows, ...), and `offset` broadcasts to one row. The result has no gradient.
        """
        assert self.running_mean is not None and self.running_var is not None
        shape = values.shape[1:]
        scale = (self.running_var + self.eps).rsqrt_().mul_(self.weight).mul_(2).view(shape)
        mean = self.running_mean.view(shape)
        shift = (2 * self.bias).view(shape)
        shift.addcmul_(mean if offset is None else mean - offset, scale, value=-1)
        torch.addcmul(shift, values, scale, out=values).sigmoid_()
        return torch.add(_MINUS_ONE, values, alpha=2, out=values)


class Dropout(nn.Dropout):
    """Dropout with a cheap CPU mask. The mask of torch takes a quarter of a training step."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        # The seed comes from torch, so that `torch.manual_seed` determines every mask.
        generator = np.random.SFC64(int(torch.randint(2**62, ())))
        count = input.numel()
        random_values = generator.random_raw(count // 4 + 1).view(np.uint16)[:count]
        threshold = round(self.p * _LEVELS)
        mask = np.multiply(random_values >= threshold, np.float32(_LEVELS / (_LEVELS - threshold)))
        return input * torch.from_numpy(mask).view(input.shape).to(input.dtype)


def nest_module(path: str, module: nn.Module) -> nn.Module:
    """Wrap `module` so that its tensor names start with the dotted `path`, as in a checkpoint."""
    for name in reversed(path.split(".")):
        inner, module = module, nn.Sequential()
        module.add_module(name, inner)
    return module


def zero_parameters[Layer: nn.Module](layer: Layer) -> Layer:
    """Zero the parameters of `layer`, so that its residual branch initially adds nothing."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
