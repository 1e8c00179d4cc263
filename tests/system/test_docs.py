"""The docs cover every setting, metric, route and command, and their examples run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from motionboard import cli
from motionboard.evaluator.benchmark import get_benchmark_directory
from motionboard.evaluator.multi_person import MULTI_PERSON
from motionboard.evaluator.registry import PRESETS
from motionboard.evaluator.stochastic.presets import H36M
from motionboard.models.registry import MODELS
from motionboard.models.settings import SETTINGS
from motionboard.store.settings import Settings
from tests.support.documentation import list_undocumented, read_docs


def test_settings_metrics_and_models_are_documented():
    settings = [f"`MOTIONBOARD_{name.upper()}`" for name in Settings.model_fields]
    assert (
        list_undocumented(settings, read_docs("hosting", "storage", "accounts", "operating")) == []
    )
    assert (
        list_undocumented([f"`{m.name}`" for m in MULTI_PERSON.metrics], read_docs("protocol"))
        == []
    )
    assert (
        list_undocumented(
            [f"`{m.name}`" for m in MULTI_PERSON.plausibility], read_docs("comparing")
        )
        == []
    )
    names = [f"`{metric.name}`" for metric in H36M.metrics + H36M.plausibility]
    assert list_undocumented(names, read_docs("stochastic")) == []
    speeds = PRESETS["h36m"].published_speeds_mm.items()
    assert (
        list_undocumented([f"{name} {mm:.4f}" for name, mm in speeds], read_docs("stochastic"))
        == []
    )
    assert (
        list_undocumented(
            [f"`{name}`" for name in (*MODELS, *SETTINGS)],
            read_docs("models", "tandem", "stochastic-models"),
        )
        == []
    )


def test_commands_and_options_are_documented():
    def list_names(command, path):
        yield path
        options = (option for option in command.params if not getattr(option, "hidden", False))
        yield from (option.opts[-1] for option in options if option.opts[-1][0] == "-")
        for name, subcommand in getattr(command, "commands", {}).items():
            yield from list_names(subcommand, f"{path} {name}")

    text = read_docs(
        "hosting",
        "submitting",
        "checkpoints",
        "code",
        "models",
        "stochastic",
        "storage",
        "accounts",
        "custom",
        "comparing",
        "challenges",
        "operating",
        "library",
    )
    assert list_undocumented(list_names(get_command(cli.app), "motionboard"), text) == ["--version"]


def test_documented_routes_match_the_schema(server):
    paths = server.visitor.call_api("GET", "/openapi.json").json()["paths"]
    routes = {
        f"{method.upper()} {path.removeprefix('/api/v1')}"
        for path in paths
        for method in paths[path]
    }
    assert set(
        re.findall(r"`([A-Z]+ /\S+)`", read_docs("rest", "accounts", "operating"))
    ) == routes - {"GET /healthz"}


@pytest.mark.parametrize("stopped_site", ["embedded"], indirect=True)
def test_documented_examples_run(stopped_site, synthetic_benchmark, tmp_path):
    stopped_site.add_benchmark(synthetic_benchmark).directory.rename(
        get_benchmark_directory(stopped_site.home, "demo")
    )
    admin = stopped_site.start().create_account(admin=True)
    environment = stopped_site.environment | {"MOTIONBOARD_TOKEN": admin.token}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    text = read_docs("submitting", "checkpoints", "comparing")
    for language, command in ("python", [sys.executable, "-c"]), ("sh", ["sh", "-ec"]):
        code = "".join(re.findall(f"(?s)```{language}\n(.*?)```", text))
        code = re.sub("export .*", "", code).replace("http://127.0.0.1:8000", stopped_site.url)
        subprocess.run([*command, code], env=environment, cwd=tmp_path, check=True)
    assert [
        submission["status"] for submission in admin.call_api("GET", "/submissions").json()
    ] == ["done"] * 3
