from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import motionboard
from motionboard.evaluator.formats.prediction_sources import list_named_files
from motionboard.evaluator.inference_cost import Limits
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.models.baselines import mrt, tbiformer
from motionboard.models.blocks import graph as graph_blocks
from motionboard.models.factory import build_network
from motionboard.models.inference import export
from motionboard.models.inference.torch_predictor import NetworkPredictor
from motionboard.models.registry import MODELS
from tests.support import checkpoints
from tests.support.checkpoints import BASELINES, build_seeded_windows

pytestmark = pytest.mark.usefixtures("cached_onnx_tables")


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.dropout = nn.Dropout()

    def forward(self, observed):
        return self.function(self.dropout(observed))


@pytest.mark.parametrize("model", BASELINES)
def test_baseline_exports_one_graph_for_any_person_count(model, tmp_path, monkeypatch):
    # Export time is proportional to the layer count, and the later layers repeat the first.
    monkeypatch.setattr(graph_blocks, "_STACK_BLOCKS", 1)
    for transformer in mrt, tbiformer:
        monkeypatch.setattr(transformer, "_LAYERS", 1)
    network, path = build_network(MODELS[model]).eval(), tmp_path / "model.onnx"
    network.load_state_dict(checkpoints.build_seeded_state_dict(network, model))
    assert motionboard.export_onnx(network, path) == [path] == list(tmp_path.iterdir())
    graph = checkpoints.load_onnx_predictor(list_named_files(path))
    torch_predictor = NetworkPredictor(model, network, MULTI_PERSON, torch.device("cpu"))
    observed = build_seeded_windows(4)
    np.testing.assert_allclose(
        checkpoints.run_predictor(graph, observed),
        checkpoints.run_predictor(torch_predictor, observed),
        atol=1e-4,
    )
    assert graph.count_macs(3) == pytest.approx(torch_predictor.count_macs(3), rel=0.01)
    # A graph drops unused weights, a ninth of MRT's, and counts TBIFormer's position table.
    assert 0.88 < graph.parameters / torch_predictor.parameters < 1.04


def test_loop_over_persons_exports_one_graph_per_count(tmp_path):
    module = Wrapped(lambda x: torch.stack([x[:, p] + p for p in range(x.shape[1])], dim=1))
    paths = motionboard.export_onnx(module, tmp_path / "model.onnx")
    assert sorted(tmp_path.iterdir()) == paths == [tmp_path / f"model.p{n}.onnx" for n in (3, 6)]
    assert module.training
    graphs = checkpoints.load_onnx_predictor(list_named_files(paths))
    assert [graphs.supports_persons(persons) for persons in (3, 4, 6)] == [True, False, True]
    assert checkpoints.run_predictor(graphs, np.zeros((1, 6, 25, 18, 3), "f4"))[
        0, :, 0, 0, 0
    ].tolist() == [*range(6)]


def build_fixed_persons_module(person_count):
    """Return a module that repeats the last pose, and reshapes to a fixed number of persons."""

    def predict(observed):
        rows = observed.transpose(1, 2).reshape(-1, 25, person_count * 54)
        last = rows[:, -1:].expand(-1, 25, -1)
        return last.reshape(-1, 25, person_count, 18, 3).transpose(1, 2)

    return Wrapped(predict)


def test_separate_exports_for_3_and_6_persons_are_accepted_together(tmp_path):
    [three] = motionboard.export_onnx(
        build_fixed_persons_module(3), tmp_path / "three.onnx", persons=[3]
    )
    [six] = motionboard.export_onnx(Wrapped(lambda x: x + 6), tmp_path / "six.onnx", persons=[6])
    assert not checkpoints.load_onnx_predictor(list_named_files(three)).supports_persons(6)
    graphs = checkpoints.load_onnx_predictor(list_named_files([three, six]))
    for count, expected in (3, 0), (6, 6):
        assert (
            checkpoints.run_predictor(graphs, np.zeros((1, count, 25, 18, 3), "f4")) == expected
        ).all()
    with pytest.raises(motionboard.MotionboardError, match=r"shape \(4, 4, 25, 18, 3\)"):
        motionboard.export_onnx(build_fixed_persons_module(3), tmp_path / "four.onnx", persons=[4])


def test_dynamic_graph_accepts_only_working_person_counts(tmp_path):
    module = Wrapped(lambda x: x.reshape(x.shape[0], -1, 3 * 25 * 54).tanh().reshape(x.shape))
    [path] = motionboard.export_onnx(module, tmp_path / "model.onnx")
    assert [
        n
        for n in range(1, 9)
        if checkpoints.load_onnx_predictor(list_named_files(path)).supports_persons(n)
    ] == [3, 6]

    model = onnx.load(path)
    model.ClearField("metadata_props")
    onnx.save(model, path)
    with pytest.raises(motionboard.Refusal, match="any number of persons, but fails on 4"):
        checkpoints.load_onnx_predictor(list_named_files(path)).run_probe(4)


