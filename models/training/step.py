"""One optimizer step of a stage: forward pass, backward pass, clipping, update and averaging."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from motionboard.models.capture import CapturedFunction, State
from motionboard.models.training.ema import update_average
from motionboard.models.training.stages import Stage, StaticStep, StepOutput


class TrainingStep:
    """Runs the same function on every device. On a GPU, a `StaticStep` replays it as a graph."""

    def __init__(
        self,
        stage: Stage[Any],
        modules: nn.ModuleList,
        average: nn.Module | None,
        device: torch.device,
        *,
        autocast: bool,
    ) -> None:
        """`modules` starts with the network, of which `average` is the moving average."""
        self._stage, self._modules, self._average = stage, modules, average
        self._device, self._autocast = device, autocast
        self.optimizer = stage.build_optimizer(stage.parameter_groups)
        # The fused optimizers read a learning rate as float64 on a CPU, and as float32 on a GPU.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self._learning_rates = [
            torch.zeros((), dtype=dtype, device=device) for _ in stage.parameter_groups
        ]
        self._captured_update = CapturedFunction(
            self._update_from_inputs, f"the steps of the {stage.title}", device, self._get_state
        )

    @property
    def capture_failure(self) -> str | None:
        return self._captured_update.failure

    def run(self, batch: object, step: int) -> StepOutput:
        """Take step number `step` of the stage, and return its detached loss and error."""
        stage = self._stage
        for group, learning_rate in zip(stage.parameter_groups, self._learning_rates, strict=True):
            learning_rate.fill_(stage.compute_learning_rate(group, step // len(stage.batches)))
        average_weight = stage.averaging.compute_weight(step) if stage.averaging else 0
        if not isinstance(stage.compute_loss, StaticStep):
            return self._update(lambda: stage.compute_loss(batch, step), average_weight)
        inputs = stage.compute_loss.prepare_inputs(batch, step)
        return self._captured_update((inputs, average_weight))

    def _update_from_inputs(self, arguments: tuple[object, float]) -> StepOutput:
        (inputs, average_weight), static_step = arguments, self._stage.compute_loss
        assert isinstance(static_step, StaticStep)
        return self._update(lambda: static_step.compute_loss(inputs), average_weight)

    def _update(self, compute_loss: Callable[[], StepOutput], average_weight: float) -> StepOutput:
        groups = self._stage.parameter_groups
        is_capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self._modules.eval()
        for group, options, learning_rate in zip(
            groups, self.optimizer.param_groups, self._learning_rates, strict=True
        ):
            group.module.train()
            # Loading a resume file replaces both. `capturable` does not change the fused kernels.
            options.update(lr=learning_rate, capturable=is_capturing)
        self.optimizer.zero_grad()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast):
            loss, auxiliary_loss, error_m = compute_loss()
        # Passing `inputs` skips the gradients of frozen parameters.
        trainable = [p for group in groups for p in group.module.parameters() if p.requires_grad]
        total_loss = loss if auxiliary_loss is None else loss + auxiliary_loss
        torch.autograd.backward(total_loss, inputs=trainable)
        for group in groups:
            if group.gradient_clip:
                nn.utils.clip_grad_norm_(group.module.parameters(), group.gradient_clip)
        self.optimizer.step()
        if self._average and average_weight:
            update_average(self._average, self._modules[0], average_weight)
        return StepOutput(loss.detach(), error_m=None if error_m is None else error_m.detach())

    def _get_state(self) -> State:
        named_tensors = {
            "parameters": self._modules.named_parameters(),
            "buffers": self._modules.named_buffers(),
            "averages": self._average.state_dict().items() if self._average else (),
        }
        state: dict[tuple[str, Hashable], Tensor] = {
            (category, name): tensor
            for category, tensors in named_tensors.items()
            for name, tensor in tensors
        }
        for parameter, values in self.optimizer.state.items():
            state |= {(f"{name} values", id(parameter)): value for name, value in values.items()}
        return state
