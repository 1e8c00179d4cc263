"""The trainer of all baselines. It never reads the test split."""

import json
import logging
import math
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from motionboard.evaluator.benchmark import Benchmark
from motionboard.evaluator.errors import MotionboardError
from motionboard.evaluator.formats.writing import write_atomically
from motionboard.models.checkpoints.state_dicts import write_weights
from motionboard.models.devices import describe_device, has_bfloat16
from motionboard.models.factory import build_network
from motionboard.models.inference.torch_predictor import capture_forward, run_network
from motionboard.models.registry import ModelSpec
from motionboard.models.settings import Hyperparameters
from motionboard.models.training.progress import Epoch, Preparation, Progress, format_with_unit
from motionboard.models.training.step import TrainingStep
from motionboard.models.training.validation import Validation

_REPORT_INTERVAL_S = 1
_SAVE_INTERVAL_S = 60
# A run has diverged at this multiple of the larger of the untrained and zero-velocity errors.
_DIVERGENCE_FACTOR = 10
_EAGER_SUFFIX = ", without CUDA graphs"

_log = logging.getLogger(__name__)


class DivergenceError(MotionboardError):
    def __init__(self, progress: Progress, stage: str, epoch: int, symptom: str) -> None:
        location, fix = f"epoch {epoch}", "learning_rate"
        if progress.preparations:
            location += f" of the {stage}"
            earlier = " or of an earlier one" if progress.stage else ""
            fix = f"the learning rate of that stage{earlier}"
        super().__init__(f"Training diverged in {location}: {symptom}. Lower {fix}.")


class StateMismatchError(MotionboardError):
    """The resume file belongs to another run, and must not be modified."""


class _ProgressReporter:
    """Tracks elapsed time and reports progress, periodically saving the resume state first."""

    def __init__(
        self, progress: Progress, report: Callable[[Progress], None], save: Callable[[], None]
    ) -> None:
        self._progress, self._report, self._save = progress, report, save
        self._sent_at = self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._sent_at >= _REPORT_INTERVAL_S

    def send(self, *, force_save: bool = False) -> None:
        now = time.monotonic()
        self._progress.add_seconds(now - self._sent_at)
        self._sent_at = now
        if force_save or now - self._saved_at >= _SAVE_INTERVAL_S:
            self._save()
            self._saved_at = now
        self._report(self._progress)


class Trainer:
    """On a given CPU, the result depends only on the seed, however often the run is resumed."""

    def __init__(
        self,
        model: ModelSpec,
        hyperparameters: Hyperparameters,
        seed: int,
        benchmark: Benchmark,
        device: torch.device,
    ) -> None:
        benchmark.check_trainable()
        self._seed, self._device = seed, device
        self._autocast = bool(hyperparameters.get("mixed_precision")) and has_bfloat16(device)

        torch.manual_seed(seed)
        self.network = build_network(model, hyperparameters, benchmark.protocol).to(device)
        self._stages, auxiliary_modules = self.network.build_training_plan(benchmark, device)
        self._modules = torch.nn.ModuleList([self.network, *auxiliary_modules]).to(device)
        self._best_weights: dict[str, Tensor] = {}
        self._metadata = {
            "model": model.name,
            "settings": json.dumps(hyperparameters),
            "seed": str(seed),
            "data_hash": benchmark.data_hash,
        }
        *pretraining, last = self._stages
        self._validation = Validation(benchmark, last, device)
        self._zero_velocity_mm = self._validation.compute_zero_velocity_mm()
        self.progress = Progress(seed, len(last.batches), last.epochs, describe_device(device))
        self.progress.validation_windows = self._validation.windows
        self.progress.preparations = [
            Preparation(title=stage.title, epochs=stage.epochs, step=0, losses=[])
            for stage in pretraining
        ]
        self._begin_stage()

    def run(self, weights_path: Path, state_path: Path, report: Callable[[Progress], None]) -> None:
        """Train and write the selected epoch to `weights_path`, resuming from `state_path`."""
        if state_path.exists():
            self._restore(state_path)
        elif self.progress.preparations:
            self._measure_untrained()
        progress = self.progress
        reporter = _ProgressReporter(progress, report, partial(self._save, state_path))
        pending_losses: list[Tensor] = []
        report(progress)
        if progress.validated is not None:
            self._end_epoch(reporter)
        while progress.step < progress.steps:
            batches = self.stage.batches
            epoch, offset = divmod(progress.stage_step, len(batches))
            for batch in batches.list_batches(self._seed, epoch)[offset:]:
                # Reading a loss would make the host wait for the GPU at every step.
                pending_losses.append(self.run_step(batch))
                if progress.stage_step % len(batches) and reporter.is_due():
                    self._read_losses(pending_losses, epoch + 1)
                    reporter.send()
            self._read_losses(pending_losses, epoch + 1)
            self._end_epoch(reporter)
        metadata = self._metadata | {"epoch": str(progress.best_epoch)}
        write_weights(weights_path, self._best_weights, metadata)

    def run_step(self, batch: object) -> Tensor:
        """Take one optimizer step on a batch of the current stage, and return its loss."""
        step = self.progress.stage_step
        remaining_stages = len(self._stages) - 1 - self.progress.stage
        entropy = np.random.SeedSequence([self._seed, step, remaining_stages])
        torch.manual_seed(entropy.generate_state(1)[0])
        loss, _, error_m = self._step.run(batch, step)
        if step == 0 and error_m is not None and not self.progress.preparations:
            self.progress.untrained_mm = 1000 * error_m.item()
        self._report_capture_failure(self._step.capture_failure)
        self.progress.count_step()
        return loss

    def compute_validation_mm(
        self, report_progress: Callable[[int], None] = lambda _: None
    ) -> float:
        network, forward = self._average or self.network, self._captured_forward
        predict = partial(run_network, network, report_progress=report_progress, captured=forward)
        error_mm = self._validation.compute_error_mm(predict)
        self._report_capture_failure(forward.failure)
        return error_mm

    def _report_capture_failure(self, failure: str | None) -> None:
        if failure and not self.progress.device.endswith(_EAGER_SUFFIX):
            self.progress.device += _EAGER_SUFFIX

    def _measure_untrained(self) -> None:
        """Measure the error before any stage runs, so that a diverged stage cannot raise it."""
        last = self._stages[-1]
        self._modules.eval()
        with torch.no_grad():
            error_m = last.compute_loss(last.batches.list_batches(self._seed, 0)[0], 0).error_m
        if error_m is not None:
            self.progress.untrained_mm = 1000 * error_m.item()

    def _begin_stage(self) -> None:
        self.stage = self._stages[self.progress.stage]
        # `to` flattens the copied weights of recurrent layers again, as cuDNN requires.
        self._average = deepcopy(self.network).to(self._device) if self.stage.averaging else None
        self._step = TrainingStep(
            self.stage, self._modules, self._average, self._device, autocast=self._autocast
        )
        self._captured_forward = capture_forward(self._average or self.network, self._device)

    def _read_losses(self, pending_losses: list[Tensor], epoch: int) -> None:
        losses = torch.stack(pending_losses).tolist()
        pending_losses.clear()
        if not all(map(math.isfinite, losses)):
            symptom = "the loss is NaN or infinite"
            raise DivergenceError(self.progress, self.stage.title, epoch, symptom)
        self.progress.add_losses(losses)

    def _end_epoch(self, reporter: _ProgressReporter) -> None:
        progress, steps = self.progress, len(self.stage.batches)
        epoch, loss = progress.stage_step // steps, progress.epoch_loss_sum / steps
        if progress.pretraining_stage:
            progress.pretraining_stage["losses"].append(loss)
            if epoch == self.stage.epochs:
                self._end_pretraining_stage()
        elif epoch in self._validation.epochs:
            self._validate(epoch, loss, reporter)
        progress.epoch_loss_sum = 0
        reporter.send(force_save=True)

    def _end_pretraining_stage(self) -> None:
        if self._average:
            self.network.load_state_dict(self._average.state_dict())
        self._modules.eval()
        with torch.no_grad():
            self.stage.finish()
        self.progress.stage += 1
        self._begin_stage()

    def _validate(self, epoch: int, loss: float, reporter: _ProgressReporter) -> None:
        progress, title = self.progress, self.stage.title

        def report_progress(windows: int) -> None:
            progress.validated = (progress.validated or 0) + windows
            if reporter.is_due():
                reporter.send()

        progress.validated = 0
        error = self.compute_validation_mm(report_progress)
        progress.validated = None
        if not math.isfinite(error):
            raise DivergenceError(progress, title, epoch, "the predictions are NaN or infinite")
        if error > _DIVERGENCE_FACTOR * max(progress.untrained_mm, self._zero_velocity_mm):
            value = format_with_unit(self.network.protocol.ranking.metric, error)
            raise DivergenceError(progress, title, epoch, f"the validation error rose to {value}")
        is_best = all(error < earlier["validation_mm"] for earlier in progress.history)
        if is_best or self.stage.keeps_last_epoch:
            progress.best_epoch = epoch
            weights = (self._average or self.network).state_dict()
            self._best_weights = {name: tensor.clone() for name, tensor in weights.items()}
        progress.history.append(Epoch(epoch=epoch, loss=loss, validation_mm=error))

    def _save(self, path: Path) -> None:
        state = {
            "description": self._metadata,
            "trained": self._modules.state_dict(),
            "optimizer": self._step.optimizer.state_dict(),
            "average": self._average and self._average.state_dict(),
            "best": self._best_weights,
            "progress": asdict(self.progress),
        }
        write_atomically(path, lambda stream: torch.save(state, stream))

    def _restore(self, path: Path) -> None:
        state: dict[str, Any] = torch.load(path, self._device, weights_only=True)
        has_same_tensors = state["trained"].keys() == self._modules.state_dict().keys()
        if state["description"] != self._metadata or not has_same_tensors:
            raise StateMismatchError(
                f"{path} holds an interrupted run of another model, seed, benchmark or settings. "
                "Repeat its command to finish it, delete that file, or choose another output path."
            )
        self._modules.load_state_dict(state["trained"])
        self._best_weights = state["best"]
        self.progress = Progress(**state["progress"] | {"device": self.progress.device})
        self._begin_stage()
        self._step.optimizer.load_state_dict(state["optimizer"])
        if self._average:
            self._average.load_state_dict(state["average"])
        step, stage = self.progress.stage_step, self.stage.title
        _log.warning("Resuming seed %d from step %d of the %s", self._seed, step, stage)