def test_default_torch_export_with_external_data_loads(tmp_path):
    module = nn.Sequential(nn.Linear(3, 500), nn.Linear(500, 3)).eval()
    observed = build_seeded_windows(3)
    torch.onnx.export(module, (torch.from_numpy(observed),), tmp_path / "model.onnx", verbose=False)
    (tmp_path / "other.onnx.data").touch()
    files = list_named_files((tmp_path / "model.onnx").rename(tmp_path / "Best.ONNX"))
    assert [file.name for file in files] == ["Best.ONNX", "model.onnx.data"]
    expected = module(torch.from_numpy(observed)).detach()
    np.testing.assert_allclose(
        checkpoints.run_predictor(checkpoints.load_onnx_predictor(files), observed),
        expected,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.flatten(-2), r"into \(4, 3, 25, 54\)"),
        (lambda x: (x, x), "into tuple"),
        (lambda x: x[:, :, :10], "Return 25 or 50 future frames"),
        (lambda x: x / 0, "NaN or infinity"),
        (lambda x: x.diff(dim=2)[:, :, -1:].expand(x.shape), "are displacements"),
        (lambda x: x * 1e30, "50 frames hold NaN or infinity"),
        (lambda x: x + torch.rand(1), "another output each time"),
        (lambda x: x - x.mean(), "depends on the other windows"),
        (lambda x: x + torch.compiler.is_exporting(), "1e.03 mm from the module"),
    ],
)
def test_invalid_module_is_rejected_without_writing_files(tmp_path, function, cause):
    with pytest.raises(motionboard.MotionboardError, match=cause):
        motionboard.export_onnx(Wrapped(function), tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


def call_numpy(x):
    return torch.from_numpy(np.unwrap(x.detach().cpu().numpy()))


def branch_on_values(x):
    return x if x.abs().max() > 5 else x + 1


def mix_frames(x, frame_count):
    return torch.einsum("bptjc,tu->bpujc", x, torch.ones(frame_count, 25))


@pytest.mark.parametrize(
    ("function", "source", "fix"),
    [
        (lambda x: x + torch.zeros(3).cuda(), ".cuda()", ".to(observed.device)"),
        # As on a machine with a GPU, the tensor is created and only a later operation fails.
        (lambda x: mix_frames(x.to("meta"), 10), 'x.to("meta")', ".to(observed.device)"),
        (call_numpy, "np.unwrap", "Use torch operations"),
        (branch_on_values, "if x.abs()", "torch.where"),
        (partial(mix_frames, frame_count=10), "einsum", "observed[..., -10:, :, :]"),
        (partial(mix_frames, frame_count=60), "einsum", "prepend 35 copies"),
        (lambda x: x + torch.zeros(22, 3), "zeros(22", "benchmark's 18 joints"),
        (lambda x: x.squeeze()[:, :, :, :, :], "squeeze()", "give `squeeze` an axis"),
        (lambda x: x.permute(0, 2, 1), "permute", "(windows, persons, frames, joints, 3)"),
        (lambda x: x @ torch.from_numpy(np.eye(3)), "np.eye", ".float()"),
        # The exporter records only the lines of `forward` methods.
        (lambda x: x + torch.linalg.svdvals(x)[..., None, :], "self.function", "other torch"),
    ],
)
def test_failure_gives_users_line_and_fix_in_five_lines(tmp_path, capfd, function, source, fix):
    with pytest.raises(motionboard.MotionboardError) as raised:
        motionboard.export_onnx(Wrapped(function), tmp_path / "model.onnx", persons=[3])
    _, location, source_line, _, last_line = str(raised.value).splitlines()
    assert __file__ in location
    assert source in source_line
    assert fix in last_line
    assert (raised.value.__cause__, raised.value.__suppress_context__) == (None, True)
    assert capfd.readouterr() == ("", "")


def test_wrapped_model_over_time_limit_is_written_with_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "Limits", partial(Limits, seconds_per_window=1e-9))
    module, path = nn.DataParallel(Wrapped(lambda x: x + 1)), tmp_path / "model.onnx"
    with pytest.warns(UserWarning, match="averages more than 1e-09 s a window") as warnings:
        assert motionboard.export_onnx(module, path) == [path]
    assert warnings[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "persons", "cause"),
    [
        ("gone/model.onnx", (3,), "model.onnx: there is no directory .*gone"),
        ("model.onnx", (), r"not \(\)"),
        ("model.onnx", (0, 3), r"not \(0, 3\)"),
    ],
)
def test_invalid_argument_is_named_in_error(tmp_path, name, persons, cause):
    with pytest.raises(motionboard.MotionboardError, match=cause):
        motionboard.export_onnx(nn.Identity(), tmp_path / name, persons=persons)
