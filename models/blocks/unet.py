"""The U-Net of Dhariwal and Nichol (2021), for small images of one channel."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from motionboard.models.blocks.layers import apply_linear, zero_parameters

_HEAD_WIDTH = 16
_Resize = Callable[[Tensor], Tensor]
_halve = partial(functional.avg_pool2d, kernel_size=2)
_double = partial(functional.interpolate, scale_factor=2)


class Convolution(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] != (1, 2):
            return super().forward(input)
        # For a two-pixel image, only 4 of the 18 products involve no padding.
        left, middle, right = self.weight[:, :, 1].permute(2, 0, 1).contiguous()
        pixels = input[:, :, 0].mT.contiguous()
        across = torch.stack([pixels[:, 1] @ right.T, pixels[:, 0] @ left.T], dim=1)
        return (functional.linear(pixels, middle, self.bias) + across)[:, None].permute(0, 3, 1, 2)


class GroupNorm(nn.GroupNorm):
    """Group norm with a fused scale and shift. On a CPU it is several times faster than torch's."""

    def forward(
        self, input: Tensor, scale: Tensor | float = 1, shift: Tensor | float = 0
    ) -> Tensor:
        """Normalize `input`. `scale` and `shift` are scalars or (images, channels)."""
        grouped = len(input), self.num_groups, -1
        mean, mean_square = (
            moment.mean(dim=(2, 3)).view(grouped).mean(dim=2, keepdim=True)
            for moment in (input, input.square())
        )
        variance = (mean_square - mean.square()).clamp(min=0)
        factor = (variance + self.eps).rsqrt() * self.weight.view(grouped[1:])
        offset = (self.bias - (mean * factor).flatten(1)) * scale + shift
        factor = factor.flatten(1) * scale
        return torch.addcmul(offset[:, :, None, None], input, factor[:, :, None, None])


class Residual(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        resize: _Resize | None = None,
        *,
        groups: int,
        condition_width: int,
    ) -> None:
        super().__init__()
        self.norm_in, self.norm_out = GroupNorm(groups, inputs), GroupNorm(groups, outputs)
        self.conv_in = Convolution(inputs, outputs)
        self.conv_out = zero_parameters(Convolution(outputs, outputs))
        self.style = nn.Linear(condition_width, 2 * outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self._resize = resize

    def forward(self, images: Tensor, conditions: Tensor) -> Tensor:
        branch = functional.silu(self.norm_in(images), inplace=True)
        if self._resize:
            images, branch = self._resize(images), self._resize(branch)
        styles = self.style(conditions).repeat_interleave(len(images) // len(conditions), dim=0)
        scale, shift = styles.chunk(2, dim=1)
        branch = self.norm_out(self.conv_in(branch), 1 + scale, shift)
        result: Tensor = self.conv_out(functional.silu(branch, inplace=True)) + self.skip(images)
        return result


class Attention(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = GroupNorm(groups, width)
        self.qkv = nn.Conv2d(width, 3 * width, 1)
        self.out = zero_parameters(nn.Conv2d(width, width, 1))

    def forward(self, images: Tensor, _: Tensor) -> Tensor:
        pixels = _apply_pointwise(self.qkv, self.norm(images).flatten(2).mT)
        query, key, value = pixels.unflatten(2, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return images + _apply_pointwise(self.out, mixed.flatten(2)).mT.view(images.shape)


def _apply_pointwise(layer: nn.Conv2d, pixels: Tensor) -> Tensor:
    """Apply a 1×1 convolution to (images, pixels, channels). `layer` is slower for few pixels."""
    return apply_linear(pixels, layer.weight.flatten(1), layer.bias)


class Blocks(nn.ModuleList):
    def forward(self, images: Tensor, conditions: Tensor) -> Tensor:
        for block in self:
            images = block(images, conditions)
        return images


class UNet(nn.Module):
    """Has one level per width, each at half the previous size, with attention from the third on."""

    def __init__(self, widths: tuple[int, ...], groups: int, condition_width: int) -> None:
        super().__init__()
        residual = partial(Residual, groups=groups, condition_width=condition_width)

        def build_level(depth: int, inputs: int) -> Blocks:
            attention = [Attention(widths[depth], groups)] if depth >= 2 else []
            return Blocks([residual(inputs, widths[depth]), *attention])

        self.first = Convolution(1, widths[0])
        self.down, skips = nn.ModuleList(), [widths[0]]
        for depth, width in enumerate(widths):
            if depth:
                self.down.append(Blocks([residual(skips[-1], skips[-1], _halve)]))
                skips.append(skips[-1])
            self.down.append(build_level(depth, skips[-1]))
            skips.append(width)
        last = widths[-1]
        self.middle = Blocks([residual(last, last), Attention(last, groups), residual(last, last)])
        self.up = nn.ModuleList()
        for depth, width in reversed(list(enumerate(widths))):
            self.up.append(build_level(depth, last + skips.pop()))
            self.up.append(blocks := build_level(depth, width + skips.pop()))
            if depth:
                blocks.append(residual(width, width, _double))
            last = width
        self.last = nn.Sequential(
            GroupNorm(groups, last), nn.SiLU(), zero_parameters(Convolution(last, 1))
        )

    def forward(self, images: Tensor, conditions: Tensor) -> Tensor:
        """Transform (windows, samples, height, width), given (windows, condition width)."""
        conditions = functional.silu(conditions)
        hidden = self.first(images.flatten(0, 1)[:, None])
        skips = [hidden := hidden.contiguous(memory_format=torch.channels_last)]
        for blocks in self.down:
            skips.append(hidden := blocks(hidden, conditions))
        hidden = self.middle(hidden, conditions)
        for blocks in self.up:
            hidden = blocks(torch.cat([hidden, skips.pop()], dim=1), conditions)
        result: Tensor = self.last(hidden)
        return result.reshape(images.shape)
