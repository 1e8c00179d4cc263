"""Time GET /me while long polls or idle connections are open, with a limit of 1,024 open files."""

import selectors
import socket
import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import psutil

from benchmarks.stack import MOTIONBOARD_EXECUTABLE, Installation, is_responding, wait_until
from motionboard.app.connections import raise_open_file_limit
from motionboard.evaluator.multi_person.mi_motion import import_mi_motion
from motionboard.evaluator.synthetic.dataset import write_raw_dataset

_STABILIZATION_DELAY_S = 4
_REQUEST_COUNT = 50
_REQUEST_INTERVAL_S = 0.05
_LOADS = (0, "long polls"), (50, "long polls"), (500, "long polls"), (1100, "idle connections")


def measure_connection_load() -> None:
    """Print one row for each load. No worker runs, so each long poll stays open."""
    raise_open_file_limit()
    with TemporaryDirectory() as directory, Installation(Path(directory, "home")) as site:
        write_raw_dataset(raw := Path(directory, "raw"), test_frames=301, training_recordings=2)
        benchmark = import_mi_motion(raw, site.home, "load")
        token = site.run_command("user", "add", "host", "--admin").stdout.split()[-1]
        command = f'ulimit -n 1024 && exec "$0" serve --no-worker --port {site.port}'
        server = psutil.Process(
            site.spawn_process(["sh", "-c", command, MOTIONBOARD_EXECUTABLE]).pid
        )
        wait_until(lambda: is_responding(f"{site.url}/healthz"), 60)
        headers = {"Authorization": f"Bearer {token}", "Connection": "close"}
        with httpx2.Client(base_url=f"{site.url}/api/v1", headers=headers, timeout=60) as client:
            submission = client.post(
                "/benchmarks/load/submissions",
                data={"method": "Queued"},
                files={"files": ("sample.npz", benchmark.sample_path.read_bytes())},
            ).json()
            long_poll = (
                f"GET /api/v1/submissions/{submission['id']}?wait=60 HTTP/1.1\r\n"
                f"Host: load\r\nAuthorization: Bearer {token}\r\n\r\n"
            ).encode()
            for count, kind in _LOADS:
                with ExitStack() as stack:
                    selector = stack.enter_context(selectors.DefaultSelector())
                    for _ in range(count):
                        connection = socket.create_connection(("127.0.0.1", site.port), 10)
                        selector.register(stack.enter_context(connection), selectors.EVENT_READ)
                        connection.sendall(long_poll if kind == "long polls" else b"")
                    time.sleep(_STABILIZATION_DELAY_S)
                    timing = _time_requests(client, server)
                    open_count = count - len(selector.select(0))
                    print(f"{count} {kind} ({open_count} still open): {timing}", flush=True)
                time.sleep(_STABILIZATION_DELAY_S)
        print(site.log_path.read_text())


def _time_requests(client: httpx2.Client, server: psutil.Process) -> str:
    durations_ms = []
    start_time, start_cpu_s = time.monotonic(), sum(server.cpu_times()[:2])
    for _ in range(_REQUEST_COUNT):
        durations_ms.append(1000 * client.get("/me").raise_for_status().elapsed.total_seconds())
        time.sleep(_REQUEST_INTERVAL_S)
    cpu_share = (sum(server.cpu_times()[:2]) - start_cpu_s) / (time.monotonic() - start_time)
    return (
        f"median {statistics.median(durations_ms):.1f} ms, max {max(durations_ms):.0f} ms; "
        f"server CPU {cpu_share:.0%} of a core"
    )
