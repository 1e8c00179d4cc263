"""Every model's steps and forward pass can be captured. Meta tensors stand for a GPU's."""

from contextlib import nullcontext
from importlib import import_module
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from motionboard.evaluator.stochastic.presets import H36M
from motionboard.models.factory import build_network
from motionboard.models.network import SamplingNetwork
from motionboard.models.registry import TRAINABLE_MODELS
from motionboard.models.training.gsps_losses import ValidAngles
from motionboard.models.training.recording_data import RandomBatchSampler
from motionboard.models.training.stages import ParameterGroup, Stage, StaticStep, StepOutput
from motionboard.models.training.step import TrainingStep
from tests.support.recorded_graphs import OperationRecorder
from tests.support.sld_cases import build_training_poses

META = torch.device("meta")
# These only omit a part of another model, or change its sizes.
ABLATIONS = {"socialtgcn.paper-no-pose-loss", "socialtgcn.paper-no-social"}
ABLATIONS |= {"learntrajdep.short"}
BENCHMARK_FIXTURES = {
    "multi-person": "tiny_benchmark",
    "single-person": "single_person_benchmark",
    "stochastic": "stochastic_benchmark",
}
# A model with a small variant runs the same code as that variant.
MODELS = [
    model
    for name, model in TRAINABLE_MODELS.items()
    if f"{name}.small" not in TRAINABLE_MODELS and name not in ABLATIONS
]
# Shape inference on meta tensors is slow, so its results are cached by the operation's signature.
OUTPUT_LAYOUTS = {}


def describe_argument(value):
    """Return a hashable form of `value`, in which each tensor is replaced by its layout."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(describe_argument, value)) if isinstance(value, list | tuple) else value


class DeviceRecorder(OperationRecorder):
    def inspect_arguments(self, tensors):
        if any(tensor.is_cpu for tensor in tensors):
            raise RuntimeError("A CPU tensor needs the host")

    def run_operation(self, func, args, kwargs):
        if func.namespace != "aten":
            return func(*args, **kwargs)
        signature = func, describe_argument(args), describe_argument(list(kwargs.items()))
        self.operations.append(signature)
        if layout := OUTPUT_LAYOUTS.get(signature):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
        outputs = func(*args, **kwargs)
        is_new_tensor = isinstance(outputs, torch.Tensor) and not func._schema.returns[0].alias_info
        if is_new_tensor and outputs.is_meta:
            OUTPUT_LAYOUTS[signature] = describe_argument(outputs)
        return outputs


class RejectHostData(TorchFunctionMode):
    """Rejects uploads, which the meta device omits without dispatching an operation."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_upload = False
        if func.__name__ in {"tensor", "as_tensor", "asarray", "new_tensor"}:
            is_upload = not isinstance(args[-1], torch.Tensor)
        elif func.__name__ in {"__getitem__", "__setitem__"}:
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            is_upload = any(isinstance(index, list | np.ndarray) for index in indices)
        if is_upload:
            raise RuntimeError(f"{func.__name__} needs the host")
        return func(*args, **(kwargs or {}))


def record_operations(function, *arguments):
    """Return the operations of a call, with their constants and the layouts of their tensors."""
    with RejectHostData(), DeviceRecorder() as recorder:
        function(*arguments)
    return recorder.operations


def assert_static_stage(stage, modules):
    """Assert that whole steps need no host access, and that an early and a late one are equal."""
    assert isinstance(stage.compute_loss, StaticStep)
    step = TrainingStep(stage, modules, None, META, autocast=False)
    batch = stage.batches.list_batches(0, 0)[0]
    # Create the optimizer's state, which would otherwise add operations to the first step.
    for parameter in modules.parameters():
        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
    step.optimizer.step()
    modules.zero_grad()
    # Both are odd, since a critic is active on alternate steps. The second is in the last epoch.
    indices = 1, len(stage.batches) * stage.epochs // 2 * 2 - 1
    early, late = (record_operations(step.run, batch, index) for index in indices)
    # A step's learning rates and scalar inputs are set before its graph, and may differ.
    count = len(stage.parameter_groups)
    count += len(record_operations(stage.compute_loss.prepare_inputs, batch, 1))
    is_equal = early[count:] == late[count:] and all(
        first[0] == second[0] for first, second in zip(early, late, strict=True)
    )
    assert is_equal, f"The operations of the {stage.title} differ between steps"


@pytest.fixture(autouse=True)
def allow_meta_device(monkeypatch):
    """Replace autocast and fused Adam, neither of which accepts the meta device."""
    monkeypatch.setattr(torch, "_fused_adam_", Mock())
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", Mock())


def assert_static_functions(prepare_inputs, transform_inputs):
    layer = torch.nn.Linear(2, 2, device=META)
    step = StaticStep(
        lambda _, index: prepare_inputs(torch.ones(4, 2, device=META), index),
        lambda inputs: StepOutput(layer(transform_inputs(inputs)).sum()),
    )
    stage = Stage("test", 4, RandomBatchSampler(4, 1), step, [ParameterGroup(layer, 1)])
    assert_static_stage(stage, torch.nn.ModuleList([layer]))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x * int(x[0, 0]),
        lambda x: x[x[:, 0] > 0],
        lambda x: x[[0, 1]],
        lambda x: x[np.arange(2)],
        lambda x: x * torch.rand(()),
        lambda x: x * torch.randn(2).to(META),
        lambda x: x * torch.tensor([1, 2], device=META),
    ],
)
def test_host_access_is_detected_in_preparation_and_computation(operation):
    with pytest.raises(RuntimeError, match="needs the host"):
        assert_static_functions(lambda x, _: operation(x), lambda x: x)
    with pytest.raises(RuntimeError, match="needs the host"):
        assert_static_functions(lambda x, _: x, operation)


@pytest.mark.parametrize(
    "operation", [lambda x, i: x[:i], lambda x, i: x * i, lambda x, i: x.exp() if i > 3 else x]
)
def test_changing_shape_constant_or_branch_is_detected(operation):
    assert_static_functions(lambda x, _: (x, 1), lambda inputs: operation(*inputs))
    with pytest.raises(AssertionError, match="differ between steps"):
        assert_static_functions(lambda *inputs: inputs, lambda inputs: operation(*inputs))


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_steps_and_forward_pass_are_static(model, request):
    data = request.getfixturevalue(BENCHMARK_FIXTURES[model.protocols[0].name])
    network = build_network(model, model.get_hyperparameters(data), data.protocol).to(META)
    observed = torch.tensor(next(iter(data.scenes.values())).observed[:2], device=META)
    inputs = [observed]
    if isinstance(network, SamplingNetwork):
        inputs.append(torch.empty(2, *network.noise_shape, device=META))
    with torch.no_grad():
        assert record_operations(network.eval(), *inputs)

    stages, auxiliary_modules = network.build_training_plan(data, META)
    modules = torch.nn.ModuleList([network, *auxiliary_modules]).to(META)
    for stage in stages:
        assert_static_stage(stage, modules)


def test_h36m_angle_loss_needs_no_host_access():
    """The test above uses the skeleton of HumanEva-I, whose angles have their own function."""
    poses = build_training_poses(H36M)
    angles, samples = ValidAngles(H36M, poses).to(META), poses.to(META).requires_grad_()
    assert record_operations(lambda: angles(samples).backward())
