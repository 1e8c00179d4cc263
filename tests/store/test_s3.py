"""A web process, a worker and a command line with a home each, and a bucket between them."""

import hashlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import select

from benchmarks.stack import wait_until
from motionboard.evaluator.benchmark import get_benchmark_directory, list_benchmark_names
from motionboard.evaluator.errors import NotFound
from motionboard.store.accounts import users
from motionboard.store.boards.service import load_benchmark
from motionboard.store.errors import InvalidInput
from motionboard.store.evaluations.baselines import ensure_baseline_entries
from motionboard.store.files import benchmark_sync
from motionboard.store.files.submission_files import build_storage_key
from motionboard.store.maintenance import account_deletion
from motionboard.store.maintenance.backup import write_backup
from motionboard.store.maintenance.retention import Retention
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.storage.base import ChecksumMismatch, StorageUnavailable
from motionboard.store.storage.s3 import S3Storage, get_region_config
from motionboard.store.tables import PENDING, Evaluation, Job, Run, Submission
from motionboard.worker.training.process import get_state_path
from motionboard.worker.training.run_directory import RunDirectory
from tests.support import checkpoints
from tests.support.forked_commands import ForkingInstallation
from tests.support.predictions import (
    predict_damped,
    predict_each_scene,
    predict_zero_velocity,
    score_predictions,
)
from tests.support.servers import create_installation

MODEL = "socialtgcn.paper-no-social"
TIMEOUT = timedelta(seconds=30)


@pytest.fixture(scope="module")
def web(request, s3, tmp_path_factory, tiny_benchmark, tiny_directory):
    directory = tmp_path_factory.mktemp("machines")
    with create_installation(request, "postgres", directory, storage_url=s3.create_bucket()) as web:
        shell, worker = (
            ForkingInstallation(**web.settings | {"home": directory / n}) for n in ("a", "b")
        )
        web.start_server()
        imported = shell.run_command(
            "import", "mi-motion", tiny_directory, "--name", tiny_benchmark.name, "--no-sealed"
        )
        assert imported.returncode == 0, imported.stderr
        with worker:
            worker.start_worker()
            yield web
        for machine in web, worker:
            assert "Traceback" not in machine.log_path.read_text()
            assert not {"submissions", "motion"} & {path.name for path in machine.home.iterdir()}


def list_stored_keys(web, submission_id):
    with web.site.open_read_session() as session:
        storage_key = session.get_one(Submission, submission_id).storage_key
    return [key for key, _ in web.site.storage.list_files(build_storage_key(storage_key))]


def assert_scored_as(report, benchmark, predictions):
    expected = [score["value"] for score in score_predictions(benchmark, predictions).scores]
    assert [score["value"] for score in report["scores"]] == pytest.approx(expected, rel=1e-4)


def send_parts(account, benchmark):
    content = benchmark.sample_path.read_bytes()
    request = {"method": "Parts", "files": [{"name": "p.npz", "size": len(content)}]}
    upload = account.call_api("POST", f"/benchmarks/{benchmark.name}/uploads", json=request).json()
    for offset, part in (0, content[:1000]), (1000, content[1000:]):
        account.call_api("PUT", f"/uploads/{upload['id']}/files/0?offset={offset}", content=part)
    return f"/uploads/{upload['id']}/complete"


def test_predictions_are_scored_analysed_and_shown(web, tiny_benchmark):
    admin = web.create_account(admin=True)
    report = admin.submit_predictions(tiny_benchmark)
    assert_scored_as(report, tiny_benchmark, predict_each_scene(tiny_benchmark, predict_damped))
    assert admin.get_analysis(report["id"])["status"] == "done"
    window = admin.call_api("GET", f"/benchmarks/tiny/windows/park/1?id={report['id']}")
    assert window.status_code == 200
    assert (
        admin.call_api("GET", "/benchmarks/tiny/inputs").content
        == tiny_benchmark.get_download_path().read_bytes()
    )


def test_checkpoint_is_scored(web, tiny_benchmark):
    report = web.create_account().upload_files(
        tiny_benchmark, {"still.onnx": checkpoints.build_zero_velocity_graph()}
    )
    assert report["verified"]
    assert_scored_as(
        report, tiny_benchmark, predict_each_scene(tiny_benchmark, predict_zero_velocity)
    )


