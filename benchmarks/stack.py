"""Start Postgres, Redis and Motionboard on loopback, for the benchmarks and the tests."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import httpx2
import psycopg
from sqlalchemy import select

from motionboard.store.settings import Settings
from motionboard.store.site import Site
from motionboard.store.tables import Job

MOTIONBOARD_EXECUTABLE = str(Path(sys.executable).with_name("motionboard"))

_MAX_RESERVED_PORTS = 100
_reserved_sockets: list[socket.socket] = []


def find_free_port() -> int:
    """Return a port that the kernel gives to no other socket while its server starts or restarts.

    The port stays bound without listening, which lets a server bind it with SO_REUSEADDR.
    """
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    _reserved_sockets.append(reserved)
    if len(_reserved_sockets) > _MAX_RESERVED_PORTS:
        _reserved_sockets.pop(0).close()
    return int(reserved.getsockname()[1])


def wait_until(
    condition: Callable[[], Any], timeout_s: float = 60, interval_s: float = 0.02
) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout_s} s")
        time.sleep(interval_s)
    return result


def is_responding(url: str) -> bool:
    try:
        return httpx2.get(url, verify=False).is_success
    except httpx2.TransportError:
        return False


def find_postgres_directory() -> Path | None:
    debian_paths = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    initdb = max(map(str, debian_paths), default=None) or shutil.which("initdb")
    return Path(initdb).resolve().parent if initdb else None


class Postgres:
    """A server that asks for a password, as the Docker image does.

    Without `fsync`, commits survive a crash of the server but not one of the operating system.
    """

    PASSWORD = "p@ss/word"

    def __init__(self, parent_directory: Path | None = None, *, fsync: bool = True) -> None:
        self._fsync = fsync
        self.port = find_free_port()
        self._parent_directory = parent_directory
        self._database_count = 0

    def __enter__(self) -> Self:
        self._temporary_directory = TemporaryDirectory(dir=self._parent_directory)
        self._directory = Path(self._temporary_directory.name)
        (self._directory / "password").write_text(self.PASSWORD)
        # Postgres refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            for path in (self._directory, self._directory / "password"):
                shutil.chown(path, self._user)
        authentication_options = "-U", "motionboard", "--pwfile=password", "--auth=scram-sha-256"
        self._run_program(
            "initdb", *authentication_options, "--encoding=UTF8", "--no-locale", "--no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        if self.is_running():
            self.stop()
        self._temporary_directory.cleanup()

    def start(self) -> None:
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c timezone=Asia/Tokyo -c fsync={self._fsync}"
        self._run_program("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def stop(self, mode: str = "fast") -> None:
        """Stop the server. The `mode` "immediate" simulates a crash."""
        self._run_program("pg_ctl", "stop", "--wait", "-m", mode)

    def is_running(self) -> bool:
        with suppress(subprocess.CalledProcessError):
            self._run_program("pg_ctl", "status")
            return True
        return False

    def create_database(self, template: str = "template1") -> str:
        self._database_count += 1
        server = f"postgresql://motionboard:p%40ss%2Fword@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE site{self._database_count} TEMPLATE {template}")
        return f"{server}/site{self._database_count}"

    def _run_program(self, program: str, *arguments: str) -> None:
        command = [f"{find_postgres_directory()}/{program}", "-D", "data", *arguments]
        subprocess.run(
            command, cwd=self._directory, user=self._user, check=True, capture_output=True
        )


class Redis:
    def __init__(self) -> None:
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def start(self) -> None:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def freeze(self) -> None:
        """Suspend the server, so that it accepts connections but never responds."""
        self._process.send_signal(signal.SIGSTOP)

    def _is_listening(self) -> bool:
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.port)) == 0


class Installation:
    """A home directory, its settings and the Motionboard processes that run on it."""

    def __init__(self, home: Path, **settings: object) -> None:
        self.home = home
        self.settings = {"home": home, **settings}
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_path = home.with_name(f"{home.name}.log")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MOTIONBOARD_")}
        variables = {
            f"MOTIONBOARD_{name.upper()}": str(value) for name, value in self.settings.items()
        }
        self.environment = inherited | variables
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        for process in self._processes:
            kill_process_group(process)

    def spawn_process(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        with self.log_path.open("ab") as log:
            process = subprocess.Popen(
                command,
                env=self.environment,
                cwd=self.home.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def start_server(self, *arguments: str, command: str = "serve") -> subprocess.Popen[bytes]:
        process = self.spawn_process(
            [MOTIONBOARD_EXECUTABLE, command, "--port", str(self.port), *arguments]
        )
        wait_until(lambda: process.poll() is not None or is_responding(f"{self.url}/healthz"), 60)
        if process.poll() is not None:
            raise RuntimeError(self.log_path.read_text())
        return process

    def start_worker(self, *arguments: str) -> subprocess.Popen[bytes]:
        return self.spawn_process([MOTIONBOARD_EXECUTABLE, "worker", *arguments])

    def create_admin(self) -> str:
        """Add the admin `bench`, and return its API token."""
        return self.run_command("user", "add", "bench", "--admin").stdout.split()[-1]

    def wait_until_idle(self) -> None:
        """Block until the job table is empty."""
        site = Site(Settings.model_validate(self.settings))
        with site.open_read_session() as session:
            wait_until(lambda: session.scalar(select(Job.id).limit(1)) is None, 300)
        site.engine.dispose()

    def run_command(
        self, *arguments: object, token: str = "", stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [MOTIONBOARD_EXECUTABLE, *map(str, arguments)],
            env=self.environment | {"MOTIONBOARD_TOKEN": token},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=300,
        )


def kill_process_group(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that has only just been forked does not lead its group yet.
        process.kill()
    process.wait()


@contextmanager
def start_postgres_and_redis(*, fsync: bool = True) -> Iterator[dict[str, str]]:
    """Start new servers, and yield the settings of an installation that uses them."""
    if not (find_postgres_directory() and shutil.which("redis-server")):
        raise SystemExit("The benchmarks start Postgres and Redis, so both must be installed.")
    with Postgres(fsync=fsync) as postgres, Redis() as redis:
        yield {"database_url": postgres.create_database(), "broker_url": redis.url}
