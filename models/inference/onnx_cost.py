"""Counts an ONNX graph's parameters and multiply-accumulates."""

import math

import onnx

from motionboard.evaluator.protocol import Floats
from motionboard.models.inference.onnx_files import walk_messages
from motionboard.models.inference.onnx_sessions import open_session
from motionboard.models.inference.predictor import count_einsum_macs, count_matmul_macs

_MAC_OPERATORS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
# The cost of these operators depends on the data, or cannot be derived from their shapes.
_UNCOUNTABLE = {"If", "Loop", "Scan", "RNN", "GRU", "LSTM", "Attention", "DeformConv"}
_UNCOUNTABLE |= {"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"}
_INDEX_TYPES = onnx.TensorProto.INT64, onnx.TensorProto.INT32, onnx.TensorProto.BOOL


def count_parameters(model: onnx.ModelProto) -> int:
    """Count the graph's stored values, excluding shapes, indices and batch norm statistics."""
    norms = (node for node in model.graph.node if node.op_type == "BatchNormalization")
    statistics = {name for node in norms for name in node.input[3:]}
    tensors = (m for m in walk_messages(model) if isinstance(m, onnx.TensorProto))
    learned = (t for t in tensors if t.data_type not in _INDEX_TYPES and t.name not in statistics)
    return sum(math.prod(tensor.dims) for tensor in learned)


def count_macs(model: onnx.ModelProto, feed: dict[str, Floats]) -> int | None:
    """Count MACs by running the graph once, since shape inference cannot follow a Reshape.

    This adds outputs to `model` in place, since a copy could double the memory of a large one.
    """
    nodes = list(model.graph.node)
    if any(node.domain not in ("", "ai.onnx") or node.op_type in _UNCOUNTABLE for node in nodes):
        return None
    if not (mac_nodes := [node for node in nodes if node.op_type in _MAC_OPERATORS]):
        return 0
    values = list({name for node in mac_nodes for name in (*node.input, *node.output) if name})
    outputs = [f"motionboard/shape/{index}" for index in range(len(values))]
    for value, output in zip(values, outputs, strict=True):
        model.graph.node.append(onnx.helper.make_node("Shape", [value], [output]))
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(output))
    measured = open_session(model, "cpu", optimised=False).run(outputs, feed)
    shapes = {value: shape.tolist() for value, shape in zip(values, measured, strict=True)}
    costs = [_count_node_macs(node, shapes) for node in mac_nodes]
    return None if None in costs else sum(cost or 0 for cost in costs)


def _count_node_macs(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int | None:
    inputs, output = [shapes[name] for name in node.input if name], shapes[node.output[0]]
    match node.op_type:
        case "MatMul":
            return count_matmul_macs(output, inputs[0][-1])
        case "Gemm":
            return count_matmul_macs(inputs[0], output[1])
        case "Conv":
            return count_matmul_macs(output, math.prod(inputs[1][1:]))
        case "ConvTranspose":
            return count_matmul_macs(inputs[0], math.prod(inputs[1][1:]))
    return count_einsum_macs(node.attribute[0].s.decode(), inputs)
