"""Loading of checkpoints in common formats, and rejection of invalid ones."""

import argparse
import datetime
import io
import os
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from motionboard import Refusal
from motionboard.evaluator.formats.checkpoint_detection import check_checkpoint
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.models.checkpoints.architecture_detection import load_network
from motionboard.models.checkpoints.state_dicts import read_state_dicts
from tests.support import checkpoints
from tests.support.checkpoints import (
    build_constant,
    build_node,
    build_seeded_weights,
    build_seeded_windows,
    encode_torch,
)
from tests.support.predictions import encode_npz


@pytest.fixture
def save_file(tmp_path):
    def save(name, content):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_bytes(content)
        return NamedFile(name, path)

    return save


def get_refusal_message(action, *arguments):
    with pytest.raises(Refusal) as raised:
        action(*arguments)
    return str(raised.value)


def add_prefix(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def add_optimizer_state(weights):
    parameter = torch.nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.Adam([parameter])
    parameter.grad = torch.ones(3)
    optimizer.step()
    return {"optimizer": optimizer.state_dict(), "model_state_dict": weights}


WRAPPINGS = {
    "safetensors": lambda w: safetensors.torch.save(w),
    "safetensors of DataParallel": lambda w: safetensors.torch.save(add_prefix("module.", w)),
    "bare": lambda w: encode_torch(w),
    "the authors'": lambda w: encode_torch({"model": w, "epoch": 7}),
    "Lightning": lambda w: encode_torch({"state_dict": add_prefix("predictor.net.", w)}),
    "compiled": lambda w: encode_torch({"net": add_prefix("module._orig_mod.", w)}),
    "with optimizer": lambda w: encode_torch(add_optimizer_state(w)),
    "before torch 1.6": lambda w: encode_legacy_torch({"model": w}),
    "float64": lambda w: encode_torch({name: t.double() for name, t in w.items()}),
    "twice": lambda w: encode_torch({"model": w, "best": w}),
    "with ignored globals": lambda w: encode_torch(
        {
            "model": w,
            "error": np.float64(0.1),
            "errors": np.arange(3.0),
            "saved": datetime.datetime(2020, 1, 1),
            "opt": argparse.Namespace(directory=Path("runs")),
        }
    ),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrapped_state_dict_loads_same_weights(save_file, wrapping):
    weights = build_seeded_weights("hri")
    file = save_file("checkpoint", WRAPPINGS[wrapping](weights))
    assert check_checkpoint([file])
    model, network = load_network(file)
    assert model.name == "hri"
    assert all(torch.equal(tensor, weights[name]) for name, tensor in network.state_dict().items())


@pytest.mark.parametrize(
    "model", [*checkpoints.BASELINES, "socialtgcn.paper", "socialtgcn.paper-no-social"]
)
def test_architecture_is_detected_and_reproduces_output(save_file, model):
    loaded, network = load_network(save_file("any.name", checkpoints.encode_seeded_weights(model)))
    assert loaded.name == model
    observed = torch.from_numpy(build_seeded_windows(2)[:1])
    assert torch.equal(network(observed), checkpoints.build_seeded_network(model)(observed))


def test_mismatch_error_names_tensors(save_file):
    weights = build_seeded_weights("hri") | {
        "convK.0.weight": torch.zeros(2),
        "extra": torch.zeros(1),
    }
    del weights["gcn.gc7.att"]
    message = get_refusal_message(load_network, save_file("a.pt", encode_torch(weights)))
    for part in (
        "resembles hri",
        "missing: gcn.gc7.att",
        "unexpected: extra",
        "convK.0.weight is (2",
    ):
        assert part in message


def test_invalid_checkpoint_error_names_cause(save_file):
    weights = build_seeded_weights("hri")
    other = weights | {"gcn.gc7.bias": torch.full((20,), np.nan)}
    for content, cause in [
        (encode_torch({"model": weights, "ema": other}), "several sets of weights: model, ema"),
        (encode_torch(other), "NaN or infinity in gcn.gc7.bias"),
        (encode_torch(torch.nn.Linear(2, 2).state_dict()), "holds the tensors weight, bias"),
        (encode_torch(torch.nn.Linear(2, 2)), "torch.nn.modules.linear.Linear"),
        (encode_torch(3), "holds no weights"),
        (checkpoints.encode_seeded_weights("hri")[:-9], "damaged"),
    ]:
        message = get_refusal_message(load_network, save_file("a.pt", content))
        assert cause in message
        assert ". Expected " in message


def test_pickled_code_is_not_executed(save_file, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for is_legacy in False, True:
        content = {"model": build_seeded_weights("hri"), "extra": Payload()}
        file = save_file(
            "a.pt", encode_torch(content, _use_new_zipfile_serialization=not is_legacy)
        )
        assert "mkdir, which could run code" in get_refusal_message(load_network, file)
    assert not (tmp_path / "ran").exists()


def encode_legacy_torch(content):
    return encode_torch(content, _use_new_zipfile_serialization=False)


def test_legacy_format_preserves_dtypes_and_views_and_ignores_plain_values(save_file):
    matrix = torch.arange(24.0).reshape(4, 6)
    types = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool
    weights = {str(dtype)[6:]: matrix.to(dtype) for dtype in types} | {
        "whole": matrix,
        "part": matrix[1:, ::2].T,
        "empty": torch.zeros(0),
        "scalar": torch.tensor(3),
        "parameter": torch.nn.Parameter(matrix + 1),
    }
    plain_values = [
        Counter([5, 9]),
        {1},
        1j,
        matrix.shape,
        matrix.device,
        matrix.dtype,
        np.arange(3.0),
    ]
    loaded = read_state_dicts(
        save_file("a.pt", encode_legacy_torch({"model": weights, "beside": plain_values}))
    )
    torch.testing.assert_close(loaded, {"model": weights}, rtol=0, atol=0)


def test_legacy_format_rejects_incomplete_storage(save_file):
    content = encode_legacy_torch({"weight": torch.ones(70_000)})
    length = (70_000).to_bytes(4, "little")
    for damaged in content[:-1], content.replace(length, (2**31 - 1).to_bytes(4, "little")):
        assert "damaged" in get_refusal_message(read_state_dicts, save_file("a.pt", damaged))


SMALL = {"model": {"weight": torch.ones(2, 2)}}


@given(
    content=st.sampled_from(
        [encode_torch(SMALL), encode_legacy_torch(SMALL), safetensors.torch.save(SMALL["model"])]
    ),
    position=st.floats(0, 1, exclude_max=True),
    damage=st.binary(max_size=4),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_corrupt_file_is_read_or_refused(tmp_path_factory, content, position, damage):
    path, start = tmp_path_factory.mktemp("damaged") / "0", int(position * len(content))
    path.write_bytes(content[:start] + damage + content[start + 2 :])
    try:
        loaded = read_state_dicts(NamedFile("a.pt", path))
    except Refusal as error:
        assert ". Expected " in str(error)
    else:
        assert all(torch.is_tensor(t) for tensors in loaded.values() for t in tensors.values())


def encode_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_format_detection_rejects_invalid_files(save_file):
    script = encode_zip({"a/data.pkl": b"", "a/code/__torch__.py": b"", "a/constants.pkl": b""})
    weights = save_file("a.pt", encode_torch(SMALL))
    graph = save_file("a.onnx", checkpoints.build_zero_velocity_graph())
    predictions = save_file("park.npz", encode_npz({"park": np.zeros(1)}))
    for files, cause in [
        ([save_file("a.pt", script)], "TorchScript"),
        ([save_file("a.zip", encode_zip({"run/a.onnx": b""}))], "Unpack it"),
        ([save_file("a.pt", encode_torch(SMALL)[:-30])], "truncated"),
        ([save_file("a.pth", b"")], "is empty"),
        ([save_file("a.onnx", b"<!doctype html>")], "is not a checkpoint"),
        ([weights, graph], "more than one model"),
        ([weights, save_file("b.pt", encode_torch(SMALL))], "more than one model"),
        ([graph, predictions], "more than one model"),
    ]:
        assert cause in get_refusal_message(check_checkpoint, files)
    assert check_checkpoint([predictions]) is None
    assert check_checkpoint([graph, save_file("._a.onnx", b"\0\5")]) == "onnx"


def build_external_weights_graph(location, *, in_subgraph=False):
    """Return a graph that adds 1, and the external data that holds that constant."""
    one = build_constant("one", [1], np.float32)
    data = one.raw_data
    onnx.external_data_helper.set_external_data(one, location, offset=0, length=4)
    one.ClearField("raw_data")
    if not in_subgraph:
        return checkpoints.build_graph([build_node("Add", "x one", "y")], [one]), data
    result = onnx.helper.make_tensor_value_info("sum", onnx.TensorProto.FLOAT, None)
    nodes = [build_node("Constant", "", "one", value=one), build_node("Add", "x one", "sum")]
    branch = onnx.helper.make_graph(nodes, "branch", [], [result])
    choice = build_node("If", "yes", "y", then_branch=branch, else_branch=branch)
    return checkpoints.build_graph([choice], [build_constant("yes", True, bool)]), data


@pytest.mark.parametrize("in_subgraph", [False, True])
def test_external_weights_are_read_only_from_uploaded_files(save_file, monkeypatch, in_subgraph):
    graph, data = build_external_weights_graph("a.onnx.data", in_subgraph=in_subgraph)
    pair = [save_file("a.onnx", graph), save_file("a.onnx.data", data)]
    observed = build_seeded_windows(3)
    assert np.array_equal(
        checkpoints.run_predictor(checkpoints.load_onnx_predictor(pair), observed), observed + 1
    )
    assert "ends before" in get_refusal_message(
        checkpoints.load_onnx_predictor, [pair[0], save_file("a.onnx.data", b"1")]
    )

    monkeypatch.chdir(pair[1].path.parent)
    for location in pair[1].path.name, str(pair[1].path):
        graph, _ = build_external_weights_graph(location, in_subgraph=in_subgraph)
        assert "external_data=False" in get_refusal_message(
            checkpoints.load_onnx_predictor, [save_file("a.onnx", graph)]
        )


@pytest.mark.parametrize("batch", ["windows", 1, 4])
def test_onnx_batch_contains_no_other_window(save_file, batch):
    graph = save_file("a.onnx", checkpoints.build_leaking_graph((batch, 3, 25, 18, 3)))
    observed = build_seeded_windows(3)
    assert np.array_equal(
        checkpoints.run_predictor(checkpoints.load_onnx_predictor([graph]), observed), observed
    )


def test_invalid_onnx_graph_is_refused(save_file):
    def run(*graphs):
        checkpoints.run_predictor(
            checkpoints.load_onnx_predictor([save_file("a.onnx", graph) for graph in graphs]),
            build_seeded_windows(3),
        )

    for graphs, cause in [
        ([checkpoints.build_zero_velocity_graph(("n", 25, 54))], "of shape ['n', 25, 54]"),
        ([checkpoints.build_zero_velocity_graph(frames=75)], "output of shape (1, 3, 75, 18, 3)"),
        ([checkpoints.build_graph([build_node("RandomNormalLike", "x", "y")])], "random numbers"),
        ([checkpoints.build_zero_velocity_graph()] * 2, "both take any number of persons"),
        ([checkpoints.build_zero_velocity_graph()[:-20]], "damaged"),
    ]:
        assert cause in get_refusal_message(run, *graphs)


def test_onnx_macs_are_counted_unless_data_dependent(save_file):
    product = [build_node("MatMul", "x turn", "y")], [build_constant("turn", np.eye(3), np.float32)]
    graph = checkpoints.load_onnx_predictor(
        [save_file("a.onnx", checkpoints.build_graph(*product, (4, "p", 25, 18, 3)))]
    )
    assert (graph.parameters, graph.count_macs(6)) == (9, 6 * 25 * 18 * 9)
    loop = checkpoints.load_onnx_predictor(
        [save_file("a.onnx", checkpoints.build_infinite_loop_graph())]
    )
    assert loop.count_macs(3) is None
