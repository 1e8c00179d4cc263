"""The site under test and its fault injectors."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import redis

from benchmarks.stack import (
    MOTIONBOARD_EXECUTABLE,
    Installation,
    Postgres,
    Redis,
    find_free_port,
    kill_process_group,
)

_OUTAGE_S = 2
_DISK_FULL_S = 8
_STARTUP_S = 15


class Service:
    """A process that is started again when it ends, as by systemd or Docker."""

    def __init__(self, site: Installation, *arguments: str) -> None:
        self._site, self._command = site, [MOTIONBOARD_EXECUTABLE, *arguments]
        self.process: subprocess.Popen[bytes] | None = None
        self.unexplained_exits = 0
        self._was_signalled, self._started_at = True, 0.0

    def ensure_running(self) -> None:
        if self.process is None or self.process.poll() is not None:
            # A process that cannot reach the database at start-up is expected to exit.
            was_running = time.monotonic() - self._started_at > _STARTUP_S
            self.unexplained_exits += was_running and not self._was_signalled
            self._started_at = time.monotonic()
            self.process, self._was_signalled = self._site.spawn_process(self._command), False

    def kill(self) -> None:
        if self.process:
            self._was_signalled = True
            kill_process_group(self.process)

    def terminate(self) -> None:
        if process := self.process:
            self._was_signalled = True
            process.send_signal(signal.SIGTERM)
            process.wait(60)

    def kill_scorer(self, worker: str, attempt: int) -> None:
        """Kill the process that runs `attempt`: `worker` for the first, and then its child."""
        if self.process and worker.endswith(f":{self.process.pid}"):
            if attempt == 1:
                self.kill()
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children():
                    child.kill()


class Cluster:
    """Two web processes and two workers. Their files share a disk with Postgres."""

    def __init__(self, site: Installation, postgres: Postgres, broker: Redis, seed: int) -> None:
        self.site, self._postgres, self._broker = site, postgres, broker
        self._random = random.Random(seed)
        ports = find_free_port(), find_free_port()
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self.web_servers = [
            Service(site, "serve", "--no-worker", f"--port={port}") for port in ports
        ]
        self.workers = [Service(site, "worker", "--queue=score") for _ in range(2)]

    @contextmanager
    def supervise_services(self, services: list[Service]) -> Iterator[None]:
        stop_event = threading.Event()

        def restart_services() -> None:
            while not stop_event.wait(0.2):
                for service in services:
                    service.ensure_running()

        thread = threading.Thread(target=restart_services)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def build_fault_injectors(self, *, with_disk: bool) -> dict[str, Callable[[], object]]:
        choose = self._random.choice
        faults: dict[str, Callable[[], object]] = {
            "a web process killed": lambda: choose(self.web_servers).kill(),
            "a worker killed": lambda: choose(self.workers).kill(),
            "Redis flushed": self._flush_redis,
            "Postgres restarted": lambda: self._restart_postgres("fast"),
            "Redis killed": self._restart_redis,
            "every process killed": self._kill_all,
            "Postgres crashed": lambda: self._restart_postgres("immediate"),
            "a worker stopped": lambda: choose(self.workers).terminate(),
            "a web process stopped": lambda: choose(self.web_servers).terminate(),
        }
        return faults | ({"the disk filled": self._fill_disk} if with_disk else {})

    def _kill_all(self) -> None:
        for service in self.web_servers + self.workers:
            service.kill()

    def _flush_redis(self) -> None:
        with redis.Redis(port=self._broker.port) as broker:
            broker.flushall()

    def _restart_redis(self) -> None:
        self._broker.stop()
        time.sleep(_OUTAGE_S)
        self._broker.start()

    def _restart_postgres(self, mode: str) -> None:
        self._postgres.stop(mode)
        time.sleep(_OUTAGE_S)
        self._postgres.start()

    def _fill_disk(self) -> None:
        """Fill the disk repeatedly, since each failed upload frees what it had written."""
        filler_path, deadline = self.site.home.with_name("filler"), time.monotonic() + _DISK_FULL_S
        with filler_path.open("ab", buffering=0) as file:
            while time.monotonic() < deadline:
                with suppress(OSError):
                    free = shutil.disk_usage(filler_path).free
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, free)
                time.sleep(self._random.uniform(0, 0.3))
        filler_path.unlink()
        # Postgres may have exited, since it could not write its log.
        time.sleep(1)
        if not self._postgres.is_running():
            self._postgres.start()


@contextmanager
def create_cluster(directory: Path, log_path: Path, seed: int) -> Iterator[Cluster]:
    """Start Postgres and Redis, and yield a cluster whose own processes are not started yet."""
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(parent_directory=directory))
        broker = stack.enter_context(Redis())
        urls = {"database_url": postgres.create_database(), "broker_url": broker.url}
        site = stack.enter_context(
            Installation(directory / "home", log_format="json", spare_sandbox=False, **urls)
        )
        site.log_path = log_path
        yield Cluster(site, postgres, broker, seed)