@pytest.mark.usefixtures("forked_children")
def test_run_is_trained_and_its_weights_are_downloadable(web, tiny_benchmark):
    admin = web.create_account(admin=True)
    request = {"model": MODEL, "seeds": [10], "settings": {"batch_size": 2, "epochs": 1}}
    path = f"/runs/{admin.call_api('POST', '/benchmarks/tiny/runs', json=request).json()['id']}"
    wait_until(lambda: admin.call_api("GET", path).json()["status"] not in PENDING, 120, 0.2)
    run = admin.call_api("GET", path).json()
    assert admin.get_reference_ids(tiny_benchmark)[MODEL] == run["submission_id"]
    weights = admin.call_api("GET", f"/runs/{run['id']}/weights").content
    [file] = admin.get_report(run["submission_id"])["files"]
    assert hashlib.sha256(weights).hexdigest() == file["sha256"]
    assert not [key for key, _ in web.site.storage.list_files("submissions/") if ".resume" in key]


def test_run_state_is_restored_in_another_home(web, tmp_path):
    run = Run(id=0, storage_key="moving", model=MODEL, seeds=[1, 2])
    with RunDirectory(web.site, run) as first, first.store_state_periodically():
        get_state_path(first.weights[1]).write_bytes(b"after an epoch")
    other_site = Site(Settings(**web.settings | {"home": tmp_path}))
    with RunDirectory(other_site, run) as second:
        second.fetch_state(lambda: None)
        assert get_state_path(second.weights[1]).read_bytes() == b"after an epoch"
        assert not get_state_path(second.weights[2]).exists()
    other_site.engine.dispose()
    web.site.storage.delete(build_storage_key(run.storage_key))


def test_outage_loses_no_upload_and_uses_no_quota(web, tiny_benchmark, s3):
    owner = web.create_account()
    completion_path = send_parts(owner, tiny_benchmark)
    quota = owner.call_api("GET", "/benchmarks/tiny/quota").json()
    with s3.simulate_failure("403 Forbidden"):
        assert owner.post_predictions(tiny_benchmark).status_code == 503
        assert owner.call_api("POST", completion_path).status_code == 503
        assert owner.get_leaderboard(tiny_benchmark)["entries"]
    assert owner.call_api("GET", "/submissions").json() == []
    assert owner.call_api("GET", "/benchmarks/tiny/quota").json() == quota
    report = owner.get_report(owner.call_api("POST", completion_path).json()["id"], wait=55)
    assert_scored_as(report, tiny_benchmark, tiny_benchmark.sample_path)


def test_hanging_bucket_leaves_threads_for_leaderboards(web, tiny_benchmark, s3):
    admin = web.create_account(admin=True)
    window = f"/benchmarks/tiny/windows/park/1?id={admin.submit_predictions(tiny_benchmark)['id']}"
    web.wait_until_idle()
    with ThreadPoolExecutor(45) as pool, s3.simulate_hang():
        futures = [pool.submit(admin.call_api, "GET", window) for _ in range(45)]
        wait_until(lambda: sum(future.done() for future in futures) >= 25)
        assert admin.get_leaderboard(tiny_benchmark)["entries"]
    assert {future.result().status_code for future in futures} == {200, 503}


def test_worker_holds_its_lease_during_an_outage(web, tiny_benchmark, s3):
    admin = web.create_account(admin=True)
    submission_id = admin.submit_predictions(tiny_benchmark)["id"]
    web.wait_until_idle()
    with s3.simulate_failure("404 Not Found"), web.site.open_read_session() as session:
        assert admin.call_api("POST", f"/submissions/{submission_id}/rescore").is_success
        lease_token = wait_until(lambda: session.scalar(select(Job.lease_token)))
        first = wait_until(lambda: session.scalar(select(Job.heartbeat_at)))
        wait_until(lambda: session.scalar(select(Job.heartbeat_at)) > first)
        assert session.execute(select(Job.lease_token, Job.attempts)).all() == [(lease_token, 1)]
    web.wait_until_idle()
    with web.site.open_read_session() as session:
        assert session.get_one(Submission, submission_id).rescoring_error is None
        evaluation_ids = select(Evaluation.id).where(Evaluation.submission_id == submission_id)
        assert len(session.scalars(evaluation_ids).all()) == 2


