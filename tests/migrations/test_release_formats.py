"""A home, a backup and weights that release df9e698 wrote give the results that it recorded."""

import hashlib
import io
import json
import shutil
import tarfile
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import pytest

import motionboard
from benchmarks.stack import Installation
from tests.support.forked_commands import ForkingInstallation
from tests.support.servers import run_in_process

ARCHIVE_PATH = Path(__file__).parents[1] / "releases" / "df9e698" / "fixtures.tar.xz"
# These may be reworded, so only their presence is compared.
MESSAGE_FIELDS = {"error", "rescoring_error", "why_no_interval", "data_label", "ranking"}
# Scores and metric descriptions are matched by these fields, since columns may be added.
COLUMN_KEYS = [{"scene", "metric", "horizon_ms"}, {"name", "better"}]


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def recorded(release_directory):
    """The release's responses, with the changes that CHANGELOG.md announces."""
    content = json.loads((release_directory / "expected.json").read_text())
    for record in content["responses"]:
        report = record.get("json")
        if record["account"] is None and report and report.get("anonymous"):
            # Another account no longer sees the sizes and hashes of an anonymous entry's files.
            report["provenance"]["file_hash"] = None
            for file in report["files"]:
                file.update(size=None, sha256=None)
    return content


def flatten_json(value, path=""):
    """Yield (path, scalar) for each leaf of `value`, and the length of each ordered list."""
    if isinstance(value, dict):
        if "better" in value:
            value = {key: value[key] for key in value.keys() - {"title", "description"}}
        for key, item in value.items():
            yield from flatten_json(bool(item) if key in MESSAGE_FIELDS else item, f"{path}.{key}")
    elif isinstance(value, list):
        fields = value[0].keys() if value and isinstance(value[0], dict) else set()
        if keys := next((sorted(keys) for keys in COLUMN_KEYS if keys <= fields), None):
            for item in value:
                yield from flatten_json(item, f"{path}{[item[key] for key in keys]}")
        else:
            yield f"{path}.length", len(value)
            for index, item in enumerate(value):
                yield from flatten_json(item, f"{path}[{index}]")
    else:
        yield path, value


def find_differences(actual, expected, tolerance=1e-9):
    """Describe each leaf of `expected` that is missing from `actual` or differs from it."""
    if actual == expected:
        return []
    leaves = dict(flatten_json(actual))
    return [
        f"{path} is {actual_value!r}, expected {value!r}"
        for path, value in flatten_json(expected)
        if (actual_value := leaves.get(path, "missing")) != value
        and not (
            isinstance(value, float) and actual_value == pytest.approx(value, tolerance, tolerance)
        )
    ]


def read_body(response, record):
    """Return `response` in the form in which `record` stores the release's response."""
    if not response.is_success:
        return {}
    if "json" in record:
        return {"json": response.json()}
    if "arrays" in record:
        arrays = np.load(io.BytesIO(response.content)).items()
        return {"arrays": {k: hashlib.sha256(v.tobytes()).hexdigest() for k, v in arrays}}
    return {"sha256": hashlib.sha256(response.content).hexdigest()}


def create_client(installation):
    return httpx2.Client(base_url=f"{installation.url}/api/v1", verify=False, timeout=90)


def get_headers(recorded, account):
    return {"Authorization": f"Bearer {recorded['tokens'][account]}"} if account else {}


def assert_same_responses(client, recorded, records, ignored_field=None):
    assert records
    differences = []
    for record in records:
        response = client.get(record["path"], headers=get_headers(recorded, record["account"]))
        actual = {"status_code": response.status_code} | read_body(response, record)
        expected = {key: record[key] for key in record.keys() - {"account", "path"}}
        request = f"GET {record['path']} as {record['account']}"
        mismatches = [
            d for d in find_differences(actual, expected) if f".{ignored_field} is" not in d
        ]
        differences += [f"{request}: {text}" for text in mismatches[:3]]
    assert not differences, "\n".join(differences)


def assert_same_logins(url, recorded):
    with httpx2.Client(base_url=url, verify=False) as browser:
        assert browser.get("/account").status_code != 200
        cookie = {"Cookie": f"motionboard_login={recorded['cookie']}"}
        assert "Second token" in browser.get("/account", headers=cookie).text
        browser.post("/login", data={"username": "leader", "password": recorded["password"]})
        assert "Second token" in browser.get("/account").text


