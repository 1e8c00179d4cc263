"""Time every route, on a small site and on one ten times as large.

An entry of each board changes before every GET request, so that no response comes from the cache.
"""

import re
import statistics
from collections.abc import Iterator
from typing import Any

import httpx2
from fastapi.routing import iter_route_contexts

from benchmarks.speed.route_environment import (
    ENTRY_COUNT,
    RouteEnvironment,
    Timing,
    start_route_environment,
)
from benchmarks.speed.write_requests import send_write_requests
from motionboard.app.application import create_app
from motionboard.store.accounts import passwords

_EXPORTS = "format=csv", "format=markdown", "format=latex"
_REPEATS, _TIME_BUDGET_MS = 3, 400
_MAX_REPORTED_ROUTES = 50


def measure_routes() -> None:
    (small, _), (large, routes) = _time_site(1), _time_site(10)
    slowest = sorted(large, key=lambda key: -large[key].ms)
    print(f"\nEvery route, at {ENTRY_COUNT:,} and {10 * ENTRY_COUNT:,} entries and tenfold windows")
    for key in slowest[:_MAX_REPORTED_ROUTES]:
        before, after = small[key], large[key]
        summary = f"{before.ms:6.0f} ms {after.ms:6.0f} ms {after.ms / before.ms:5.1f}×"
        print(f"  {' '.join(key):<72}{summary} {after.size / 1000:9,.0f} kB")
    others = slowest[_MAX_REPORTED_ROUTES:]
    growth = max(large[key].ms / small[key].ms for key in others)
    print(
        f"  The other {len(others)} requests take {large[others[0]].ms:.0f} ms or less, "
        f"and grow {growth:.1f}× at most."
    )
    rejected = [
        f"{' '.join(key).strip()} ({t.status})" for key, t in large.items() if t.status >= 400
    ]
    print(f"  Timed only with an error status: {', '.join(rejected)}")
    untimed = sorted(set(routes) - {route for route, _ in large})
    print(f"  Not timed, of {len(routes)} routes: {', '.join(untimed)}")


def _time_site(scale: int) -> tuple[dict[tuple[str, str], Timing], list[str]]:
    """Return the median timing of each request, and all routes of the application."""
    with start_route_environment(scale) as environment:
        routes = [
            f"{method} {route.path_format}"
            for route in iter_route_contexts(create_app(environment.site).routes)
            for method in route.methods or ()
            if method != "HEAD"
        ]
        # The first request loads each board, and is not timed.
        for name in "open", "cup.private":
            environment.http.get(f"/benchmarks/{name}").raise_for_status()
        for route, variant, options in _iter_read_requests(environment, routes):
            timings = environment.timings[route, variant]
            while len(timings) < _REPEATS and sum(t.ms for t in timings) < _TIME_BUDGET_MS:
                environment.change_boards()
                environment.send(route, variant, **options)
        send_write_requests(environment)
    return {
        key: statistics.median_low(timings) for key, timings in environment.timings.items()
    }, routes


def _iter_read_requests(
    environment: RouteEnvironment, routes: list[str]
) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the arguments of `RouteEnvironment.send` for each of `routes` that is a GET."""
    send, submission_id = environment.send, environment.submission_ids["open"][0]
    upload = {"method": "Parts", "files": [{"name": "a.npz", "size": 10**6}]}
    report = send("GET /api/v1/submissions/{id}", id=submission_id)
    reproduction = environment.submit_file(environment.entry_file, "reproduce", reproduce="true")
    ids = {
        "/results/": report["provenance"]["evaluation_id"],
        "/uploads/": send("POST /api/v1/benchmarks/{name}/uploads", json=upload)["id"],
        "/imports/": environment.draft_ids[0],
        "/runs/": reproduction["run_id"],
    }
    team = send("POST /api/v1/benchmarks/{name}/team", json={"name": "Bench"})
    fields = {"scene": "complex_crowd", "index": 0, "user": "spare", "code": team["code"]}
    for route in routes:
        # The setup page exists only until the first admin does, and was timed then.
        if not route.startswith("GET") or route == "GET /setup":
            continue
        fields["id"] = next((ids[kind] for kind in ids if kind in route), submission_id)
        has_scores = re.search(r" /benchmarks/\{name}(/plots)?$|leaderboard|compar", route)
        for name in ["open", "cup.private"] if has_scores else ["open"]:
            options = {k: v for k, v in (fields | {"name": name}).items() if f"{{{k}}}" in route}
            for label, query in _build_queries(environment, route, name).items():
                variant = f"{name if has_scores else ''} {label}".strip()
                yield route, variant, options | {"params": query}


def _build_queries(environment: RouteEnvironment, route: str, name: str) -> dict[str, str]:
    """Return the query strings with which `route` is timed on the board `name`, by label."""
    id_query = str(httpx2.QueryParams(id=environment.submission_ids[name.removesuffix(".private")]))
    if route.endswith("/leaderboard"):
        full_queries = [*_EXPORTS, "download=true", "sort=method"] if name == "open" else []
        return {query: query for query in ("", *full_queries)}
    if route.endswith("/comparison"):
        return {query: f"{id_query}&{query}" for query in ("", *_EXPORTS)}
    if route.endswith("/compare") or "/windows" in route:
        return {"": id_query}
    if route.endswith(("/users", "/audit", "/admin/entries")):
        return {"": "", "find=": "find=nothing"}
    if route == "GET /reset":
        link = passwords.create_reset_link(environment.site, environment.spare_user, actor=None)
        return {"": link.partition("?")[2]}
    if route == "GET /confirm":
        return {"": f"code={environment.issue_address_code()}"}
    return {"": ""}
