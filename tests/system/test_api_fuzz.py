"""A quick Schemathesis run, and malformed requests that no schema describes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_quick_api_fuzz_finds_no_server_error(postgres):
    command = sys.executable, "-m", "benchmarks.api_fuzz", "--quick", "--role", "admin"
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    # Most operations must succeed, or the run tests little beyond validation errors.
    success_count, operation_count = map(
        int, re.search(r"successful request +(\d+) of (\d+)", process.stdout).groups()
    )
    assert success_count > 0.8 * operation_count > 100, process.stdout


@pytest.mark.parametrize("server", ["postgres"], indirect=True)
def test_malformed_json_and_headers_cause_no_server_error(server, board, admin):
    path_prefix, json_headers = f"/benchmarks/{board.name}", {"Content-Type": "application/json"}
    for body in (
        "[" * 100_000,
        "[" * 900 + "]" * 900,
        '{"team_size": %s}' % ("9" * 5000),
        '{"team_size": NaN, "closes_at": Infinity}',
        '{"closes_at": %s}' % ("[" * 900 + "]" * 900),
        json.dumps({"\ud800": 1, "\0": 1}),
        b"\xff\xfe{",
    ):
        response = admin.call_api(
            "PATCH", f"{path_prefix}/rules", content=body, headers=json_headers
        )
        assert response.status_code in (400, 422), body[:40]
    names = "Authorization Cookie Host Origin Range If-Range If-None-Match Content-Type Accept"
    for name in (*names.split(), "X-Request-Id", "X-Forwarded-For", "Idempotency-Key"):
        for value in (
            b"\xff",
            b"[",
            b"Bearer \xb2",
            b'motionboard_login="\\000"',
            b"bytes=9-1,\xb2-",
        ):
            for method, path in [
                ("GET", f"/api/v1{path_prefix}/sample"),
                ("GET", "/account"),
                ("GET", "/metrics"),
                ("POST", f"/api/v1{path_prefix}/submissions"),
            ]:
                response = admin.http.request(method, path, headers={name: value})
                assert response.status_code < 500, (name, value, path)
