"""`motionboard doctor` reports every failure, and nothing else."""

import re
import socket
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from benchmarks.stack import Redis
from motionboard.cli import app, doctor
from motionboard.evaluator.formats.npy import NamedFile
from motionboard.migrations import upgrade_schema
from motionboard.store.accounts import tokens
from motionboard.store.files.submission_files import build_storage_key
from motionboard.store.jobs import queue as job_queue
from motionboard.store.jobs import worker_registry
from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.submissions import service as submission_service
from motionboard.store.tables import get_utc_now
from motionboard.store.validation import Details
from tests.support.damage import zero_block
from tests.support.servers import SiteInstallation


@pytest.fixture
def run_doctor(monkeypatch, tmp_path):
    """Return a function that returns doctor's failures. The slow sandbox check is patched out."""
    monkeypatch.setattr(doctor, "find_confinement_error", lambda _: None)

    def run(*arguments, **settings):
        variables = {f"MOTIONBOARD_{name.upper()}": str(value) for name, value in settings.items()}
        env = {"MOTIONBOARD_HOME": str(tmp_path / "home"), "PATH": ""} | variables
        result = CliRunner().invoke(app, ["doctor", *arguments], env=env)
        failures = dict(re.findall(r"(?m)^FAIL (.+?)  +(.*)", result.stdout))
        assert result.stdout.splitlines()[-1].split()[1] == "gpu"
        assert result.exit_code == bool(failures)
        return failures

    return run


@pytest.fixture
def site(tmp_path, tiny_benchmark, monkeypatch):
    """A site with one queued submission."""
    monkeypatch.setattr(job_queue, "notify_workers", lambda *_: None)
    site = SiteInstallation(tmp_path / "home")
    site.board, owner = (
        site.add_benchmark(tiny_benchmark),
        tokens.authenticate_api_token(site.site, site.create_account().token),
    )
    files = [NamedFile("p.npz", site.board.sample_path)]
    site.entry = submission_service.submit_files(
        site.site, owner, site.board, Details(method="M"), files
    )
    return site


@pytest.fixture
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def test_healthy_site_passes(site):
    worker_registry.register_worker(
        site.site, ["score"], worker_registry.DeviceStatus(device="cpu"), get_utc_now()
    )
    run = site.run_command("doctor")
    assert (run.returncode, run.stderr) == (0, "")
    passed = re.findall(r"(?m)^ok +(\w+)", run.stdout)
    assert {"database", "broker", "storage", "files", "benchmarks", "sandbox"} <= set(passed)


def test_new_site_passes_and_is_not_created(run_doctor, tmp_path):
    assert run_doctor() == {}
    assert not (tmp_path / "home").exists()
    assert "no NVIDIA driver" in run_doctor("--gpu")["gpu"]


def test_missing_workers_files_and_broker_are_reported(site, run_doctor):
    assert "motionboard worker --queue score" in run_doctor().pop("score queue")
    worker_registry.register_worker(
        site.site, ["score"], worker_registry.DeviceStatus(device="cpu"), get_utc_now()
    )
    site.site.storage.delete(key := build_storage_key(site.entry.storage_key, 0))
    site.board.get_download_path().unlink()
    (site.home / "broker.db").write_text("no database" * 100)
    failures = run_doctor()
    assert failures.keys() == {"files", "benchmarks", "broker"}
    assert key in failures["files"]
    assert (
        "holds submissions" in run_doctor(database_url=f"sqlite:///{site.home}/other")["database"]
    )


def test_every_corrupt_benchmark_is_reported(site, run_doctor, tiny_benchmark):
    zero_block(site.board.scenes["street"].file)
    zero_block(site.add_benchmark(tiny_benchmark).get_download_path("train"))
    failure = run_doctor()["benchmarks"]
    assert "SHA-256 of windows/street.npy" in failure
    assert "SHA-256 of train.npz" in failure


def test_unconfined_sandbox_is_reported(run_doctor, monkeypatch):
    monkeypatch.setattr(doctor, "find_confinement_error", lambda _: "Landlock is missing")
    assert "Landlock is missing" in run_doctor()["sandbox"]


def test_reachable_unreachable_and_unresponsive_services_are_reported(
    run_doctor, postgres, s3, closed_port, monkeypatch
):
    with Redis() as redis:
        urls = {"database_url": postgres.create_database(), "storage_url": s3.create_bucket()}
        assert run_doctor(**urls, broker_url=redis.url) == {}
        wrong_password = urls["database_url"].replace("p%40ss%2Fword", "hunter2")
        redis.freeze()
        failures = run_doctor(
            database_url=wrong_password, broker_url=redis.url, storage_url="s3://no"
        )
    assert "password authentication failed" in failures["database"]
    assert "Timeout" in failures["broker"]
    assert "NoSuchBucket" in failures["storage"]

    monkeypatch.setattr(doctor, "_STORAGE_TIMEOUT", timedelta(seconds=0.2))
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_listener:
        monkeypatch.setenv(
            "AWS_ENDPOINT_URL", f"http://127.0.0.1:{unresponsive_listener.getsockname()[1]}"
        )
        failures = run_doctor(
            database_url=f"postgresql://user:hunter2@127.0.0.1:{closed_port}/site",
            broker_url=f"redis://:hunter2@127.0.0.1:{closed_port}",
            storage_url=urls["storage_url"],
        )
    assert failures.keys() == {"database", "broker", "storage"}
    assert all("Check MOTIONBOARD_" in text for text in failures.values())
    assert "hunter2" not in str(failures)


@pytest.mark.parametrize("seconds", [-20, 0, 20])
def test_clock_skew_is_reported(run_doctor, postgres, tmp_path, monkeypatch, seconds):
    url = postgres.create_database()
    upgrade_schema(engine := Site(Settings(home=tmp_path / "home", database_url=url)).engine)
    engine.dispose()
    monkeypatch.setattr(doctor, "get_utc_now", lambda: get_utc_now() + timedelta(seconds=seconds))
    assert list(run_doctor(database_url=url)) == ["clock"] * bool(seconds)


def test_invalid_setting_is_reported(run_doctor):
    assert "MOTIONBOARD_STORAGE_URL" in run_doctor(storage_url="bucket")["settings"]
