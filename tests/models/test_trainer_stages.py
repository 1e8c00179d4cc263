"""The options of a `Stage`, tested on a network with three parameters."""

import pytest
import safetensors.torch
import torch

from motionboard.models import trainer as trainer_module
from motionboard.models.network import Network
from motionboard.models.registry import MODELS
from motionboard.models.trainer import Trainer
from motionboard.models.training.ema import ExponentialMovingAverage
from motionboard.models.training.recording_data import RandomBatchSampler
from motionboard.models.training.schedules import (
    build_multistep_schedule,
    build_step_schedule,
    compute_constant_factor,
)
from motionboard.models.training.stages import ParameterGroup, Stage, StepOutput, TrainingPlan
from motionboard.models.training.validation import plan_validation


def compute_loss(shift, step):
    """Return a loss whose gradients shrink fast enough for AMSGrad to differ from Adam."""
    return (shift - 1).square().sum() * 0.01**step


class Shift(Network):
    def __init__(self, protocol):
        super().__init__({}, protocol)
        self.shift = torch.nn.Parameter(torch.zeros(3))

    def forward(self, observed):
        return (observed[:, None, -1:] + self.shift).expand(-1, 2, self.protocol.future, -1, -1)

    def build_training_plan(self, benchmark, device):
        stage = Stage(
            "shift",
            4,
            RandomBatchSampler(2, 1),
            lambda _, step: StepOutput(compute_loss(self.shift, step)),
            [ParameterGroup(self, 0.01, amsgrad=True)],
            build_step_schedule(2, 0.5),
            averaging=ExponentialMovingAverage(0.75, first_step=3, step_interval=2),
            steps_per_validated_window=0.5,
        )
        return TrainingPlan([stage, stage])


@pytest.fixture
def train(stochastic_benchmark, monkeypatch):
    monkeypatch.setattr(trainer_module, "build_network", lambda *arguments: Shift(arguments[2]))

    def run(directory, report=lambda _: None):
        directory.mkdir(exist_ok=True)
        trainer = Trainer(MODELS["humanmac"], {}, 10, stochastic_benchmark, torch.device("cpu"))
        trainer.run(directory / "weights", directory / "state", report)
        return trainer.progress, safetensors.torch.load_file(directory / "weights")["shift"]

    return run


def test_each_stage_passes_on_averaged_weights(train, tmp_path):
    average = torch.zeros(3)
    for _ in range(2):
        shift = average.clone().requires_grad_()
        optimizer = torch.optim.Adam([shift], 0.01, amsgrad=True)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
        for step, weight in enumerate([1, 1, 1, 0, 0.25, 0, 0.25, 0]):
            optimizer.zero_grad()
            compute_loss(shift, step).backward()
            optimizer.step()
            scheduler.step()
            average = average.lerp(shift.detach(), weight)
    progress, weights = train(tmp_path)
    torch.testing.assert_close(weights, average, rtol=1e-5, atol=0)
    assert [epoch["epoch"] for epoch in progress.history] == [progress.best_epoch] == [4]


def test_run_reports_and_resumes_during_validation(train, tmp_path, monkeypatch):
    uninterrupted, weights = train(tmp_path / "uninterrupted")
    for interval in "_REPORT_INTERVAL_S", "_SAVE_INTERVAL_S":
        monkeypatch.setattr(trainer_module, interval, 0)
    stops, seen = [(0, 5, None), (1, 5, None), (1, 8, 2)], []

    def report(progress):
        seen.append((progress.stage, progress.stage_step, progress.validated))
        if stops and seen[-1] == stops[0]:
            stops.pop(0)
            raise KeyboardInterrupt

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "interrupted", report)
    resumed, resumed_weights = train(tmp_path / "interrupted", report)
    assert [validated for _, step, validated in seen if step == 8] == [1, 2, 2, 1, 2, 3, 4, None]
    assert (resumed.history, resumed.losses) == (uninterrupted.history, uninterrupted.losses)
    assert torch.equal(weights, resumed_weights)


@pytest.mark.parametrize(
    ("available", "epochs", "cost", "windows", "validated"),
    [
        (2000, 3, 0, 2000, [1, 2, 3]),
        (2000, 3, 0.1, 250, [1, 2, 3]),
        (2000, 10, 1, 75, [4, 7, 10]),
        (40, 5, 1, 40, [3, 5]),
        (2000, 10, 25, 10, [10]),
        (2000, 1, 1000, 1, [1]),
    ],
)
def test_validation_costs_a_quarter_of_training(available, epochs, cost, windows, validated):
    stage = Stage("", epochs, RandomBatchSampler(100, 1), None, [], steps_per_validated_window=cost)
    count, validated_epochs = plan_validation(available, stage)
    assert (count, list(validated_epochs)) == (windows, validated)


def test_parameter_group_schedule_overrides_stage_schedule():
    groups = ParameterGroup(None, 2), ParameterGroup(None, 2, schedule=compute_constant_factor)
    stage = Stage("", 9, None, None, groups, build_multistep_schedule((2, 5), 0.5))
    rates = [
        [stage.compute_learning_rate(group, epoch) for epoch in (1, 2, 4, 5)] for group in groups
    ]
    assert rates == [[2, 1, 1, 0.5], [2, 2, 2, 2]]
