"""Capture, verification and fallback, with a CPU stand-in for CUDA graphs."""

import itertools

import pytest
import torch

from motionboard.models import capture
from motionboard.models import trainer as trainer_module
from motionboard.models.capture import CapturedFunction
from motionboard.models.inference.torch_predictor import capture_forward, run_network
from motionboard.models.network import Network
from motionboard.models.registry import MODELS
from motionboard.models.trainer import Trainer
from motionboard.models.training.ema import ExponentialMovingAverage
from motionboard.models.training.muon import Muon
from motionboard.models.training.recording_data import RandomBatchSampler
from motionboard.models.training.schedules import build_step_schedule
from motionboard.models.training.stages import (
    ParameterGroup,
    Stage,
    StaticStep,
    StepOutput,
    TrainingPlan,
)
from tests.support import checkpoints
from tests.support.recorded_graphs import RecordingBackend

CPU = torch.device("cpu")


@pytest.fixture
def backend(monkeypatch):
    backend = RecordingBackend()
    monkeypatch.setattr(capture, "create_backend", lambda _: backend)
    return backend


class SmallNetwork(Network):
    """Uses noise, batch norm, clipping, both optimizers, a schedule, averaging and two shapes."""

    def __init__(self, protocol, compute_scale):
        super().__init__({}, protocol)
        self.compute_scale = compute_scale
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

    def forward(self, observed):
        last = observed[:, None, -1:] + self.layers[1].bias
        return last.expand(-1, 2, self.protocol.future, -1, -1)

    def build_training_plan(self, benchmark, device):
        def compute_loss(values):
            outputs = self.layers(values + torch.randn_like(values))
            return StepOutput((outputs - values).square().mean() * self.compute_scale(values))

        step = StaticStep(lambda _, step: torch.rand(4 + step % 2, 3), compute_loss)
        group = ParameterGroup(self, 0.01, weight_decay=0.1, gradient_clip=0.5, amsgrad=True)
        arguments = 3, RandomBatchSampler(4, 1), step, [group], build_step_schedule(1, 0.5)
        averaging = ExponentialMovingAverage(0.75, first_step=1, step_interval=2)
        muon = Stage("first", *arguments, build_optimizer=lambda g: Muon(g, [self.layers[0]]))
        last = Stage("last", *arguments, averaging=averaging, steps_per_validated_window=0.5)
        return TrainingPlan([muon, last])


@pytest.fixture
def train(stochastic_benchmark, monkeypatch, tmp_path):
    def run(name, compute_scale=lambda _: 1, report=lambda _: None):
        network = lambda *arguments: SmallNetwork(arguments[2], compute_scale)  # noqa: E731
        monkeypatch.setattr(trainer_module, "build_network", network)
        trainer = Trainer(MODELS["humanmac"], {}, 10, stochastic_benchmark, CPU)
        trainer.run(tmp_path / f"{name}.weights", tmp_path / f"{name}.resume", report)
        return trainer

    return run


def assert_same_run(found, expected):
    weights = found.network.state_dict(), expected.network.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert found.progress.history == expected.progress.history
    assert found.progress.losses == expected.progress.losses


def test_captured_run_equals_eager_run_even_if_resumed(train, request):
    def interrupt(progress):
        if progress.step == 4:
            raise InterruptedError

    expected = train("eager")
    backend = request.getfixturevalue("backend")
    captured = train("captured")
    assert captured.progress.device == "cpu"
    assert backend.replay_count >= 2 * 12 - 5
    assert_same_run(captured, expected)
    with pytest.raises(InterruptedError):
        train("resumed", report=interrupt)
    assert_same_run(train("resumed"), expected)


def test_run_continues_eagerly_and_reports_failed_capture(train, request, caplog):
    expected = train("eager", lambda values: values.sum().item())
    request.getfixturevalue("backend")
    found = train("failed", lambda values: values.sum().item())
    assert_same_run(found, expected)
    assert found.progress.device == "cpu, without CUDA graphs"
    assert "Running the steps of the last without CUDA graphs. RuntimeError" in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("stale output", "replayed output differs"),
        ("stale update", "replayed totals differ"),
        ("rebound state", "was replaced"),
        ("rebound constant", "replayed output differs"),
    ],
)
def test_incorrect_graph_is_discarded(backend, fault, message):
    state, key = {("totals", 0): torch.zeros(())}, ("totals", 0)

    def accumulate(value):
        if fault == "rebound state":
            state[key] = state[key] + value
        else:
            state[key].add_(step if fault == "stale update" else value)
        return value * {"stale output": step, "rebound constant": constant}.get(fault, value)

    function = CapturedFunction(accumulate, "the test", CPU, state.copy)
    for step, total in enumerate(itertools.accumulate(range(1, 5)), 1):
        constant = torch.tensor(float(step))
        assert function(constant.clone()) == step**2
        assert state[key] == total
    assert message in function.failure


@pytest.mark.parametrize(("factor", "is_accepted"), [(1 + 2**-22, True), (1.1, False)])
def test_verification_accepts_only_rounding_errors_in_gradients(
    backend, stochastic_benchmark, monkeypatch, factor, is_accepted
):
    """A GPU's atomic additions round differently in each call. STARS has biases before norms."""
    model, backward = MODELS["stars.small"], torch.autograd.backward
    hyperparameters = model.get_hyperparameters(stochastic_benchmark) | {
        "prior_weight": 0,
        "dropout": 0,
        "gradient_clip": 0,
    }
    trainer = Trainer(model, hyperparameters, 10, stochastic_benchmark, CPU)
    trainer.run_step(0)
    monkeypatch.setattr(
        torch.autograd, "backward", lambda loss, inputs: backward(factor * loss, inputs=inputs)
    )
    trainer.run_step(1)
    assert backend.replay_count == 1
    assert (trainer.progress.device == "cpu") == is_accepted


def test_error_of_the_function_itself_is_raised(backend):
    with pytest.raises(RuntimeError, match="invalid for input of size 2"):
        CapturedFunction(lambda values: values.view(3), "the test", CPU)(torch.ones(2))


def test_padded_batches_share_a_graph_and_equal_eager_predictions(backend, monkeypatch):
    network = checkpoints.build_seeded_network("socialtgcn")
    monkeypatch.setattr(network, "cpu_batch_bodies", 4)
    captured = capture_forward(network, CPU)
    for window_count in 3, 4, 3:
        observed = torch.randn(window_count, 1, 25, 18, 3)
        found = run_network(network, observed, captured=captured)
        torch.testing.assert_close(found, run_network(network, observed), atol=1e-4, rtol=1e-5)
    assert (captured.failure, backend.capture_count, backend.replay_count) == (None, 1, 2)
