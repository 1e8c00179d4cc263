"""Finds the built-in architecture that a file's tensors belong to, and loads them strictly."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from motionboard.evaluator.errors import MotionboardError, Refusal, format_list
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.evaluator.protocol import Protocol
from motionboard.evaluator.registry import PROTOCOLS
from motionboard.models.checkpoints.state_dicts import Tensors, find_shared_prefix, read_state_dicts
from motionboard.models.factory import build_network, import_network_class
from motionboard.models.network import Network
from motionboard.models.registry import TRAINABLE_MODELS, ModelSpec

Shapes = dict[str, tuple[int, ...]]

# Other checkpoints in the baselines' repositories, by the tensor names that identify them.
_AUXILIARY_CHECKPOINTS = {
    ("0.Q.U", "0.R"): "the pose prior of GSPS, STARS and SLD, which only serves their training",
    ("0.gcn.A", "7.gcn.A"): "STARS's deterministic network, whose task no benchmark here has",
}
# The released checkpoints of siMLPe predate the names in its code.
_RENAMED_PREFIXES = {"motion_transformer.transformer.": "motion_mlp.mlps."}


class _Similarity(NamedTuple):
    names: float
    shapes: int
    """The number of equal shapes, which distinguishes sizes and datasets of one architecture."""


def load_network(file: NamedFile, protocol: Protocol | None = None) -> tuple[ModelSpec, Network]:
    """Load the network in `file` for `protocol`, by default the protocol it was trained for."""
    state_dicts = {key: _upgrade_tensors(found) for key, found in read_state_dicts(file).items()}
    matches = [
        (_compute_similarity(_add_architecture_prefix(shapes, tensors), shapes), key, architecture)
        for key, tensors in state_dicts.items()
        for architecture, shapes in _list_architectures().items()
    ]
    if not matches or max(matches)[0].names < 1 / 4:
        raise _build_unknown_architecture_error(file, state_dicts)
    similarity, key, (name, protocol_key) = max(matches)
    # Protocols that differ only in their windows, such as AMASS and 3DPW, share their weights.
    target = TRAINABLE_MODELS[name].find_network_protocol(protocol) if protocol else None
    if target and (similarity, key, (name, target.key)) in matches:
        protocol_key = target.key
    tensors = _add_architecture_prefix(_list_architectures()[name, protocol_key], state_dicts[key])
    model, network_protocol = TRAINABLE_MODELS[name], PROTOCOLS[protocol_key]
    protocol = protocol or network_protocol
    if model.any_skeleton:
        network_protocol = model.find_network_protocol(protocol) or network_protocol
    if network_protocol is not model.find_network_protocol(protocol):
        family = f"the {network_protocol.name} protocol"
        contents = family if model.any_skeleton else _describe_protocol(network_protocol)
        raise _build_protocol_mismatch_error(file, f"{name} for {contents}", protocol)
    network = _build_sized_network(tensors, model, network_protocol)
    if mismatch := network.describe_mismatch(tensors):
        raise _build_protocol_mismatch_error(file, f"{name} for {mismatch}", protocol)
    _check_tensor_shapes(file, tensors, name, _get_shapes(network.state_dict()))
    ties = [other for score, other, _ in matches if score == similarity and other != key]
    if differing := [
        other for other in ties if not _are_equal(state_dicts[other], state_dicts[key])
    ]:
        raise Refusal.from_mismatch(
            f"{file.name} holds several sets of weights: {format_list([key, *differing])}",
            expected="one",
            fix="Save the one that is to be scored on its own",
        )
    network.load_state_dict(tensors)
    if non_finite := [n for n, t in network.state_dict().items() if not t.isfinite().all()]:
        raise Refusal.from_mismatch(
            f"{file.name} has NaN or infinity in {format_list(non_finite)}",
            expected="finite weights",
            fix="Take a checkpoint from before training diverged",
        )
    return model, network.eval()


@cache
def _list_architectures() -> dict[tuple[str, str], Shapes]:
    """Return tensor shapes by model and protocol. Presets of one class use the first's name."""
    first = {model.network: model for model in reversed(TRAINABLE_MODELS.values())}
    with _Uninitialised():
        return {
            (model.name, protocol.key): _get_shapes(
                build_network(model, protocol=protocol).state_dict()
            )
            for model in first.values()
            for protocol in model.protocols
        }


