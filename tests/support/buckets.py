"""An S3 server on loopback, which can be made to fail."""

import itertools
import logging
import os
import threading
from contextlib import contextmanager

import httpx2
import pytest

_name_counter = itertools.count(1)


class S3Server:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._failure = create_backend_app("s3"), None
        self._is_responsive = threading.Event()
        self._is_responsive.set()
        self.server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.port}"

    def create_bucket(self):
        name = f"bucket{next(_name_counter)}"
        httpx2.put(f"{self.url}/{name}", verify=False).raise_for_status()
        return f"s3://{name}/site"

    @contextmanager
    def simulate_failure(self, status="503 Service Unavailable"):
        self._failure = status
        try:
            yield
        finally:
            self._failure = None

    @contextmanager
    def simulate_hang(self):
        self._is_responsive.clear()
        try:
            yield
        finally:
            self._is_responsive.set()

    def _handle_request(self, request, start_response):
        self._is_responsive.wait()
        if not (failure := self._failure):
            return self._moto(request, start_response)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start_response(failure, [])
        return []


@pytest.fixture(scope="module")
def s3():
    """Point new processes at a local server, with none of the developer's credentials."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ACCESS_KEY_ID", "test-key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", (s3 := S3Server()).url)
        threading.Thread(target=s3.server.serve_forever, daemon=True).start()
        yield s3
        s3.server.shutdown()
        s3.server.server_close()