def test_refused_and_expired_files_are_deleted_from_the_bucket(web, tiny_benchmark):
    admin = web.create_account(admin=True)
    refused = admin.submit_predictions(
        tiny_benchmark,
        predict_each_scene(tiny_benchmark, lambda scene: predict_damped(scene) * float("nan")),
    )
    assert refused["status"] == "failed"
    wait_until(lambda: not list_stored_keys(web, refused["id"]))

    report = admin.submit_predictions(tiny_benchmark)
    web.wait_until_idle()
    assert list_stored_keys(web, report["id"])
    expiring_site = Site(Settings(**web.settings, large_file_days=0, large_file_mb=0.001))
    Retention(expiring_site).delete_expired_files()
    expiring_site.engine.dispose()
    assert not list_stored_keys(web, report["id"])
    assert admin.get_report(report["id"])["scores"] == report["scores"]
    response = admin.call_api("POST", f"/submissions/{report['id']}/rescore")
    assert (response.status_code, "files are deleted" in response.text) == (409, True)


def test_account_deletion_during_an_outage_deletes_files_later(web, tiny_benchmark, s3, tmp_path):
    owner = web.create_account()
    submission_id = owner.submit_predictions(tiny_benchmark)["id"]
    web.wait_until_idle()

    def list_remaining_files():
        return list_stored_keys(web, submission_id) + list(
            web.site.storage.list_files(f"motion/{submission_id}/")
        )

    assert len(list_remaining_files()) == 1 + len(tiny_benchmark.scenes)
    with s3.simulate_failure("403 Forbidden"):
        account_deletion.delete_user(web.site, users.get_user(web.site, owner.name), actor=None)
    wait_until(lambda: not list_remaining_files())
    assert write_backup(web.site, tmp_path / "site.zip").problems == []


def test_commands_work_in_an_empty_home(web, tiny_benchmark, raw_directory, tmp_path):
    fresh = ForkingInstallation(**web.settings | {"home": tmp_path / "home"})
    other_data = fresh.run_command(
        "import", "mi-motion", raw_directory, "--name", tiny_benchmark.name
    )
    assert (other_data.returncode, "--name" in other_data.stderr) == (1, True)
    fresh.run_command("inputs", tiny_benchmark.name, "-o", tmp_path / "inputs.npz")
    assert (tmp_path / "inputs.npz").read_bytes() == tiny_benchmark.get_download_path().read_bytes()


def test_benchmark_copy_is_removed_only_after_deletion_from_the_bucket(
    s3, tiny_benchmark, tmp_path
):
    url = s3.create_bucket()
    publisher, other_site = (Site(Settings(home=tmp_path / name, storage_url=url)) for name in "ab")
    shutil.copytree(tiny_benchmark.directory, get_benchmark_directory(publisher.home, "tiny"))
    benchmark_sync.publish_benchmark(publisher, "tiny")
    benchmark_sync.sync_all_benchmarks(other_site)
    with s3.simulate_failure("404 Not Found"), pytest.raises(StorageUnavailable):
        benchmark_sync.sync_benchmark(other_site, "tiny")
    assert list_benchmark_names(other_site.home) == ["tiny"]
    publisher.storage.delete("benchmarks/tiny/")
    benchmark_sync.sync_all_benchmarks(other_site)
    assert list_benchmark_names(other_site.home) == []


def test_multipart_file_is_verified_on_read(s3, tmp_path):
    bucket, content = S3Storage(s3.create_bucket(), Path(), TIMEOUT), bytes(range(251)) * 40_000
    (file := tmp_path / "file").write_bytes(content)
    bucket.put("a/whole", file)
    assert b"".join(bucket.read_blocks("a/whole")) == content
    assert bucket.read("a/whole", 9_000_000, 5) == content[9_000_000:9_000_005]
    file.write_bytes(b"changed")
    bucket.put("a/corrupt", file, hashlib.sha256(b"as sent").hexdigest())
    with pytest.raises(ChecksumMismatch):
        list(bucket.read_blocks("a/corrupt"))
    with pytest.raises(FileNotFoundError):
        bucket.read("a/absent", 0, 1)