def test_home_migrates_and_finishes_pending_work(release_directory, recorded, tmp_path):
    home = shutil.copytree(release_directory / "home", tmp_path / "home", copy_function=shutil.copy)
    # An upload expires 24 hours after the modification time of its directory.
    (home / "uploads" / recorded["upload"]["id"]).touch()
    with ForkingInstallation(home) as installation, create_client(installation) as client:
        installation.start_server("--no-worker")
        assert_same_responses(client, recorded, recorded["responses"])
        assert_same_logins(installation.url, recorded)

        headers, path = get_headers(recorded, "leader"), f"/uploads/{recorded['upload']['id']}"
        upload = client.get(path, headers=headers).json()
        assert not find_differences(upload, recorded["upload"])
        client.put(
            f"{path}/files/0?offset={upload['files'][0]['received']}",
            content=(release_directory / "upload.remainder").read_bytes(),
            headers=headers,
        ).raise_for_status()
        client.post(f"{path}/complete", headers=headers).raise_for_status()
        installation.start_worker()
        installation.wait_until_idle()
        for report in (recorded["queued"], recorded["resumed"]):
            expected = {key: report[key] for key in ("status", "method", "team", "files", "scores")}
            actual = client.get(f"/submissions/{report['id']}", headers=headers).json()
            assert not find_differences(actual, expected, tolerance=1e-5)

        # The jobs that a migration queues may add columns to a stored result, and so raise its
        # protocol_version, but must not change anything else.
        finished = [
            record
            for record in recorded["responses"]
            if record["path"].startswith(("/results/", "/submissions/", "/benchmarks/unsealed"))
            and record["path"].split("?")[0].split("/")[2] != str(recorded["queued"]["id"])
        ]
        assert_same_responses(client, recorded, finished, ignored_field="protocol_version")
        assert "Traceback" not in installation.log_path.read_text()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_backup_restores(request, release_directory, recorded, tmp_path, database):
    settings = {}
    if database == "postgres":
        settings["database_url"] = request.getfixturevalue("postgres").create_database()
    installation = ForkingInstallation(tmp_path / "home", **settings)
    result = run_in_process(installation, "restore", release_directory / "backup.zip")
    assert result.returncode == 0, result.stderr
    with installation, create_client(installation) as client:
        installation.start_server("--no-worker")
        assert_same_responses(client, recorded, recorded["responses"])
        assert_same_logins(installation.url, recorded)


@pytest.mark.parametrize(("model", "name"), [("tandem", "sealed"), ("stars", "stochastic")])
@pytest.mark.usefixtures("forked_children")
def test_weights_give_same_predictions(release_directory, tmp_path, model, name):
    files = release_directory / f"{model}.safetensors", release_directory / f"{name}.inputs.npz"
    options = "--device=cpu", "-o", tmp_path / "predictions.npz"
    result = run_in_process(Installation(tmp_path / "home"), "predict", *files, *options)
    assert result.returncode == 0, result.stderr
    actual = np.load(tmp_path / "predictions.npz")
    expected = dict(np.load(release_directory / f"{model}.expected.npz"))
    assert expected.keys() == {key for key in actual if not key.endswith(".ids")}
    for scene, coordinates in expected.items():
        np.testing.assert_allclose(actual[scene].ravel()[::97], coordinates, rtol=0, atol=1e-4)


def test_library_reads_the_benchmarks_and_leaves_them_unchanged(release_directory, tmp_path):
    shutil.copytree(release_directory / "home" / "benchmarks", tmp_path / "benchmarks")
    manifests = sorted(tmp_path.glob("benchmarks/*/benchmark.json"))
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("benchmarks/**/*")}
    assert len(manifests) == 3
    for path in manifests:
        name, manifest = path.parent.name, json.loads(path.read_bytes())
        dataset = motionboard.load_dataset(name, home=tmp_path)
        assert len(dataset) == manifest["window_counts"]["train"]
        frames = [-1] * dataset.protocol.step
        result = motionboard.evaluate(
            name, partial(np.take, indices=frames, axis=-3), home=tmp_path
        )
        assert result.benchmark.data_hash == manifest["data_hash"]
        assert result.value(dataset.protocol.ranking.metric.name) > 0
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.glob("benchmarks/**/*")}
