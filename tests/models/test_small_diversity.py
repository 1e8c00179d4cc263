"""The conditions under which the small SLD and BeLFusion learn diverse samples."""

import pytest
import torch

from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.blocks.sample_losses import compute_pair_distances
from tests.support.checkpoints import build_seeded_motion, build_seeded_network

on_both_protocols = pytest.mark.parametrize("protocol", [H36M, HUMANEVA], ids=lambda p: p.key)


@on_both_protocols
def test_small_sld_has_no_noise_that_could_replace_its_queries(protocol):
    network = build_seeded_network("sld.small", protocol).train()
    observed = build_seeded_motion(protocol, "w", 1)[:, : protocol.observed]
    with torch.no_grad():
        assert torch.equal(network(observed), network(observed))


def test_small_sld_repels_close_samples_and_not_distant_ones():
    network = build_seeded_network("sld.small", HUMANEVA)
    poses = build_seeded_motion(HUMANEVA, "w", 1)[0]
    losses = network.losses(network.hyperparameters, HUMANEVA, poses)
    offsets = torch.randn(1, 50, 60, 14, 3, generator=torch.Generator().manual_seed(0))
    offsets /= compute_pair_distances(offsets).mean()

    def compute_repulsion(apd):
        apd = torch.tensor(apd, requires_grad=True)
        weight = network.hyperparameters["diversity_weight"]
        return -torch.autograd.grad(weight * losses.compute_diversity_loss(apd * offsets), apd)[0]

    # A constant repulsion of 1 lets the samples collapse, and one of 8 makes them diverge.
    assert compute_repulsion(1.0) > 5 and compute_repulsion(15.0) < 0.5


@on_both_protocols
def test_small_belfusion_trains_its_encoder_without_an_adversary(protocol):
    network = build_seeded_network("belfusion.small", protocol)
    windows = build_seeded_motion(protocol, "w", 2)
    loss, adversary_loss, _ = network.compute_behaviour_loss(windows, network.build_adversary())
    loss.backward()
    assert adversary_loss is None and network.encoder.lstm.weight_ih_l0.grad.any()
