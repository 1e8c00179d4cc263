"""The multi-person baselines' agreement with the authors' code, and their common properties."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.evaluator.registry import PROTOCOLS
from motionboard.models.baselines.tbiformer import Relations
from motionboard.models.baselines.transformer import Attention
from motionboard.models.blocks.layers import Dropout
from motionboard.models.factory import build_network
from motionboard.models.inference.predictor import roll_out
from motionboard.models.inference.torch_predictor import NetworkPredictor, run_network
from motionboard.models.registry import MODELS, TRAINABLE_MODELS
from tests.support import checkpoints
from tests.support.checkpoints import BASELINES, build_seeded_network, build_seeded_windows

# What the validation pass of the training scripts in github.com/xiaogangpeng/SocialTGCN at 52d8b2c
# gives for the same weights and windows, with TBIFormer's identity codes in order.
RELEASED = json.loads(Path(__file__).with_name("released_outputs.json").read_text())
TABLE_4_MILLIONS = {"hri": 2.83, "mrt": 7.28, "tbiformer": 5.60, "socialtgcn": 3.31}
ARCHITECTURES = [*BASELINES, "socialtgcn.paper", "socialtgcn.paper-no-social"]


def build_predictor(model):
    return NetworkPredictor(model, build_seeded_network(model), MULTI_PERSON, torch.device("cpu"))


@pytest.mark.parametrize("persons", [3, 6])
@pytest.mark.parametrize("model", BASELINES)
def test_output_and_loss_match_released_code(model, persons):
    observed, future = torch.from_numpy(build_seeded_windows(persons, 50)).split(25, dim=2)
    network, released = build_seeded_network(model), RELEASED[f"{model}/{persons}"]
    predicted = run_network(network, observed)
    sample = predicted.flatten()[:: 571 * persons // 3]
    assert sample.tolist() == pytest.approx(released["sample"], abs=1e-4)
    # The scripts report SocialTGCN's loss without its pose term.
    network.hyperparameters = network.hyperparameters | {"pose_loss_weight": 0}
    assert network.compute_loss(observed, predicted, future) == pytest.approx(
        released["loss"], rel=1e-4
    )


@pytest.mark.parametrize("model", BASELINES)
def test_parameter_and_mac_counts(model):
    predictor = build_predictor(model)
    assert round(predictor.parameters / 1e6, 2) == TABLE_4_MILLIONS[model]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        build_seeded_network(model)(torch.from_numpy(build_seeded_windows(3)[:1]))
    assert predictor.count_macs(3) == counter.get_total_flops() // 2


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_windows_are_independent_for_any_person_count(model):
    predictor = build_predictor(model)
    for persons in 1, 11:
        observed = build_seeded_windows(persons)
        batched = checkpoints.run_predictor(predictor, observed)
        assert batched.shape == observed.shape
        np.testing.assert_allclose(
            checkpoints.run_predictor(predictor, observed[1:]), batched[1:], atol=2e-5
        )
    assert np.array_equal(checkpoints.run_predictor(predictor, observed), batched)


@pytest.mark.parametrize("model", ["mrt", "tbiformer"])
def test_training_attention_matches_fused_attention(model):
    network, observed = build_seeded_network(model), torch.from_numpy(build_seeded_windows(3))
    evaluated = run_network(network, observed)
    for module in network.modules():
        module.training = isinstance(module, Attention)
    torch.testing.assert_close(network(observed), evaluated, atol=1e-5, rtol=0)


def test_rollout_continues_from_its_own_prediction():
    predictor, observed = build_predictor("mrt"), build_seeded_windows(3)
    first, second = np.split(roll_out(predictor, observed, [[0]] * 2, 50), 2, axis=2)
    assert np.array_equal(first, roll_out(predictor, observed, [[0]] * 2, 25))
    assert np.array_equal(second, checkpoints.run_predictor(predictor, first))


def test_paper_socialtgcn_adjacency_is_between_persons():
    observed = build_seeded_windows(3)
    nearer = observed.copy()
    nearer[:, 2] += observed[:, 0, :1, 11:12] - observed[:, 2, :1, 11:12]

    def compute_effect(model):
        predictor = build_predictor(model)
        return np.abs(
            checkpoints.run_predictor(predictor, nearer)
            - checkpoints.run_predictor(predictor, observed)
        )[:, 0].max()

    assert compute_effect("socialtgcn.paper") > 1e-3
    assert compute_effect("socialtgcn.paper-no-social") == 0
    # As released, the adjacency of three persons compares moments of one.
    assert compute_effect("socialtgcn") < 1e-4
    paper = build_predictor("socialtgcn.paper")
    np.testing.assert_allclose(
        checkpoints.run_predictor(paper, observed[:, ::-1].copy())[:, ::-1],
        checkpoints.run_predictor(paper, observed),
        atol=1e-5,
    )


def test_paper_socialtgcn_loss_with_and_without_pose_term():
    observed = torch.zeros(1, 1, 25, 18, 3)
    predicted = observed.clone()
    predicted[:, :, :, 0, 0] = 0.9
    # One joint of 18 errs by 0.9 m in one step of 25, and so in every pose.
    steps, poses = 0.9 / 18 / 25, 0.9 / 18
    for model, loss in ("paper", steps + 0.1 * poses), ("paper-no-pose-loss", steps):
        network = build_network(MODELS[f"socialtgcn.{model}"])
        assert network.compute_loss(observed, predicted, observed) == pytest.approx(loss)


def compute_soft_dtw(first, second, softness=0.1):
    table = np.full((6, 6), np.inf)
    table[0, 0] = 0
    for i, j in np.ndindex(5, 5):
        before = np.array([table[i, j], table[i, j + 1], table[i + 1, j]])
        nearest = -softness * np.logaddexp.reduce(-before / softness)
        table[i + 1, j + 1] = ((first[i] - second[j]) ** 2).sum() + nearest
    return table[5, 5]


def test_tbiformer_relations_match_soft_dtw_recurrence():
    observed = build_seeded_windows(6)[:1]
    index = Relations()(torch.from_numpy(observed))[0].view(6, 20, 6, 20)
    heads, seen = observed[0, :, :, 0].astype(float), set()
    for first, second, span in np.ndindex(6, 6, 20):
        distance = int(abs(compute_soft_dtw(*heads[[first, second], span : span + 5])))
        bucket = (
            distance if distance < 2 else min(9, round(1 + 8 * np.log(distance) / np.log(2000)))
        )
        assert index[first, span, second, span] == (bucket if first != second else 0)
        assert index[first, span, second, span - 1] == (9 if first != second else 0)
        seen.add(bucket)
    assert len(seen) > 4


def test_mrt_generator_and_discriminator_gradients_are_separate():
    observed, future = torch.from_numpy(build_seeded_windows(3, 50)).split(25, dim=2)

    def compute_gradients(weight):
        torch.manual_seed(0)
        critic = build_network(
            MODELS["mrt"], MODELS["mrt"].merge_hyperparameters({"adversarial_weight": weight})
        )
        critic, predicted = critic.build_critic().eval(), observed.clone().requires_grad_()
        assert [critic.is_active(step) for step in range(3)] == [False, True, False]
        critic(predicted, future).backward()
        return predicted.grad, torch.cat([p.grad.flatten() for p in critic.parameters()])

    (generator, discriminator), (scaled_generator, same_discriminator) = (
        compute_gradients(1),
        compute_gradients(3),
    )
    assert generator.any()
    assert discriminator.any()
    torch.testing.assert_close(scaled_generator, 3 * generator)
    torch.testing.assert_close(same_discriminator, discriminator)


def test_dropout_rate_and_seeding():
    def apply_dropout(seed):
        torch.manual_seed(seed)
        return Dropout(0.3)(torch.ones(999, 1001))

    assert (apply_dropout(0) == 0).float().mean() == pytest.approx(0.3, abs=0.002)
    assert apply_dropout(0).mean() == pytest.approx(1, abs=0.003)
    assert torch.equal(apply_dropout(0), apply_dropout(0))
    assert not torch.equal(apply_dropout(0), apply_dropout(1))


def test_model_names_are_reserved_and_defaults_match_paper():
    for protocol in PROTOCOLS.values():
        names = [m.name for m in MODELS.values() if m.supports_family(protocol) or not m.network]
        assert {name.partition(".")[0] for name in names} == set(protocol.reference_methods)
    for model in TRAINABLE_MODELS.values():
        assert (
            model.merge_hyperparameters(model.default_hyperparameters)
            == model.default_hyperparameters
        )
    for model in map(MODELS.get, ARCHITECTURES):
        defaults = model.default_hyperparameters
        assert [defaults[k] for k in ("epochs", "batch_size", "learning_rate")] == [50, 32, 3e-4]
