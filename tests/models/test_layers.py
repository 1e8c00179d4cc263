"""The CPU-optimized layers give the results of torch's own."""

import pytest
import torch
from torch.nn import functional

from motionboard.models.blocks import layers


@pytest.mark.parametrize("has_avx512", [False, True])
def test_apply_linear_matches_torch_on_each_cpu(monkeypatch, has_avx512):
    monkeypatch.setattr(layers, "_HAS_AVX512", has_avx512)
    torch.manual_seed(0)
    values, weight, bias = torch.randn(4, 5, 6, 7), torch.randn(3, 7), torch.randn(3)
    expected = functional.linear(values, weight, bias)
    torch.testing.assert_close(layers.apply_linear(values, weight, bias), expected)


@pytest.mark.parametrize("has_offset", [False, True])
@torch.no_grad()
def test_fused_norm_and_tanh_match_separate_operations(has_offset):
    torch.manual_seed(0)
    norm = layers.BatchNorm(5 * 6).eval()
    for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        tensor.uniform_(0.5, 1.5)
    values, offset = torch.randn(4, 5, 6), torch.randn(6) * has_offset
    expected = norm((values + offset).flatten(1)).tanh().view_as(values)
    fused = norm.apply_with_tanh_(values, offset if has_offset else None)
    torch.testing.assert_close(fused, expected)
