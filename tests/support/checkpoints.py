"""Helpers that build checkpoints: seeded weights and small ONNX graphs."""

import io
import zlib
from functools import cache

import numpy as np
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper

from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.models.factory import build_network
from motionboard.models.inference.onnx_predictor import OnnxPredictor
from motionboard.models.registry import MODELS

BASELINES = ["hri", "mrt", "tbiformer", "socialtgcn"]
INPUT_SHAPE = ("windows", "persons", 25, 18, 3)


def _draw_uniform(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype("f4")


@cache
def build_seeded_weights(model, protocol=None):
    """Return weights seeded by each tensor's name, scaled so that each affects the output."""
    return build_seeded_state_dict(build_network(MODELS[model], protocol=protocol), model)


def build_seeded_state_dict(module, model=""):
    weights = module.state_dict()
    for name, tensor in weights.items():
        if tensor.dim() == 0 or "pos_table" in name or name.endswith((".pe", ".ae")):
            continue
        draw = torch.from_numpy(_draw_uniform(name, tensor.shape))
        if tensor.dim() > 1:
            weights[name] = draw * (0.02 if "gc7.w" in name else 1.5) / tensor[0].numel() ** 0.5
        elif name.endswith(("weight", "running_var")) and len(tensor) > 1:
            weights[name] = 1 + 0.3 * draw
        else:
            weights[name] = 0.1 * draw
        # Lets DivSamp's noise reach its output.
        if model.startswith("divsamp") and name.endswith(("gc7.weight", "mean.0.weight")):
            weights[name] *= 10
        # Keeps SocialTGCN's people within a room, where float32 is good to 0.1 mm.
        if name == "txcnns.0.block.1.weight" and model == "socialtgcn":
            weights[name] /= 50
        # At the usual size, SLD's queries would fade out before they set its samples apart.
        if model.startswith("sld") and tensor.dim() > 1:
            if name.startswith(("anchor", "down_fc")):
                weights[name] = 4 * draw
            elif ".gcn." in name:
                weights[name] *= 4
        # Likewise the anchors of STARS and the noise of GSPS.
        if model.startswith("stars") and tensor.dim() in (3, 5):
            weights[name] = draw if tensor.dim() == 5 else 4 * weights[name]
        if model.startswith("gsps") and "gc7.w" in name:
            weights[name] *= 50
        # These graph networks read and write millimetres.
        if model.startswith(("hisrep", "learntrajdep")):
            weights[name] *= {"gcn.gc1.weight": 0.01, "gcn.gc7.weight": 2000}.get(name, 1)
    return weights


def build_seeded_network(model, protocol=None):
    network = build_network(MODELS[model], protocol=protocol)
    network.load_state_dict(build_seeded_weights(model, protocol))
    return network.eval()


def load_onnx_predictor(files):
    return OnnxPredictor(files, "cpu", MULTI_PERSON)


def run_predictor(predictor, observed):
    return predictor.predict(observed, [[0]] * len(observed))


def build_seeded_windows(persons, frames=25):
    """Return two windows, in which persons 0 and 1 are near each other."""
    positions = (
        _draw_uniform("places", (2, persons, 1, 1, 3))
        * np.arange(persons)[:, None, None, None] ** 2
    )
    poses = 0.3 * _draw_uniform("poses", (2, persons, 1, 18, 3))
    steps = 0.004 * _draw_uniform("steps", (50, 2, persons, 18, 3)).transpose(1, 2, 0, 3, 4)
    return (0.4 * positions + poses + steps.cumsum(axis=2))[:, :, :frames].astype("f4")


def build_seeded_motion(protocol, name, *leading_shape, max_step=0.004):
    """Return single-person windows of observed and future frames."""
    frames, pose = protocol.observed + protocol.future, (protocol.joints, 3)
    steps = max_step * _draw_uniform(name, (*leading_shape, frames, *pose))
    return torch.from_numpy(0.4 * _draw_uniform("pose", pose) + steps.cumsum(axis=-3))


def encode_torch(content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    return file.getvalue()


def encode_seeded_weights(model):
    return safetensors.torch.save(build_seeded_weights(model))


def build_constant(name, value, dtype=np.int64):
    return numpy_helper.from_array(np.array(value, dtype), name)


def build_node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), output.split(), **attributes)


def build_graph(nodes, constants=(), shape=INPUT_SHAPE, **more_inputs):
    """Return a serialized graph with input `x` and output `y`."""
    inputs = ({"x": shape} | more_inputs).items()
    input_infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in inputs]
    output_info = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    body = helper.make_graph(nodes, "test", input_infos, [output_info], constants)
    opset = helper.make_opsetid("", 18)
    return helper.make_model(body, opset_imports=[opset], ir_version=10).SerializeToString()


def build_zero_velocity_nodes(output="y", frames=25):
    return [build_node("Gather", "x last", output, axis=2)], [build_constant("last", [24] * frames)]


def build_zero_velocity_graph(shape=INPUT_SHAPE, frames=25):
    return build_graph(*build_zero_velocity_nodes(frames=frames), shape)


def build_zero_output_graph():
    """Return a graph that predicts zeros, which reveals the origin of the model's coordinates."""
    return build_graph([build_node("Mul", "x zero", "y")], [build_constant("zero", 0, np.float32)])


def build_leaking_graph(shape=INPUT_SHAPE):
    """Return a graph that predicts each window as the next input of its batch, its ground truth."""
    nodes = [
        build_node("Slice", "x one end zero", "later"),
        build_node("Slice", "x minus end zero", "final"),
        build_node("Concat", "later final", "y", axis=0),
    ]
    bounds = {"zero": 0, "one": 1, "minus": -1, "end": 2**40}
    return build_graph(
        nodes, [build_constant(name, [value]) for name, value in bounds.items()], shape
    )


def build_infinite_loop_graph():
    flag, values = (TensorProto.BOOL, []), (TensorProto.FLOAT, INPUT_SHAPE)
    carried = [("count", TensorProto.INT64, []), ("go", *flag), ("in", *values)]
    results = [("again", *flag), ("out", *values)]
    body = helper.make_graph(
        [build_node("Identity", "go", "again"), build_node("Neg", "in", "out")],
        "body",
        *(
            [helper.make_tensor_value_info(*signature) for signature in side]
            for side in (carried, results)
        ),
    )
    constants = [build_constant("trips", 2**62), build_constant("yes", True, bool)]
    return build_graph([build_node("Loop", "trips yes x", "y", body=body)], constants)


def build_out_of_memory_graph():
    """Return a graph that allocates 8 GB."""
    nodes = [
        build_node("ReduceMean", "x", "mean", keepdims=0),
        build_node("Expand", "mean size", "huge"),
        build_node("ReduceMax", "huge", "most", keepdims=0),
        build_node("Add", "x most", "y"),
    ]
    return build_graph(nodes, [build_constant("size", [2000, 1000, 1000])])
