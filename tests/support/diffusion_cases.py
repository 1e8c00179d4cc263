"""Seeded inputs on which HumanMAC and BeLFusion are compared with their released code."""

import zlib

import numpy as np
import torch

from tests.support.checkpoints import build_seeded_network, build_seeded_state_dict


def draw_normal(name, *shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return torch.from_numpy(values).float()


def sample_values(values):
    return values.flatten()[:: values.numel() // 12 + 7].tolist()


def build_humanmac(protocol):
    network = build_seeded_network("humanmac", protocol)
    # Sampling magnifies the estimates, and float32 is good to 0.1 mm only within metres.
    network.out.weight.data /= 20
    return network


def build_belfusion(protocol):
    network = build_seeded_network("belfusion", protocol)
    for value_range in network.past_range, network.code_range:
        value_range.least -= 0.7
        value_range.most += 1.2
    for layer in network.encoder.mean, network.encoder.log_scale:
        layer.lengths.data += 1
        layer.scale.data += 0.8
    return network


def build_adversary(network):
    adversary = network.build_adversary()
    adversary.load_state_dict(build_seeded_state_dict(adversary))
    return adversary
