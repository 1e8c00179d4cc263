"""A load generator: eight connections that request one path as fast as it responds."""

import asyncio
import re
import time
from typing import NamedTuple

import numpy as np

_CONNECTION_COUNT = 8


class LoadResult(NamedTuple):
    rate: float
    """Requests per second."""
    p99_ms: float


def run_load_test(port: int, path: str, token: str = "", seconds: float = 2) -> LoadResult:
    """Request `path` over raw sockets, since an HTTP library would be the bottleneck."""
    authorization = f"Authorization: Bearer {token}\r\n" if token else ""
    request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{authorization}\r\n".encode()
    latencies_s: list[float] = []

    async def send_requests() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**20)
        while (sent_at := time.perf_counter()) - start_time < seconds:
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            length = re.match(rb"(?s)HTTP/1.1 200.*content-length: (\d+)", headers)
            if length is None:
                raise RuntimeError(headers)
            await reader.readexactly(int(length[1]))
            latencies_s.append(time.perf_counter() - sent_at)
        writer.close()

    async def run_connections() -> None:
        await asyncio.gather(*(send_requests() for _ in range(_CONNECTION_COUNT)))

    start_time = time.perf_counter()
    asyncio.run(run_connections())
    return LoadResult(
        len(latencies_s) / (time.perf_counter() - start_time),
        1000 * np.quantile(latencies_s, 0.99).item(),
    )
