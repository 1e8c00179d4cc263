"""The `serve` and `worker` commands."""

import os
import shutil
import signal
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from motionboard.cli.common import Device, open_local_site
from motionboard.evaluator.errors import MotionboardError

if TYPE_CHECKING:
    from motionboard.store.site import Site

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")]

_METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
LOOPBACK = "127.0.0.1"


class Queue(StrEnum):
    SCORE = "score"
    INFER = "infer"
    TRAIN = "train"


def serve_site(
    port: Port = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    with_worker: Annotated[
        bool | None,
        typer.Option(
            "--worker/--no-worker",
            help="Start a worker too, or one for each GPU. By default, only if "
            "MOTIONBOARD_BROKER_URL is not set.",
        ),
    ] = None,
    processes: Annotated[int, typer.Option(min=1, max=64, help="The number of web processes.")] = 1,
    listener: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Migrate the database and run the web server."""
    with handle_stop_signals(), open_local_site() as site:
        if listener is None:
            run_server(
                site, create_listener(host, port), with_worker=with_worker, processes=processes
            )
        else:
            _serve_as_child(site, socket.socket(fileno=listener))


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Treat SIGTERM and Ctrl-C as a normal exit, even during start-up."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise MotionboardError(
            f"Cannot listen on {host} port {port}: {error.strerror}. "
            "Choose another with --port, or `make demo PORT=8001`."
        ) from None


def run_server(
    site: Site,
    listener: socket.socket,
    *,
    with_worker: bool | None = None,
    processes: int = 1,
    banner: str = "",
) -> None:
    from motionboard.store import logging_config
    from motionboard.store.accounts.first_admin import issue_setup_path
    from motionboard.worker.processes.supervisor import supervise_processes

    logging_config.configure_logging(site.settings)
    site.storage.ensure_root()
    if with_worker is None:
        with_worker = not site.settings.broker_url
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    url = f"http://{address}:{port}"
    if setup_path := issue_setup_path(site):
        banner += f"\nCreate the first admin at {site.settings.build_url(setup_path, url)}"
    with ExitStack() as stack:
        stack.enter_context(
            supervise_processes(build_embedded_worker_commands() if with_worker else [])
        )
        logging_config.log_startup_message(site.settings, f"Motionboard is at {url}{banner}")
        if processes == 1:
            _serve_in_process(site, listener)
            return
        stack.enter_context(_create_metrics_directory())
        web_command = ["serve", "--listener", str(listener.fileno())]
        stack.enter_context(supervise_processes([web_command] * processes, [listener.fileno()]))
        # Close the listener first, so that new connections are refused during shutdown.
        stack.callback(listener.close)
        # The parent process does not use the database again.
        site.engine.dispose()
        while True:
            time.sleep(3600)


def build_embedded_worker_commands() -> list[list[str]]:
    """Return a worker for all queues, which uses the first GPU, and one for each further GPU."""
    from motionboard.worker.processes.gpus import list_gpu_devices

    gpu_commands = [
        _build_worker_command([Queue.INFER, Queue.TRAIN], device)
        for device in list_gpu_devices()[1:]
    ]
    return [["worker", "--embedded"], *gpu_commands]


def _build_worker_command(queues: Iterable[Queue], device: str) -> list[str]:
    return ["worker", "--embedded", f"--device={device}", *(f"--queue={name}" for name in queues)]


def _serve_in_process(site: Site, listener: socket.socket) -> None:
    from motionboard.app import server
    from motionboard.app.application import create_app

    server.serve_app(create_app(site), listener)


def _serve_as_child(site: Site, listener: socket.socket) -> None:
    from motionboard.store import logging_config
    from motionboard.worker.processes.supervisor import stop_with_parent

    logging_config.configure_logging(site.settings)
    parent_pid = os.getppid()
    stop_with_parent()
    _serve_in_process(site, listener)
    if os.getppid() != parent_pid:
        # The parent was killed, and could not delete the directory.
        shutil.rmtree(os.environ[_METRICS_DIRECTORY_VARIABLE], ignore_errors=True)


@contextmanager
def _create_metrics_directory() -> Iterator[None]:
    """Create it in memory if possible, since writing to a mapped file on a full disk is fatal."""
    shared_memory = Path("/dev/shm")
    with TemporaryDirectory(
        prefix="motionboard-", dir=shared_memory if shared_memory.is_dir() else None
    ) as name:
        os.environ[_METRICS_DIRECTORY_VARIABLE] = name
        yield


def run_worker(
    queues: Annotated[
        list[Queue] | None,
        typer.Option("--queue", help="A queue to serve. Repeatable. Default: all."),
    ] = None,
    device: Device = "auto",
    all_gpus: Annotated[
        bool, typer.Option("--all-gpus", help="Run one worker for each GPU, with --device cuda:N.")
    ] = False,
    alive_file: Annotated[
        Path | None, typer.Option(help="Touch this file every few seconds, for a health check.")
    ] = None,
    embedded: Annotated[bool, typer.Option("--embedded", hidden=True)] = False,
) -> None:
    """Run a worker, which scores predictions, runs checkpoints and trains baselines."""
    from motionboard.worker.processes.gpus import check_gpu_index, has_nvidia_driver, list_gpus

    if all_gpus and device not in ("auto", "cuda"):
        raise MotionboardError(f"--all-gpus cannot be combined with --device {device}.")
    if (all_gpus or device.startswith("cuda")) and not has_nvidia_driver():
        option = "--all-gpus" if all_gpus else f"--device {device}"
        raise MotionboardError(f"{option} needs an NVIDIA driver, but none was found.")
    # If no GPU is listed, the driver may yet recover, and the worker reports its error meanwhile.
    if device.startswith("cuda:") and list_gpus():
        check_gpu_index(device)
    with handle_stop_signals(), open_local_site() as site:
        from motionboard.store import logging_config
        from motionboard.worker.processes.supervisor import stop_with_parent
        from motionboard.worker.service import Worker

        logging_config.configure_logging(site.settings)
        queue_names = [queue.value for queue in queues or Queue]
        if embedded:
            stop_with_parent()
        else:
            message = f"Serving {', '.join(queue_names)} on {site.engine.name}, in {site.home}"
            logging_config.log_startup_message(site.settings, message)
        if all_gpus:
            site.engine.dispose()
            _supervise_gpu_workers(queues or list(Queue), alive_file)
        else:
            Worker(site, queue_names, device, alive_file).run()
    # A normal exit would join threads that may hang on an unresponsive mount or broker.
    os._exit(0)


def _supervise_gpu_workers(queues: list[Queue], alive_file: Path | None) -> None:
    """Run a worker for each GPU, and touch `alive_file` while all of them are healthy."""
    from motionboard.worker.processes.gpus import check_driver, list_gpu_devices
    from motionboard.worker.processes.supervisor import supervise_processes

    check_driver()
    if not (devices := list_gpu_devices()):
        raise MotionboardError("--all-gpus found no GPU. See nvidia-smi and CUDA_VISIBLE_DEVICES.")
    with TemporaryDirectory(prefix="motionboard-") as directory:
        paths = {device: Path(directory, device) for device in devices}
        commands = [
            [*_build_worker_command(queues, device), f"--alive-file={path}"]
            for device, path in paths.items()
        ]
        with supervise_processes(commands):
            while True:
                time.sleep(1)
                if alive_file and all(path.exists() for path in paths.values()):
                    alive_file.touch()
                    for path in paths.values():
                        path.unlink()
