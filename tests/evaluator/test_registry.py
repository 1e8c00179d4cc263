import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from typer.testing import CliRunner

from motionboard import score
from motionboard.cli import app
from motionboard.evaluator import registry
from motionboard.evaluator.multi_person.presets import MI_MOTION
from motionboard.evaluator.protocol import Metric
from motionboard.evaluator.stochastic import build_stochastic_protocol
from motionboard.evaluator.stochastic.metrics import WINDOW_METRICS, compute_ade
from motionboard.evaluator.stochastic.presets import HUMANEVA


@pytest.fixture
def isolated_registries():
    with (
        patch.dict(registry.PRESETS),
        patch.dict(registry.PROTOCOLS),
        patch.dict(registry.FAMILIES),
        patch.dict(WINDOW_METRICS.entries),
    ):
        yield


def test_registered_preset_and_metric_are_imported_and_scored(
    isolated_registries, humaneva_archive, tmp_path
):
    @WINDOW_METRICS.register(Metric("worst", "Worst", "", "cm", since_version=3))
    def compute_worst_distance_cm(window):
        return 100 * float(window.distances.max())

    protocol = build_stochastic_protocol(
        "brief", "Brief", HUMANEVA.skeleton, rate=60, observed=10, future=20
    )
    registry.register_presets(
        replace(registry.PRESETS["humaneva"], name="brief", protocol=protocol, source="a test file")
    )

    runner = CliRunner(env={"MOTIONBOARD_HOME": str(tmp_path)})
    assert "a test file" in runner.invoke(app, ["import", "--help"]).output
    output = runner.invoke(app, ["import", "brief", str(humaneva_archive), "--name", "new"]).output
    assert "Imported new" in output
    benchmark_directory = tmp_path / "benchmarks" / "new"
    result = score("new", benchmark_directory / "sample.npz", home=tmp_path)

    with np.load(benchmark_directory / "sample.npz") as sample:
        offsets = sample["all"][:, 0] - result.benchmark.scenes["all"].future
    expected = 100 * np.sqrt((offsets**2).sum(axis=(2, 3))).max(axis=1).mean()
    [actual] = (s for s in result.scores if (s["scene"], s["metric"]) == ("all", "worst"))
    assert (actual["value"], actual["unit"]) == (pytest.approx(expected, rel=1e-5), "cm")
    assert protocol.version == 3
    assert "worst@mean" in [column.key for column in protocol.terms[0].columns]


def test_multi_person_preset_is_imported_with_its_own_split(raw_directory, tmp_path):
    number = MI_MOTION.test_numbers["S0"][0]
    preset = replace(MI_MOTION, test_numbers=MI_MOTION.test_numbers | {"S0": (number,)})
    benchmark = preset.import_dataset(raw_directory, tmp_path, "new", sealed=False)
    assert set(benchmark.scenes["park"].recordings) == {f"S0_{number}"}
    with pytest.raises(ValueError, match="expected multi-person"):
        replace(MI_MOTION, protocol=HUMANEVA)


def test_metric_name_cannot_be_registered_twice(isolated_registries):
    with pytest.raises(ValueError, match="ade is already registered"):
        WINDOW_METRICS.register(Metric("ade", "ADE", "", "m"))(compute_ade)


def test_import_command_lists_presets_for_an_unknown_one():
    result = CliRunner().invoke(app, ["import", "h3.6m", ".", "--name", "new"])
    assert result.exit_code == 2
    assert ", ".join([*registry.PRESETS, "custom"]) in result.output


def test_command_line_loads_no_numpy_and_registry_no_scorer_or_importer():
    script = (
        "import sys, motionboard.cli; assert 'numpy' not in sys.modules;"
        "import motionboard.evaluator.registry; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "motionboard.evaluator.stochastic.presets" in modules
    assert [name for name in modules if name.endswith((".scoring", ".importer", ".writer"))] == []
