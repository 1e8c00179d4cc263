"""The expected values are the released code's, on the same seeded weights and noise."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from motionboard.evaluator.errors import Refusal
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.inference_cost import Limits
from motionboard.evaluator.stochastic.presets import H36M, HUMANEVA
from motionboard.models.blocks.augmentation import apply_random_rotation_and_flip
from motionboard.worker.sandbox.process import Sandbox
from tests.support import diffusion_cases as cases
from tests.support.checkpoints import build_seeded_motion, build_seeded_weights

RELEASED = json.loads(Path(__file__).with_name("released_humanmac.json").read_text())
PARAMETERS = {"h36m": 28_401_712, "humaneva": 14_451_754}


@pytest.mark.parametrize("protocol", [H36M, HUMANEVA], ids=lambda protocol: protocol.key)
@torch.no_grad()
def test_samples_and_losses_match_released_code(protocol):
    network, released = cases.build_humanmac(protocol), RELEASED[protocol.key]
    windows = build_seeded_motion(protocol, "windows", 2)
    assert sum(weight.numel() for weight in network.parameters()) == PARAMETERS[protocol.key]
    assert network.steps == [*range(991, 0, -10), 0]

    network.steps, shape = [751, 501, 251, 1, 0], network.compute_tokens(windows).shape
    network.step_indices = torch.tensor(network.steps)
    noise = cases.draw_normal("noise", 2, 3, 1 + 5 * shape[1:].numel())
    # On HumanEva-I, the second sample is thus not conditioned.
    noise[:, :, 0] = torch.tensor([-1, 1, -1])
    futures = network.sample(windows[:, : protocol.observed], noise)
    assert cases.sample_values(futures) == pytest.approx(released["sample"], abs=1e-4)

    inputs = windows, torch.tensor([7, 640]), cases.draw_normal("loss", *shape)
    losses = [
        float(network.compute_loss(*inputs, torch.tensor([flag] * 2))) for flag in (True, False)
    ]
    assert losses == pytest.approx(released["losses"], rel=1e-5)


def test_rotation_and_flip_is_rigid_and_preserves_z():
    torch.manual_seed(0)
    axes = torch.eye(3).expand(2000, 2, 3, 3)
    augmented = apply_random_rotation_and_flip(axes, rotation_probability=0.5)
    assert torch.equal(augmented[:, 0], augmented[:, 1])
    assert torch.equal(augmented[..., 2], axes[..., 2])
    torch.testing.assert_close(augmented @ augmented.mT, axes)
    assert (augmented.det() < 0).float().mean() == pytest.approx(0.5, abs=0.05)
    assert (augmented[..., 0, 1] != 0).float().mean() == pytest.approx(0.5, abs=0.05)
    assert augmented[..., :2].mean(dim=0).abs().max() < 0.06


@pytest.mark.usefixtures("forked_children")
def test_time_limit_applies_only_to_untrusted_weights(tmp_path):
    safetensors.torch.save_file(
        build_seeded_weights("humanmac.small", HUMANEVA), tmp_path / "weights"
    )
    files, limits = [NamedFile("weights", tmp_path / "weights")], Limits(seconds_per_window=1e-5)
    observed = build_seeded_motion(HUMANEVA, "windows", 2)[:, : HUMANEVA.observed].numpy()

    def predict(trusted):
        with Sandbox("cpu", limits, trusted).load(files, HUMANEVA, [1]) as model:
            return model.predict(observed, [0, 1], centred=False)

    assert predict(trusted=True).shape == (2, 50, 60, 14, 3)
    with pytest.raises(Refusal, match=r"past its time limit.*an admin"):
        predict(trusted=False)
