"""What the site assumes of Postgres, Redis and a container's CPU quota."""

import os
import shutil
import signal
import subprocess
from contextlib import closing

import pytest
from kombu.exceptions import OperationalError as BrokerError
from redis import ConnectionError as RedisError
from redis import Redis
from sqlalchemy import text

from benchmarks.stack import find_free_port
from motionboard.evaluator.cpu_limits import get_cpu_count
from motionboard.migrations.steps import lock_schema
from motionboard.store.broker.celery_app import create_celery
from motionboard.store.database import DATABASE_OUTAGE_ERRORS, open_engine
from motionboard.store.settings import Settings
from motionboard.worker.processes import spawn
from tests.support.servers import require_installed


@pytest.fixture(scope="module")
def engine(postgres, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    engine = open_engine(Settings(home=home, database_url=postgres.create_database()))
    yield engine
    engine.dispose()


def test_unresponsive_postgres_times_out_and_the_pool_recovers(engine):
    with engine.connect() as connection:
        backend_pid = connection.scalar(text("SELECT pg_backend_pid()"))
        connection.connection.dbapi_connection.response_timeout_s = 0.05
        os.kill(backend_pid, signal.SIGSTOP)
        try:
            with pytest.raises(DATABASE_OUTAGE_ERRORS, match=r"did not respond within 0\.05 s"):
                connection.execute(text("SELECT 1"))
        finally:
            os.kill(backend_pid, signal.SIGCONT)
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT pg_backend_pid()")) != backend_pid


def test_only_migrations_have_no_response_timeout(engine, monkeypatch):
    with lock_schema(engine) as connection:
        monkeypatch.setattr(
            type(connection.connection.dbapi_connection), "response_timeout_s", 0.001
        )
        connection.execute(text("SELECT pg_sleep(0.05)"))
        monkeypatch.undo()
    with engine.connect() as connection:
        assert connection.connection.dbapi_connection.response_timeout_s == 20


def test_no_statement_is_prepared_in_the_server_session(engine):
    with engine.connect() as connection:
        query = text("SELECT count(*) FROM pg_prepared_statements")
        assert [connection.scalar(query) for _ in range(10)] == [0] * 10


@pytest.fixture(scope="module")
def tls_redis(tmp_path_factory):
    """Yield the port of a Redis whose self-signed certificate names localhost, and that file."""
    directory, port = tmp_path_factory.mktemp("redis"), find_free_port()
    request = "req -x509 -newkey ed25519 -nodes -keyout key -out certificate -subj /CN=redis"
    command = [require_installed(shutil.which("openssl"), "OpenSSL"), *request.split()]
    command += ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    options += " --tls-cert-file certificate --tls-key-file key"
    command = [require_installed(shutil.which("redis-server"), "Redis"), *options.split()]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as process:
        try:
            assert any(b"Ready to accept" in line for line in process.stdout)
            yield port, directory / "certificate"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("host", "authority_source", "expected_error"),
    [
        ("localhost", None, "self.signed certificate"),
        ("127.0.0.1", "url", "IP address mismatch"),
        ("127.0.0.1", "environment", "IP address mismatch"),
        ("localhost", "url", None),
        ("localhost", "environment", None),
    ],
)
def test_rediss_verifies_the_certificate_and_host_name(
    tls_redis, tmp_path, monkeypatch, host, authority_source, expected_error
):
    port, certificate = tls_redis
    url = f"rediss://{host}:{port}/0"
    if authority_source == "url":
        url += f"?ssl_ca_certs={certificate}"
    elif authority_source == "environment":
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    celery = create_celery(Settings(home=tmp_path, broker_url=url))

    def ping_through(connect):
        with connect() as connection:
            return connection.ensure_connection(max_retries=0).default_channel.client.ping()

    with closing(Redis.from_url(url)) as doctor_client:
        for ping in (
            lambda: ping_through(celery.connection_for_read),
            lambda: ping_through(celery.connection_for_write),
            doctor_client.ping,
        ):
            if expected_error:
                with pytest.raises((BrokerError, RedisError), match=expected_error):
                    ping()
            else:
                assert ping()


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "12800000 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
        ("0::/", {}, 64),
    ],
)
def test_cpu_count_follows_the_cgroup_quota(
    tmp_path, monkeypatch, membership, files, expected_count
):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    contents = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert get_cpu_count(tmp_path) == expected_count


@pytest.mark.parametrize(("cpu_count", "expected_threads"), [(2, "2"), (64, None)])
def test_cpu_quota_limits_the_threads_of_child_processes(monkeypatch, cpu_count, expected_threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(spawn, "get_cpu_count", lambda: cpu_count)
    monkeypatch.setattr(subprocess, "Popen", lambda _command, env, **_options: env)
    assert spawn.start_child("any").get("OMP_NUM_THREADS") == expected_threads