def _upgrade_tensors(tensors: Tensors) -> Tensors:
    """Rename old tensors, and add the unused batch counts that torch before 0.4.1 did not save."""
    upgraded = {}
    for name, tensor in tensors.items():
        for old_prefix, new_prefix in _RENAMED_PREFIXES.items():
            name = name.replace(old_prefix, new_prefix)
        upgraded[name] = tensor
        if name.endswith(".running_var"):
            upgraded.setdefault(name.replace("running_var", "num_batches_tracked"), torch.tensor(0))
    return upgraded


def _add_architecture_prefix(architecture: Shapes, tensors: Tensors) -> Tensors:
    """Restore a shared prefix that is part of the architecture, as in GSPS, not of a wrapper."""
    prefix = find_shared_prefix(architecture)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def _build_sized_network(tensors: Tensors, model: ModelSpec, protocol: Protocol) -> Network:
    """Build the network with the hyperparameters that the tensor shapes imply, if valid."""
    hyperparameters = model.merge_hyperparameters({}, protocol)
    for setting, name in import_network_class(model).size_tensors.items():
        if name in tensors and tensors[name].dim():
            with suppress(MotionboardError):
                hyperparameters |= model.parse_overrides({setting: len(tensors[name])})
    with _Uninitialised():
        network = build_network(model, hyperparameters, protocol)
        network.add_optional_layers(tensors)
    return network


class _Uninitialised(TorchFunctionMode):
    """Skips random initialisation. The meta device would too, but takes seconds to set up."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__.endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def _get_shapes(tensors: Tensors) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _compute_similarity(tensors: Tensors, expected: Shapes) -> _Similarity:
    actual = _get_shapes(tensors)
    names = len(actual.keys() & expected.keys()) / len(actual.keys() | expected.keys())
    return _Similarity(names, len(actual.items() & expected.items()))


def _are_equal(first: Tensors, second: Tensors) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def _check_tensor_shapes(
    file: NamedFile, tensors: Tensors, architecture: str, expected: Shapes
) -> None:
    actual = _get_shapes(tensors)
    problems = {
        "missing": [name for name in expected if name not in actual],
        "unexpected": [f"{name:.100}" for name in actual if name not in expected],
        "wrong shape": [
            f"{name} is {actual[name]}, not {shape}"
            for name, shape in expected.items()
            if actual.get(name, shape) != shape
        ],
    }
    if described := [f"{kind}: {format_list(names)}" for kind, names in problems.items() if names]:
        raise Refusal.from_mismatch(
            f"{file.name} resembles {architecture}, but does not fit it ({'; '.join(described)})",
            expected="exactly its tensors",
            fix="Write a changed architecture out with motionboard.export_onnx",
        )


def _build_protocol_mismatch_error(file: NamedFile, contents: str, protocol: Protocol) -> Refusal:
    return Refusal.from_mismatch(
        f"{file.name} holds {contents}",
        expected=f"weights for {_describe_protocol(protocol)}, like the inputs",
        fix="Use it on a benchmark of its own kind, or train a model for this one",
    )


def _describe_protocol(protocol: Protocol) -> str:
    joints = f"{protocol.joints} joints{' and the root' * protocol.family.is_root_relative}"
    return (
        f"{protocol.dataset} ({protocol.name}, {joints}, {protocol.observed} "
        f"frames and then {protocol.step}, at {protocol.rate:g} a second)"
    )


def _build_unknown_architecture_error(file: NamedFile, state_dicts: dict[str, Tensors]) -> Refusal:
    largest = max(state_dicts.values(), key=len, default={})
    for tensor_names, description in _AUXILIARY_CHECKPOINTS.items():
        if largest.keys() >= set(tensor_names):
            return Refusal.from_mismatch(
                f"{file.name} holds {description}",
                expected="a network that predicts the benchmark's futures",
                fix="Take the file in results/h36m/models or results/humaneva/models, which for "
                "STARS are under diverse",
            )
    tensor_list = format_list(f"{name:.100}" for name in largest)
    contents = f"the tensors {tensor_list}" if largest else "no weights"
    names = sorted({name for name, _ in _list_architectures()})
    return Refusal.from_mismatch(
        f"{file.name} holds {contents}",
        expected=f"the state_dict of a built-in architecture: {format_list(names, max_items=30)}",
        fix="Write any other model out with motionboard.export_onnx, and save predictions with "
        "numpy.savez",
    )