def test_upload_timeout_scales_with_size(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("motionboard.store.storage.s3._MIN_UPLOAD_BYTES_PER_TIMEOUT", 1000)
    url, respond = s3.create_bucket(), s3._moto
    monkeypatch.setattr(s3, "_moto", lambda *request: time.sleep(0.2) or respond(*request))
    bucket, path = S3Storage(url, Path(), timedelta(seconds=0.1)), tmp_path / "file"
    path.write_bytes(bytes(300_000))
    bucket.put("large", path)
    path.write_bytes(bytes(1000))
    with pytest.raises(StorageUnavailable):
        bucket.put("small", path)


@pytest.mark.parametrize(("code", "expected_counts"), [("SlowDown", [11, 22]), ("Down", [11, 12])])
def test_throttling_is_always_retried_and_an_outage_once(s3, monkeypatch, code, expected_counts):
    monkeypatch.setattr("motionboard.store.storage.s3._INITIAL_BACKOFF", timedelta(milliseconds=1))
    bucket, requests = S3Storage(s3.create_bucket(), Path(), TIMEOUT), []

    def reject(request, respond):
        # The processes of the `web` fixture may be polling the same server.
        if request["PATH_INFO"].endswith("/key"):
            requests.append(request)
        respond("503 Service Unavailable", [])
        return [f"<Error><Code>{code}</Code></Error>".encode()]

    monkeypatch.setattr(s3, "_moto", reject)
    for expected_count in expected_counts:
        with pytest.raises(StorageUnavailable):
            bucket.read("key", 0, 1)
        assert len(requests) == expected_count


def test_region_is_parsed_from_an_amazon_endpoint(s3, monkeypatch):
    for host, expected_region in {
        "s3.eu-central-1.amazonaws.com": "eu-central-1",
        "s3-eu-west-1.amazonaws.com": "eu-west-1",
        "s3.dualstack.ap-southeast-2.amazonaws.com": "ap-southeast-2",
        "s3-fips.us-gov-west-1.amazonaws.com": "us-gov-west-1",
        "s3.cn-north-1.amazonaws.com.cn": "cn-north-1",
        "s3.amazonaws.com": None,
        "s3.example.org": None,
    }.items():
        assert get_region_config(f"https://{host}").get("region") == expected_region
    # The path makes the loopback endpoint name a region, which the signature must then use.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3.url}/s3.eu-west-2.amazonaws.com")
    signatures = []

    def record_signature(request, respond):
        if request["PATH_INFO"].endswith("/key"):
            signatures.append(request["HTTP_AUTHORIZATION"])
        respond("403 Forbidden", [])
        return []

    monkeypatch.setattr(s3, "_moto", record_signature)
    for expected_region in "eu-west-2", "chosen":
        with pytest.raises(StorageUnavailable):
            S3Storage("s3://bucket", Path(), TIMEOUT).read("key", 0, 1)
        assert f"/{expected_region}/s3/" in signatures.pop()
        monkeypatch.setenv("AWS_REGION", "chosen")


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"])
def test_client_requires_explicit_credentials_and_endpoint(s3, monkeypatch, name):
    monkeypatch.setattr("motionboard.store.storage.s3.S3Store", None)
    monkeypatch.delenv(name)
    with pytest.raises(InvalidInput, match=name):
        S3Storage("s3://bucket", Path(), TIMEOUT)


def test_site_refuses_a_storage_url_that_contradicts_its_home(s3, tmp_path):
    Site(Settings(home=tmp_path / "a", storage_url=s3.create_bucket()))
    with pytest.raises(InvalidInput, match="MOTIONBOARD_STORAGE_URL is not set"):
        Site(Settings(home=tmp_path / "a"))
    (tmp_path / "b/submissions/entry").mkdir(parents=True)
    with pytest.raises(InvalidInput, match="the bucket would hide"):
        Site(Settings(home=tmp_path / "b", storage_url=s3.create_bucket()))


def test_deleted_benchmark_leaves_the_bucket_and_other_homes(web, tiny_benchmark, tmp_path):
    name = web.add_benchmark(tiny_benchmark).name
    benchmark_sync.publish_benchmark(web.site, name)
    other_site = Site(Settings(**dict(web.site.settings) | {"home": tmp_path}))
    copy = load_benchmark(other_site, name)
    admin = web.create_account(admin=True)
    ensure_baseline_entries(other_site, copy)
    response = admin.call_api("DELETE", f"/benchmarks/{name}", params={"confirm": name})
    assert response.status_code == 204
    assert not list(web.site.storage.list_files(f"benchmarks/{name}/"))
    with pytest.raises(NotFound, match="has been deleted"):
        ensure_baseline_entries(other_site, copy)
    assert name not in list_benchmark_names(tmp_path) + list_benchmark_names(web.home)
    other_site.engine.dispose()
