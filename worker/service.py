"""The worker process. Celery notifications and polling wake the threads that consume jobs."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path

from motionboard.evaluator.errors import DamagedBenchmark, MotionboardError
from motionboard.evaluator.leaks.causal_order import plan_processes
from motionboard.evaluator.scoring import warm_caches
from motionboard.store.boards.service import list_benchmarks
from motionboard.store.broker import notifier
from motionboard.store.jobs import leases, worker_registry
from motionboard.store.periodic import PeriodicTask
from motionboard.store.site import Site
from motionboard.store.submissions import steering
from motionboard.store.tables import IMPORT_QUEUE, INFER_QUEUE, SCORE_QUEUE, get_utc_now
from motionboard.worker.device_selection import DeviceSelector
from motionboard.worker.handlers.steering import SteeringHandler
from motionboard.worker.periodic_tasks import MAINTENANCE_INTERVAL_S, build_maintenance_tasks
from motionboard.worker.processes.gpus import has_nvidia_driver
from motionboard.worker.processes.spawn import has_models_extra
from motionboard.worker.runner import drain_queue, release_held_leases
from motionboard.worker.sandbox import launcher
from motionboard.worker.sandbox.confinement import find_missing_support
from motionboard.worker.sandbox.libraries import list_library_versions

_POLL_INTERVAL_S = 0.5
_JOB_SHUTDOWN_TIMEOUT_S = 5
_UNREGISTER_TIMEOUT_S = 3

_log = logging.getLogger(__name__)
_warm_up_once = cache(warm_caches)


class Worker:
    def __init__(
        self, site: Site, queues: Sequence[str], device: str, alive_file: Path | None
    ) -> None:
        self._site = site
        self._queues = queues
        if device == "auto" and set(queues) == {SCORE_QUEUE}:
            device = "cpu"
        self._device_selector = DeviceSelector(
            device, site.settings, needs_onnx=INFER_QUEUE in queues
        )
        self._code_support = _describe_code_support(site, queues)
        self._keeps_spare = (
            INFER_QUEUE in queues and site.settings.spare_sandbox and has_models_extra()
        )
        self._alive_file = alive_file
        self._stopping = threading.Event()
        self._started_at = get_utc_now()
        self._storage_unreachable = False
        self._consumers: list[tuple[str, PeriodicTask]] = []
        for queue in queues:
            if queue == INFER_QUEUE and self._keeps_spare:
                self._add_consumer(queue, self._serve_inference, MAINTENANCE_INTERVAL_S)
            else:
                self._add_consumer(queue, partial(self._serve_queue, queue))
        # Short jobs, imports and steering get their own threads, so that none waits for another.
        if SCORE_QUEUE in queues:
            serve_short_jobs = partial(self._serve_queue, SCORE_QUEUE, short_only=True)
            self._add_consumer(SCORE_QUEUE, serve_short_jobs)
            self._add_consumer(IMPORT_QUEUE, partial(self._serve_queue, IMPORT_QUEUE))
        if INFER_QUEUE in queues:
            serve_steering = partial(self._serve_steering, SteeringHandler(site, self._stopping))
            self._add_consumer(steering.CONSUMER_NAME, serve_steering, MAINTENANCE_INTERVAL_S)

    def run(self) -> None:
        """Serve until SIGTERM or SIGINT, then release the leases of unfinished jobs."""
        for signal_number in signal.SIGTERM, signal.SIGINT:
            signal.signal(signal_number, lambda *_: self._stopping.set())
        # Without a driver the probe returns immediately, and the first report must include it.
        if not has_nvidia_driver():
            self._device_selector.update_device()
        awaited_tasks = [
            *(task for _, task in self._consumers),
            PeriodicTask("Status report", self._report_status, worker_registry.REPORT_INTERVAL_S),
        ]
        with ExitStack() as stack:
            for task in *awaited_tasks, *self._build_periodic_tasks():
                stack.enter_context(task)
            # Poll, since the signal handler could deadlock if this thread waited on the event.
            while not self._stopping.is_set():
                time.sleep(0.1)
        self._shut_down(awaited_tasks)
        if self._storage_unreachable:
            raise MotionboardError(
                f"Jobs are waiting, but their files are not in {self._site.storage}. "
                f"{self._site.storage.environment_variable} must be the web server's."
            )

    def _add_consumer(
        self, name: str, consume: Callable[[], object], interval_s: float | None = None
    ) -> None:
        self._consumers.append((name, PeriodicTask(f"The {name} consumer", consume, interval_s)))

    def _notify_consumers(self, name: str) -> None:
        for consumer_name, task in self._consumers:
            if consumer_name == name:
                task.wake()

    def _build_periodic_tasks(self) -> list[PeriodicTask]:
        build_task = partial(PeriodicTask, interval_s=MAINTENANCE_INTERVAL_S)
        return [
            PeriodicTask("Job polling", self._poll_jobs, _POLL_INTERVAL_S),
            *build_maintenance_tasks(self._site),
            build_task("Broker connection", self._listen_to_broker),
            build_task("GPU probe", self._device_selector.update_device),
            PeriodicTask(
                "GPU memory",
                self._device_selector.update_gpu_memory,
                worker_registry.REPORT_INTERVAL_S,
            ),
            build_task("Storage check", self._check_storage),
            build_task("Benchmark warm-up", self._warm_up_benchmarks),
        ]

    def _serve_queue(self, queue: str, *, short_only: bool = False) -> None:
        if (device := self._device_selector.device) is None:
            return
        # If this worker replaces one that died, wait for its lease to expire and resume its job.
        if queue == SCORE_QUEUE or not leases.has_stale_lease(self._site, queue, self._started_at):
            drain_queue(self._site, queue, self._stopping, device, short_only=short_only)

    def _serve_inference(self) -> None:
        """Run the waiting jobs. Then start the next job's child, when no model needs the cores."""
        self._serve_queue(INFER_QUEUE)
        if (device := self._device_selector.device) and not self._stopping.is_set():
            launcher.prepare_spare(device)

    def _serve_steering(self, handler: SteeringHandler) -> None:
        if device := self._device_selector.device:
            handler.drain_requests(device)

    def _listen_to_broker(self) -> None:
        """Consume notifications. Return only if Celery stops reconnecting."""
        celery = self._site.celery
        # The pool looks its tasks up in the current application of its thread.
        celery.set_current()

        @celery.task(name=notifier.TASK_NAME, shared=False)
        def notify(consumer_name: str) -> None:
            self._notify_consumers(consumer_name)

        celery.WorkController(
            queues=self._queues,
            pool_cls="solo",
            concurrency=1,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        ).start()

    def _poll_jobs(self) -> None:
        for queue in leases.list_waiting_queues(self._site):
            self._notify_consumers(queue)
        if self._alive_file and self._device_selector.device:
            self._alive_file.touch()

    def _check_storage(self) -> None:
        is_needed = set(leases.list_waiting_queues(self._site)) & set(self._queues)
        if is_needed and not self._site.storage.is_in_use():
            self._storage_unreachable = True
            self._stopping.set()

    def _warm_up_benchmarks(self) -> None:
        for benchmark in list_benchmarks(self._site) if SCORE_QUEUE in self._queues else ():
            with suppress(DamagedBenchmark):
                _warm_up_once(benchmark)
        for benchmark in list_benchmarks(self._site) if self._keeps_spare else ():
            plan_processes(benchmark)

    def _report_status(self) -> None:
        if status := self._device_selector.get_status():
            worker_registry.register_worker(
                self._site, self._queues, status, self._started_at, self._code_support
            )

    def _shut_down(self, tasks: Sequence[PeriodicTask]) -> None:
        deadline = time.monotonic() + _JOB_SHUTDOWN_TIMEOUT_S
        for task in tasks:
            task.thread.join(max(0, deadline - time.monotonic()))
        launcher.discard_spares()
        cleanup = threading.Thread(target=self._release_and_unregister, daemon=True)
        cleanup.start()
        cleanup.join(_UNREGISTER_TIMEOUT_S)

    def _release_and_unregister(self) -> None:
        try:
            release_held_leases(self._site)
            worker_registry.unregister_worker(self._site)
        except Exception as error:
            _log.warning("The worker could not unregister: %s", error)


def _describe_code_support(site: Site, queues: Sequence[str]) -> worker_registry.CodeSupport:
    if set(queues) == {SCORE_QUEUE}:
        return worker_registry.CodeSupport()
    if not has_models_extra():
        return worker_registry.CodeSupport(sandbox_error="the models extra is not installed")
    return worker_registry.CodeSupport(
        libraries=list_library_versions(site.settings.code_libraries.replace(",", " ").split()),
        sandbox_error=find_missing_support(site.home),
    )
