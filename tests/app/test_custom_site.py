"""Custom benchmarks from the command line to the pages, with ONNX models in the sandbox."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import motionboard
from motionboard.evaluator.baselines import extrapolate_motion
from motionboard.evaluator.benchmark import open_benchmark
from motionboard.evaluator.custom.importer import import_custom
from tests.support.browsers import capture_canvas
from tests.support.custom_datasets import (
    CUSTOM_DOCS_TEXT,
    MULTI_PERSON_TOML,
    SCENES,
    STOCHASTIC_TOML,
    build_duet_recording,
    convert_to_mm_y_up,
    edit_toml,
    write_dataset,
)
from tests.support.exports import compile_latex, fetch_export
from tests.support.predictions import index_scores, predict_each_scene, score_predictions
from tests.support.servers import PASSWORD, create_installation


class DampedVelocity(torch.nn.Module):
    def __init__(self, frames):
        super().__init__()
        self.register_buffer("steps", (0.9 ** torch.arange(1, frames + 1)).cumsum(0)[:, None, None])

    def forward(self, observed):
        last = observed[..., -1:, :, :]
        return last + self.steps * (last - observed[..., -2:-1, :, :])


def run_shell(site, code, directory, token=""):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = site.environment | {"PATH": path, "MOTIONBOARD_TOKEN": token}
    return subprocess.check_output(["sh", "-ec", code], env=environment, cwd=directory, text=True)


@pytest.fixture(scope="module")
def site(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    with create_installation(request, "embedded", directory) as installation:
        write_dataset(directory / "duets")
        example = re.search(r"```sh\n([^`]*duets[^`]*)```", CUSTOM_DOCS_TEXT)[1]
        installation.example_output = run_shell(installation, example, directory)
        import_custom(
            write_dataset(directory / "solos", STOCHASTIC_TOML), installation.home, "solos"
        )
        yield installation.start()
        assert "Traceback" not in installation.log_path.read_text()


def test_documented_example_prints_public_and_private_scores(site):
    duets = open_benchmark(site.home, "duets")
    result = score_predictions(duets, duets.sample_path)
    for partition, suffix in (result, ""), (result.private, r" \(private\)"):
        value = partition.value("gjpe", 200, "hall")
        assert re.search(rf"hall{suffix} +{value:.1f} ", site.example_output)
        assert re.search(rf"horizons{suffix}: {partition.value():.1f} ", site.example_output)
    assert site.example_output.count("gjpe (mm)") == 1
    printed = json.loads(site.run_command("score", "duets", duets.sample_path, "--json").stdout)
    assert index_scores(printed["private"]["scores"]) == pytest.approx(
        index_scores(result.private.scores)
    )


@pytest.mark.parametrize(("name", "heading"), [("duets", "3000"), ("solos", "MMADE")])
@pytest.mark.usefixtures("cached_onnx_tables")
def test_onnx_model_is_scored_and_shown_on_custom_benchmark(site, browser, tmp_path, name, heading):
    benchmark, admin = open_benchmark(site.home, name), site.create_account(admin=True)
    frames = benchmark.protocol.future
    (inputs := tmp_path / "inputs.npz").write_bytes(
        admin.call_api("GET", f"/benchmarks/{name}/inputs").content
    )
    (graph,) = motionboard.export_onnx(
        DampedVelocity(frames), tmp_path / "model.onnx", inputs=inputs
    )
    report = admin.upload_files(benchmark, {graph.name: graph.read_bytes()}, "Damped")
    assert (report["error"], report["verified"]) == (None, True)
    predicted = predict_each_scene(
        benchmark,
        lambda s: extrapolate_motion(
            s.observed, root_damping=0.9, limb_damping=0.9, frames=frames, root=0
        ),
    )
    expected = index_scores(score_predictions(benchmark, predicted).scores)
    actual = index_scores(report["scores"])
    errors = {key: value for key, value in expected.items() if key[1] in ("gjpe", "ade")}
    assert {key: actual[key] for key in errors} == pytest.approx(errors, rel=1e-4)
    references = admin.get_reference_ids(benchmark)
    assert set(references) == {"zero-velocity", "constant-velocity"}
    text = compile_latex(tmp_path, fetch_export(admin, benchmark, format="latex"))
    assert {"Damped", "Yard", heading} <= set(text.split())

    admin.get_analysis(report["id"])
    page_errors = []
    with browser.new_context(base_url=site.url, reduced_motion="reduce") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto("/login")
        page.get_by_label("User name").fill(admin.name)
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_url(lambda url: "login" not in url)
        for path in "", "/plots", "/submit", "/data":
            assert page.goto(f"/benchmarks/{name}{path}").ok
            text = page.locator("main").inner_text()
            assert not re.search(r"(?i)\bpark\b|18 joints|25 frames|dataset=", text), path
        snippet = page.locator("pre", has_text="curl").inner_text()
        page.goto(f"/benchmarks/{name}/compare?id={report['id']}&id={references['zero-velocity']}")
        page.locator("canvas").scroll_into_view_if_needed()
        expect(page.locator("[data-window]")).to_have_count(1)
        assert len(capture_canvas(page)) > 10_000
    assert page_errors == []
    snippet_report = admin.get_report(
        json.loads(run_shell(site, snippet, tmp_path, admin.token))["id"], wait=55
    )
    key, reference = next(iter(errors)), admin.get_report(references["zero-velocity"])
    assert index_scores(snippet_report["scores"])[key] == pytest.approx(
        index_scores(reference["scores"])[key]
    )


def test_latex_export_splits_many_scenes_into_tables(site, tmp_path):
    scenes = {
        f"s_{index}": build_duet_recording(SCENES[index % 2], 1 + index // 2) for index in range(18)
    }
    for name, motion in scenes.items():
        np.save(tmp_path / name, convert_to_mm_y_up(motion))
    table = "\n".join(f'{name} = "{name}"' for name in scenes)
    toml = edit_toml(MULTI_PERSON_TOML, hall=None, yard=None, train=None, private=None, test='"*"')
    (tmp_path / "many.toml").write_text(toml.replace("[scenes]", f"[scenes]\n{table}"))
    source = fetch_export(site.visitor, import_custom(tmp_path, site.home, "many"), format="latex")
    assert [len(columns) for columns in re.findall(r"tabular}{l(r+)", source)] == [30, 30, 30, 5]
    assert re.findall(r"S (\d+)", compile_latex(tmp_path, source)) == [str(n) for n in range(18)]
