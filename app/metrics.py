"""Prometheus metrics. Requests are counted as they finish, and gauges are read on each scrape."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from typing import get_args

from fastapi import APIRouter, Request, Response
from fastapi.security.utils import get_authorization_scheme_param
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.multiprocess import MultiProcessCollector
from sqlalchemy.exc import SQLAlchemyError

from motionboard.app.dependencies import CurrentSite
from motionboard.store.accounts import tokens
from motionboard.store.boards.service import find_benchmark_errors
from motionboard.store.errors import Forbidden, Unauthenticated
from motionboard.store.jobs.health import WorkerState, count_submissions_by_status, get_queue_health
from motionboard.store.site import Site
from motionboard.store.tables import Status

REQUEST_DURATION = Histogram(
    "motionboard_request_seconds",
    "Time from a request's arrival to the end of its response",
    ["method", "route", "status"],
    buckets=(0.002, 0.01, 0.05, 0.25, 1, 5, 30),
    registry=None,
)

router = APIRouter(include_in_schema=False)


@router.get("/metrics", name="metrics")
def get_metrics(request: Request, site: CurrentSite) -> Response:
    _require_token(site, request.headers.get("authorization"))
    registry = CollectorRegistry()
    registry.register(_SiteCollector(site))
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    else:
        registry.register(REQUEST_DURATION)
    headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4, "Cache-Control": "no-store"}
    return Response(generate_latest(registry), headers=headers)


def _require_token(site: Site, authorization: str | None) -> None:
    """Accept an admin's token, or the configured metrics token, which needs no database."""
    scheme, token = get_authorization_scheme_param(authorization)
    if scheme.lower() != "bearer":
        raise Unauthenticated("Send the metrics token as `Authorization: Bearer TOKEN`.")
    secret = site.settings.metrics_token
    if secret and secrets.compare_digest(token.encode(), secret.get_secret_value().encode()):
        return
    if not tokens.authenticate_api_token(site, token).is_admin:
        raise Forbidden("Only admins can do this.")


class _SiteCollector:
    def __init__(self, site: Site) -> None:
        self._site = site

    def collect(self) -> Iterator[Metric]:
        disk = shutil.disk_usage(self._site.home)
        yield _build_gauge("disk_free_bytes", "Free space for site data", [], {(): disk.free})
        yield _build_gauge("disk_size_bytes", "Disk size for site data", [], {(): disk.total})
        yield _build_gauge(
            "damaged_benchmarks",
            "Benchmarks in the data directory that cannot be scored",
            [],
            {(): len(find_benchmark_errors(self._site))},
        )
        try:
            stored = list(self._collect_database_metrics())
        except SQLAlchemyError:
            stored = []
        yield _build_gauge("database_up", "Whether the database responded", [], {(): bool(stored)})
        yield from stored

    def _collect_database_metrics(self) -> Iterator[Metric]:
        health, counts = get_queue_health(self._site), count_submissions_by_status(self._site)
        queues, live_workers = health.queues, [worker for worker in health.workers if worker.alive]
        states = "waiting", "running", "background"
        yield _build_gauge(
            "jobs",
            "Unfinished jobs",
            ["queue", "state"],
            {(queue.name, state): getattr(queue, state) for queue in queues for state in states},
        )
        yield _build_gauge(
            "oldest_wait_seconds",
            "Age of the oldest waiting job, excluding background jobs",
            ["queue"],
            {(queue.name,): queue.oldest_wait_seconds for queue in queues},
        )
        yield _build_gauge(
            "workers",
            "Live workers that accept jobs",
            ["queue"],
            {(q.name,): q.workers for q in queues},
        )
        yield _build_gauge(
            "worker_disk_free_bytes",
            "Minimum free disk space over live workers",
            [],
            {(): min(worker.free_disk_bytes for worker in live_workers)} if live_workers else {},
        )
        yield from _collect_device_metrics(live_workers)
        yield _build_gauge(
            "submissions",
            "Submissions, reference entries included",
            ["status"],
            {(status,): counts.get(status, 0) for status in get_args(Status)},
        )
        yield _build_gauge(
            "server_faults",
            "Submissions that the server failed to score or rescore",
            [],
            {(): health.failure_count},
        )


def _collect_device_metrics(workers: list[WorkerState]) -> Iterator[Metric]:
    yield _build_gauge(
        "worker_info",
        "The device of each live worker",
        ["worker", "device", "gpu"],
        {(worker.name, worker.device, worker.gpu_name or ""): 1 for worker in workers},
    )
    yield _build_gauge(
        "worker_accepts_jobs",
        "Whether each live worker has a usable device",
        ["worker"],
        {(worker.name,): not worker.device_error for worker in workers},
    )
    for field, description in (
        ("gpu_memory_used_bytes", "Memory that all processes use on each worker's GPU"),
        ("gpu_memory_total_bytes", "Memory size of each worker's GPU"),
    ):
        reporting = [worker for worker in workers if getattr(worker, field) is not None]
        yield _build_gauge(
            f"worker_{field}",
            description,
            ["worker"],
            {(worker.name,): getattr(worker, field) for worker in reporting},
        )


def _build_gauge(
    name: str, description: str, labels: list[str], values: Mapping[tuple[str, ...], float]
) -> Metric:
    gauge = GaugeMetricFamily(f"motionboard_{name}", description, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge
